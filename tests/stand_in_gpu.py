"""A second device, with CUDA's rules and the CPU's arithmetic, on which a real Trainer runs.

Fake and meta tensors have no values, so nothing can prune or calibrate on them. Here each storage is marked with the
place where it would lie. An operation that CUDA would refuse raises, and a graph's replay repeats the recorded
operations on the recorded memory, with no Python of the model's.
"""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from lightning_interventions.data import datamodule
from lightning_interventions.execution import kernels
from lightning_interventions.execution.path import choose_path
from lightning_interventions.experiments.train import path
from lightning_interventions.reproducibility import streams
from lightning_interventions.strategy.devices.hardware import Hardware

HOST, GPU = torch.device("cpu"), torch.device("cpu", 1)
A100 = (8, 0)
FACTORIES = ["arange", "empty", "eye", "from_numpy", "full", "linspace", "ones", "rand", "randint", "randn"]
FACTORIES += ["randperm", "tensor", "zeros"]
TAKE_HOST_TENSORS = {"copy_", "index", "index_put", "index_put_", "_index_put_impl_", "set_"}
TAKE_NO_HOST_SCALARS = {"cat", "stack"}
WAIT_FOR_THE_GPU = {"_local_scalar_dense", "equal", "masked_select", "nonzero", "unique_dim", "_unique2"}
_TO, _NUMPY, _TOLIST, _RECORD = Tensor.to, Tensor.numpy, Tensor.tolist, Hardware.record


def place(tensor):
    """None for a temporary that torch has made for itself."""
    return vars(tensor.untyped_storage()).get("place") if tensor.layout == torch.strided else None


def mark(tensor, where):
    if tensor.layout == torch.strided:
        tensor.untyped_storage().place = where
    return tensor


def tensors_in(*values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)


class Graph:
    def __init__(self):
        self.operations, self.overwritten = [], []

    def note_writes(self, operation, args, kwargs):
        """A real capture runs nothing, so whatever this one writes is put back at its end."""
        names = [argument.name for argument in operation._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        for argument in operation._schema.arguments if torch.Tag.inplace_view not in operation.tags else ():
            # BatchNorm's schema does not say that it writes its statistics.
            if argument.name.startswith("running_") or (argument.alias_info and argument.alias_info.is_write):
                self.overwritten += [(each.data, each.clone()) for each in tensors_in(given.get(argument.name))]

    def record(self, operation, args, kwargs, result):
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            # A host's scalar is a constant of the graph, and `.data = ...` must not move what the graph reads.
            fixed = tree_map_only(Tensor, lambda x: x.clone() if place(x) == HOST else x.detach(), (args, kwargs))
            outputs = [] if operation._schema.is_mutable else [each.detach() for each in tensors_in(result)]
            self.operations.append((operation, *fixed, outputs))

    def replay(self):
        with _disable_current_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operation, args, kwargs, outputs in self.operations:
                result = operation(*args, **kwargs)
                for output, value in zip(outputs, tensors_in(result), strict=False):
                    output.copy_(value)


class StandInGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.default_stream = self.stream = self.new_stream()
        self.capturing, self.graphs, self.generators, self.may_wait = None, [], {}, True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        if operation.is_view:
            return operation(*args, **kwargs)
        placed = [(each, place(each)) for each in tensors_in(*args, *kwargs.values())]
        on_host = [each for each, where in placed if where == HOST]
        uses_gpu = kwargs.get("device") == GPU or any(where == GPU for _, where in placed)
        if uses_gpu:
            self._check(name, operation, args, on_host)
        if (generator := kwargs.get("generator")) is not None:
            if (generator._cdata in self.generators) != uses_gpu:
                raise RuntimeError(f"{name}: the generator is on another device than the tensor")
            self.refuse_in_capture("A draw from a generator of one's own", uses_gpu, waits=False)
        if self.capturing and uses_gpu:
            self.capturing.note_writes(operation, args, kwargs)
        result = operation(*args, **kwargs)
        for each in tensors_in(result) if uses_gpu or on_host else ():
            if place(each) is None:
                mark(each, GPU if uses_gpu else HOST)
        if self.capturing and (uses_gpu or not on_host):
            self.capturing.record(operation, args, kwargs, result)
        return result

    def _check(self, name, operation, args, on_host):
        self.refuse_in_capture(name, name in WAIT_FOR_THE_GPU)
        if name in TAKE_HOST_TENSORS and not ("index" in name and place(args[0]) == HOST):
            is_masked = any(each.dtype == torch.bool for each in tensors_in(*args[1:2])) and name == "index"
            self.refuse_in_capture(f"{name} with the host", is_masked or any(each.dim() for each in on_host))
            return
        is_written = operation._schema.is_mutable and any(each is args[0] for each in on_host)
        if is_written or any(each.dim() or name in TAKE_NO_HOST_SCALARS for each in on_host):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")

    def refuse_in_capture(self, what, applies, waits=True):
        if applies and waits and not self.may_wait:
            raise RuntimeError(f"{what} is a synchronizing operation")
        if applies and self.capturing:
            raise RuntimeError(f"{what} is not permitted when a stream is capturing")

    def new_stream(self):
        return SimpleNamespace(wait_stream=lambda _: None, name=object())

    @contextmanager
    def on_stream(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

    @contextmanager
    def capture(self, graph, stream, capture_error_mode):
        self.capturing = graph
        try:
            yield
        finally:
            self.capturing = None
            with _disable_current_modes(), torch.no_grad():
                while graph.overwritten:
                    Tensor.copy_(*graph.overwritten.pop())
        self.graphs.append(graph)

    def move(self, tensor, *args, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = (args[0].device, args[0].dtype, *args[1:])
        is_named = bool(args) and isinstance(args[0], str | torch.device)
        target = args[0] if is_named else kwargs.pop("device", None)
        args = (HOST, *args[1:]) if is_named else args
        with torch._C.DisableTorchFunction():  # a function mode would call this method again, for the host
            if target is None or torch.device(target) == tensor.device:
                return _TO(tensor, *args, **kwargs)
            self.refuse_in_capture("A copy between devices", True)
            return mark(_TO(tensor, *args, **kwargs | {"copy": True}), torch.device(target))

    def make(self, factory, *args, **kwargs):
        where = torch.device(kwargs.get("device") or HOST)
        self.refuse_in_capture("A copy from the host", where == GPU and factory.__name__ == "tensor")
        return mark(factory(*args, **kwargs), where)

    def new_generator(self, device):
        generator = torch.Generator()
        return self.generators.setdefault(generator._cdata, generator) if torch.device(device) == GPU else generator

    def to_list(self, tensor):
        self.refuse_in_capture("tolist", tensor.is_cuda)
        return _TOLIST(tensor)


def to_numpy(tensor, *, force=False):
    if tensor.is_cuda and not force:
        raise TypeError("can't convert a GPU's tensor to numpy")
    return _NUMPY(tensor, force=force)


class TorchWithGpuGenerators(SimpleNamespace):
    def __getattr__(self, name):
        return getattr(torch, name)


@contextmanager
def stand_in_gpu():
    """Inside, a Trainer with `accelerator="cpu"` and a command with `hardware=cpu` train on `GPU`."""
    gpu = StandInGpu()
    tensor = {
        "device": property(lambda self: place(self) or HOST),
        "is_cuda": property(lambda self: place(self) == GPU),
        "is_cpu": property(lambda self: place(self) != GPU),
        "to": lambda self, *args, **kwargs: gpu.move(self, *args, **kwargs),
        "cpu": lambda self: gpu.move(self, HOST),
        "tolist": lambda self: gpu.to_list(self),
        "numpy": to_numpy,
    }
    cuda = {
        "Stream": gpu.new_stream,
        "stream": gpu.on_stream,
        "current_stream": lambda: gpu.stream,
        "default_stream": lambda: gpu.default_stream,
        "set_sync_debug_mode": lambda mode: setattr(gpu, "may_wait", mode != "error"),
        "CUDAGraph": Graph,
        "graph": gpu.capture,
        "is_current_stream_capturing": lambda: gpu.capturing is not None,
    }
    factories = {name: partial(gpu.make, getattr(torch, name)) for name in FACTORIES}
    with pytest.MonkeyPatch.context() as patch, gpu:
        for owner, names in ((Tensor, tensor), (torch.cuda, cuda), (torch, factories)):
            for name, value in names.items():
                patch.setattr(owner, name, value)
        patch.setattr(streams, "torch", TorchWithGpuGenerators(Generator=gpu.new_generator))
        patch.setattr(Hardware, "device", GPU)
        patch.setattr(Hardware, "record", lambda self: _RECORD(self) | {"device": "cuda"})
        patch.setattr(SingleDeviceStrategy, "root_device", GPU)
        yield gpu


@contextmanager
def stand_in_with_a_gpus_path():
    """It cannot see into compiled code, so a rule's functions run as they are, and no Triton kernel serves it."""
    with stand_in_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda _: A100)
        patch.setattr(path, "choose_path", lambda mode, _, *rest: choose_path(mode, torch.device("cuda"), *rest))
        patch.setattr(kernels, "compile_traced", lambda function, *_: function)
        patch.setattr(kernels, "_compiled", {})
        patch.setattr(datamodule, "_memory", lambda device: 2**30 * (device == GPU))
        yield
