"""InterventionStrategy: one name for one device or DDP, in either of Lightning's namespaces.

A Trainer accepts only a Strategy from its own copy of Lightning, and the number of devices is known only
once the Trainer has parsed its arguments. So the object starts as a placeholder that every imported copy
accepts, and takes its real class when the Trainer has handed it the accelerator and the devices.
"""

import inspect
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch

from lightning_interventions._compat.namespaces import NAMESPACES, namespace_of
from lightning_interventions.errors import InterventionError
from lightning_interventions.phases import Boundary
from lightning_interventions.strategy.devices.hardware import Hardware, claim_hardware, visible_gpu
from lightning_interventions.strategy.devices.policy import PROTOCOL_POLICY, DevicePolicy
from lightning_interventions.strategy.resume.checkpoint_io import AtomicCheckpointIO

from .mixin import Options, StrategyMixin

if TYPE_CHECKING:
    _Strategy = Any
else:
    _Strategy = object

RESETS = ("phase", "never")


class InterventionStrategy(_Strategy):
    """Trains on authorised devices, resets optimizers at phase boundaries, and resumes bit for bit.

    It runs on one device, or as DDP if the Trainer has several.

    Args:
        policy: the cards that the run may use. By default: the protocol's policy on its host, and elsewhere
            whatever the Trainer chooses.
        reset: "phase" clears every optimizer's state at each phase boundary; "never" does not.
        folder: keep `last.ckpt` here, and resume from it if it exists. By default it is written beside
            the Trainer's other checkpoints, and `fit(ckpt_path=...)` resumes.
        deterministic: use deterministic kernels, which an exact resume on a GPU needs.
        ddp: arguments for Lightning's DDPStrategy, such as `find_unused_parameters`.
    """

    def __new__(cls: Any, *args: Any, **kwargs: Any) -> "InterventionStrategy":
        imported = tuple(name for name in NAMESPACES if name in sys.modules) or NAMESPACES[:1]
        return object.__new__(_placeholder(cls, imported))

    def __init__(
        self,
        policy: DevicePolicy | Hardware | None = None,
        *,
        reset: Literal["phase", "never"] = "phase",
        folder: str | Path | None = None,
        deterministic: bool = True,
        **ddp: Any,
    ) -> None:
        if reset not in RESETS:
            raise InterventionError(f"reset must be {' or '.join(RESETS)}, not {reset!r}.")
        if not isinstance(policy, DevicePolicy | Hardware | None):
            raise InterventionError(f"policy must be a DevicePolicy, not {policy!r}.")
        super().__init__()
        self.options = Options(reset, None if folder is None else Path(folder).absolute(), deterministic)
        self.resets: list[Boundary] = []
        self._policy, self._ddp = policy, ddp
        # The Trainer fills in those of these that it finds.
        self.cluster_environment = self.parallel_devices = self.num_nodes = self._layer_sync = None

    def _configure_launcher(self) -> None:
        """The Trainer's last call while it is built, and still before CUDA starts."""
        given = vars(self).copy()
        if "hardware" in given:
            raise InterventionError("This InterventionStrategy already serves a Trainer: create one for each.")
        self.hardware, devices = _settle(self._policy, given["parallel_devices"])
        is_parallel = len(devices) * given["num_nodes"] > 1
        namespace = namespace_of(self.accelerator)
        # Checked for one device too, so that a misspelt argument does not wait for a second one.
        if unknown := self._ddp.keys() - _ddp_arguments(namespace):
            raise InterventionError(f"InterventionStrategy has no argument {unknown.pop()!r}.")
        self.__class__ = _concrete(type(self).declared, namespace, is_parallel)
        plugins = {
            "accelerator": given["_accelerator"],
            "precision_plugin": given["_precision_plugin"],
            "checkpoint_io": given["_checkpoint_io"] or AtomicCheckpointIO(),
        }
        base = _base(namespace, is_parallel)
        if is_parallel:
            base.__init__(
                self, parallel_devices=devices, cluster_environment=given["cluster_environment"], **plugins, **self._ddp
            )
            self.num_nodes, self._layer_sync = given["num_nodes"], given["_layer_sync"]
            self.set_world_ranks()
        else:
            base.__init__(self, device=devices[0], **plugins)
        base._configure_launcher(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """DDP's spawn pickles the strategy, and a class made at run time has no name to import."""
        return _blank, type(self).recipe, self.__getstate__()


def _settle(policy: DevicePolicy | Hardware | None, asked: list[torch.device]) -> tuple[Hardware, list[torch.device]]:
    """The hardware and the devices to train on, given those that the Trainer has chosen."""
    on_gpu = asked[0].type == "cuda"
    if isinstance(policy, Hardware):
        return policy, asked
    if policy is None and not PROTOCOL_POLICY.is_on_its_host():
        return Hardware([visible_gpu(device.index) for device in asked if on_gpu]), asked
    if policy is None and not on_gpu:
        return Hardware(), asked
    hardware = claim_hardware(policy or PROTOCOL_POLICY)
    if policy is not None and not on_gpu:
        raise policy.violation(f"The Trainer's accelerator is {asked[0].type}")
    return hardware, [torch.device("cuda", index) for index in range(len(hardware.gpus))]


def _base(namespace: str, is_parallel: bool) -> Any:
    strategies = import_module(f"{namespace}.strategies")
    return strategies.DDPStrategy if is_parallel else strategies.SingleDeviceStrategy


def _ddp_arguments(namespace: str) -> set[str]:
    takers = (_base(namespace, True), torch.nn.parallel.DistributedDataParallel)
    return {name for taker in takers for name in inspect.signature(taker).parameters}


@cache
def _placeholder(declared: type, namespaces: tuple[str, ...]) -> Any:
    bases = (declared, *(_base(namespace, False) for namespace in namespaces))
    return type(declared.__name__, bases, {"declared": declared, "recipe": (_placeholder, declared, namespaces)})


@cache
def _concrete(declared: type, namespace: str, is_parallel: bool) -> Any:
    recipe = (_concrete, declared, namespace, is_parallel)
    return type(declared.__name__, (declared, StrategyMixin, _base(namespace, is_parallel)), {"recipe": recipe})


def _blank(make_class: Any, *arguments: Any) -> Any:
    return object.__new__(make_class(*arguments))
