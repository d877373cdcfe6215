"""A model or a checkpoint, reduced to the tensors, masks and modulation that a comparison needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

from torch import Tensor, nn

from lightning_interventions.activations.hook_points import ACTIVATIONS
from lightning_interventions.activations.markers import MARKER, pop_markers, read_marker
from lightning_interventions.checkpoints.model_state import stored_masks
from lightning_interventions.checkpoints.reading import read_checkpoint
from lightning_interventions.errors import InterventionError
from lightning_interventions.layers.feedback import feedback_name
from lightning_interventions.layers.kinds import is_activation
from lightning_interventions.layers.names import plain_name
from lightning_interventions.sparsity.masks import maskable_parameters

Source = nn.Module | Mapping[str, Any] | str | PathLike[str]
"""A model, a Lightning checkpoint or a `state_dict`, or the path of either."""


@dataclass(frozen=True)
class Snapshot:
    tensors: dict[str, Tensor]
    masks: dict[str, Tensor]
    modulation: dict[str, tuple[float, str | None]]
    activations: dict[str, str]
    """Each hook point's own activation. A checkpoint does not say."""


def snapshots(before: Source, after: Source) -> tuple[Snapshot, Snapshot]:
    """Both, once they are known to have the same tensors."""
    first, second = _snapshot(before), _snapshot(after)
    for name in sorted(first.tensors.keys() | second.tensors.keys()):
        shapes = [tuple(each.tensors[name].shape) if name in each.tensors else "absent" for each in (first, second)]
        if shapes[0] != shapes[1]:
            raise InterventionError(f"The two networks differ in shape: {name} is {shapes[0]}, then {shapes[1]}.")
    return first, second


def distinct_names(first: Snapshot, second: Snapshot) -> list[str]:
    """The tensors' names, without the later names of a tensor that is tied in both."""
    names: dict[Any, str] = {}
    for name in first.tensors:
        pair = first.tensors[name], second.tensors[name]
        names.setdefault(tuple((each.data_ptr(), each.shape, each.stride()) for each in pair), name)
    return list(names.values())


def is_weight(name: str, *both: Snapshot) -> bool:
    """A matrix or kernel that is called a weight, or anything with a mask."""
    is_matrix = both[0].tensors[name].ndim > 1 and "weight" in name.rpartition(".")[2]
    return is_matrix or any(name in each.masks for each in both)


def _snapshot(source: Source) -> Snapshot:
    if isinstance(source, nn.Module):
        state = dict(source.state_dict())
        masks = {
            each.name: mask
            for each in maskable_parameters(source)
            if (mask := each.mask) is not None and not each.stale
        }
        own = {plain_name(name): _activation(m) for name, m in source.named_modules() if is_activation(m)}
    else:
        checkpoint = read_checkpoint(source)
        state, masks, own = dict(checkpoint["state_dict"]), stored_masks(checkpoint), {}
    modulation = {
        plain_name(key).removesuffix(f".{MARKER}"): read_marker(marker) for key, marker in pop_markers(state).items()
    }
    tensors = {
        plain_name(name): value
        for name, value in state.items()
        if isinstance(value, Tensor) and value.is_floating_point() and not name.endswith(feedback_name(""))
    }
    masks |= _fold_torch_pruning(tensors)
    for name, tensor in tensors.items():
        if (name in masks or name.endswith(("weight", "bias"))) and not _is_finite(tensor):
            raise InterventionError(f"{name} is not finite: training has diverged.")
    return Snapshot(tensors, masks, modulation, own)


def _fold_torch_pruning(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """`torch.nn.utils.prune` stores a weight as `_orig` and `_mask`: put their product in their place."""
    masks = {}
    for name in [key.removesuffix("_orig") for key in tensors if key.endswith("_orig")]:
        if f"{name}_mask" in tensors:
            mask = tensors.pop(f"{name}_mask")
            tensors[name], masks[name] = tensors.pop(f"{name}_orig") * mask, mask != 0
    return masks


def _is_finite(tensor: Tensor) -> bool:
    """A finite sum settles it, in a tenth of the time."""
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


def _activation(module: nn.Module) -> str:
    """The name that a modulation would give the same function, if there is one."""
    described = repr(module).replace(", inplace=True", "").replace("inplace=True", "")
    return next((name for name, (kind, _) in ACTIVATIONS.items() if repr(kind()) == described), described)
