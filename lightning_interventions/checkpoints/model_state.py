"""Masks and modulation on their way into and out of a checkpoint."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

from torch import Tensor, nn

from lightning_interventions.activations.hook_points import modulation_of
from lightning_interventions.activations.markers import MARKER, add_guard, pop_markers
from lightning_interventions.activations.modulation import apply_markers, markers, suspend_modulation
from lightning_interventions.activations.selection import expose_activations
from lightning_interventions.files import require_known_format
from lightning_interventions.layers.feedback import feedback_name
from lightning_interventions.layers.names import plain_name
from lightning_interventions.sparsity.bits import is_zero_outside, pack, unpack, zero_outside
from lightning_interventions.sparsity.masks import maskable_parameters, replace_masks

KEY = "interventions"
# Version 1 has no pattern beside a mask, and no guard against loading a modulated model as a plain one.
FORMAT_VERSION = 2


def stored_masks(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: unpack(mask["bits"], mask["shape"]) for name, mask in _mask_entries(checkpoint).items()}


def save_model(model: nn.Module, checkpoint: dict[str, Any], in_force: bool) -> None:
    """Add the masks and the modulation to a finished `checkpoint`.

    Another callback may have put other weights there, such as an average; they are masked and marked too.
    When the masks are not `in_force`, one that the model's own weight has outgrown is left out instead.
    """
    state_dict = checkpoint.get("state_dict", {})
    pop_markers(state_dict)
    stored = {}
    for weight in maskable_parameters(model):
        if (mask := weight.mask) is None or (not in_force and weight.stale):
            continue
        stored[weight.name] = {"shape": list(mask.shape), "bits": pack(mask), "pattern": weight.pattern}
        for name in (*weight.names, *map(feedback_name, weight.names)):
            saved = state_dict.get(name)
            if saved is not None and saved.shape == mask.shape and not is_zero_outside(saved, mask):
                state_dict[name] = saved.clone()
                zero_outside(state_dict[name], mask.to(saved.device))
    if guarded := _key_to_guard(model, state_dict):
        add_guard(state_dict, guarded)
    state_dict.update(markers(model))
    checkpoint[KEY] = {"format_version": FORMAT_VERSION, "masks": stored}


def load_model(model: nn.Module, checkpoint: dict[str, Any], load_weights: Callable[[], object]) -> None:
    """Call `load_weights` with the markers taken out of `checkpoint`, then set masks and modulation."""
    masks = stored_masks(checkpoint)
    checkpoint["state_dict"] = copy(checkpoint["state_dict"])
    modulation, earlier = pop_markers(checkpoint["state_dict"]), markers(model)
    suspend_modulation(model)
    try:
        load_weights()
    except Exception:
        apply_markers(model, earlier)
        raise
    apply_markers(model, modulation)
    replace_masks(model, masks, {name: entry.get("pattern") for name, entry in _mask_entries(checkpoint).items()})


def drop_absent_modules(model: nn.Module, checkpoint: dict[str, Any]) -> None:
    """Take out of `checkpoint` what belongs to modules that `model` lacks, such as those built in `setup`."""
    if any(key.endswith(MARKER) for key in checkpoint["state_dict"]):
        expose_activations(model)
    present = {plain_name(name) for name, _ in model.named_modules(remove_duplicate=False)}
    for entries in (checkpoint["state_dict"], checkpoint[KEY]["masks"]):
        for key in [key for key in entries if plain_name(key).rpartition(".")[0] not in present]:
            del entries[key]


def _mask_entries(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    stored = checkpoint.get(KEY, {"format_version": FORMAT_VERSION, "masks": {}})
    require_known_format("The stored intervention state", stored["format_version"], FORMAT_VERSION)
    return stored["masks"]


def _key_to_guard(model: nn.Module, state_dict: Mapping[str, Any]) -> str | None:
    """The parameter nearest before the first modulated module, so that it lies in the same part of the model."""
    key, is_modulated = None, False
    for prefix, module in model.named_modules():
        own = [name for name, _ in module.named_parameters(prefix, recurse=False) if name in state_dict]
        key, is_modulated = own[-1] if own else key, is_modulated or modulation_of(module) is not None
        if key and is_modulated:
            return key
    return None
