"""Forward and backward as one CUDA graph, behind an ordinary differentiable loss.

A replay computes the gradients at once; `loss.backward()` then only hands them out. So the optimizer,
clipping, accumulation and Lightning's hooks all stay outside the graph, and work as usual.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_interventions._compat.autograd import multiply_all
from lightning_interventions.layers.structure import structure_version
from lightning_interventions.reproducibility.preserve import preserve_state

WARM_UP_STEPS = 3
T = TypeVar("T")


def capture_cuda(step: Callable[[], Any], warm_up_steps: int = WARM_UP_STEPS) -> tuple[Callable[[], None], Any]:
    """A function that replays `step`, and what `step` returns, into which each replay writes. Only the warm-up runs."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    # A capture that fails does not leave its stream, so this block does.
    with torch.cuda.stream(side):
        for _ in range(warm_up_steps):
            step()
        # By default, a call to CUDA from any other thread, such as NCCL's watchdog, would spoil the capture.
        with _collector_paused(), torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            outputs = step()
    torch.cuda.current_stream().wait_stream(side)
    return graph.replay, outputs


def replayed(step: Callable[[], T], warm_up_steps: int = WARM_UP_STEPS) -> Callable[[], T]:
    """`step` as a graph, or `step` itself if the capture fails. So the two must give the same bits."""
    try:
        replay, outputs = capture_cuda(step, warm_up_steps)
    except RuntimeError:
        return step

    def replay_step() -> T:
        replay()
        return outputs

    return replay_step


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Freeing an earlier run's graph in the middle of a capture would spoil the capture."""
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclass
class _Graph:
    inputs: Tensor
    labels: Tensor
    replay: Callable[[], None]
    loss: Tensor
    logits: Tensor
    gradients: dict[Any, Tensor]
    """By parameter. Feedback weights get none, and nor does a parameter that the rule leaves out."""


class GraphedLoss:
    """`model`'s cross-entropy and logits, from one graph for each batch shape, autocast type and set of modes.

    A loss scale would come too late to keep float16 gradients from underflowing, so it does not serve float16.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._graphs: dict[tuple[Any, ...], _Graph] = {}
        self._version: object = None

    def __call__(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        loss, logits, gradients = self.replay(inputs, labels)
        return _Precomputed.apply(loss, gradients, *self._parameters.values()), logits.clone()

    def replay(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, dict[Any, Tensor]]:
        """The loss, the logits and each parameter's gradient, in memory that the next replay overwrites."""
        if self._version != structure_version():
            self._graphs.clear()
            self._parameters, self._modules = dict(self._model.named_parameters()), list(self._model.modules())
        kind = inputs.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        modes = (*(each.training for each in self._modules), *(p.requires_grad for p in self._parameters.values()))
        if (key := (inputs.shape, autocast, modes)) not in self._graphs:
            self._graphs[key] = self._record(inputs.clone(), labels.clone(), autocast)
            self._version = structure_version()
        graph = self._graphs[key]
        graph.inputs.copy_(inputs)
        graph.labels.copy_(labels)
        graph.replay()
        return graph.loss, graph.logits, graph.gradients

    def _record(self, inputs: Tensor, labels: Tensor, autocast: torch.dtype | None) -> _Graph:
        kind = inputs.device.type

        def step() -> tuple[Tensor, Tensor, dict[Any, Tensor]]:
            # Fresh leaves on the same memory: autograd ties a real parameter to the default stream,
            # which a capture may not wait for.
            leaves = {name: p.detach().requires_grad_(p.requires_grad) for name, p in self._parameters.items()}
            # Autocast's cache would free memory that the graph still uses.
            with torch.autocast(kind, autocast, enabled=autocast is not None, cache_enabled=False):
                logits = torch.func.functional_call(self._model, leaves, inputs)
                loss = functional.cross_entropy(logits, labels)
            trained = {self._parameters[name]: leaf for name, leaf in leaves.items() if leaf.requires_grad}
            with torch.autocast(kind, enabled=False):
                found = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
            gradients = {p: _laid_out_as(p, each) for p, each in zip(trained, found, strict=True) if each is not None}
            return loss.detach(), logits.detach(), gradients

        with preserve_state(self._model):
            replay, outputs = capture_cuda(step)
        return _Graph(inputs, labels, replay, *outputs)


def _laid_out_as(parameter: Tensor, gradient: Tensor) -> Tensor:
    """A fused optimizer needs this, and `backward()` would see to it."""
    return gradient if gradient.stride() == parameter.stride() else torch.empty_like(parameter).copy_(gradient)


class _Precomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: dict[Any, Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients, ctx.parameters = gradients, parameters
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # The product is also a copy, so no `.grad` aliases memory that the next replay overwrites.
        scaled = dict(zip(ctx.gradients, multiply_all(list(ctx.gradients.values()), scale), strict=True))
        return None, None, *map(scaled.get, ctx.parameters)
