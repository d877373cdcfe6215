"""Masks and modulation on their way into and out of a checkpoint."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any, TypeVar

import torch
from torch import nn

from lightning_interventions.activations.hook_points import MARKER, close_neutral_sites, expose_activations
from lightning_interventions.activations.modulation import apply_markers, markers, neutralise, pop_markers
from lightning_interventions.layers.feedback import feedback_name
from lightning_interventions.layers.names import plain_name
from lightning_interventions.sparsity.bits import is_zero_outside, pack, unpack, zero_outside
from lightning_interventions.sparsity.masks import set_masks, weights

from .formats import FORMAT_VERSION, require_readable
from .reading import Checkpoint, read_checkpoint

KEY = "interventions"

Model = TypeVar("Model", bound=nn.Module)


def restore(model: Model, checkpoint: Checkpoint, *, strict: bool = True) -> Model:
    """Load weights, masks and modulation into `model`, in place of its own, and return it.

    `checkpoint` is a Lightning checkpoint or a bare `state_dict` (which has no masks), or either's path.
    """
    loaded = read_checkpoint(checkpoint)
    load_model(model, loaded, lambda: model.load_state_dict(loaded["state_dict"], strict=strict))
    close_neutral_sites(model)
    return model


def stored_masks(checkpoint: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    stored = checkpoint.get(KEY, {"format_version": FORMAT_VERSION, "masks": {}})
    require_readable(stored)
    return {name: unpack(mask["bits"], mask["shape"]) for name, mask in stored["masks"].items()}


def save_model(model: nn.Module, checkpoint: dict[str, Any], in_force: bool) -> None:
    """Add the masks and the modulation to a finished `checkpoint`.

    Another callback may have put other weights there, such as an average; they are masked and marked too.
    When the masks are not `in_force`, one that the model's own weight has outgrown is left out instead.
    """
    state_dict = checkpoint.get("state_dict", {})
    stored = {}
    for weight in weights(model):
        if (mask := weight.mask) is None or (not in_force and weight.stale):
            continue
        stored[weight.name] = {"shape": list(mask.shape), "bits": pack(mask)}
        for name in (*weight.names, *map(feedback_name, weight.names)):
            saved = state_dict.get(name)
            if saved is not None and saved.shape == mask.shape and not is_zero_outside(saved, mask):
                state_dict[name] = saved.clone()
                zero_outside(state_dict[name], mask.to(saved.device))
    pop_markers(state_dict)
    state_dict.update(markers(model))
    checkpoint[KEY] = {"format_version": FORMAT_VERSION, "masks": stored}


def load_model(model: nn.Module, checkpoint: dict[str, Any], load_weights: Callable[[], object]) -> None:
    """Call `load_weights` with the markers taken out of `checkpoint`, then set masks and modulation."""
    masks = stored_masks(checkpoint)
    checkpoint["state_dict"] = copy(checkpoint["state_dict"])
    modulation, earlier = pop_markers(checkpoint["state_dict"]), markers(model)
    neutralise(model)
    try:
        load_weights()
    except Exception:
        apply_markers(model, earlier)
        raise
    apply_markers(model, modulation)
    set_masks(model, masks)


def drop_absent_modules(model: nn.Module, checkpoint: dict[str, Any]) -> None:
    """Take out of `checkpoint` what belongs to modules that `model` lacks, such as those built in `setup`."""
    if any(key.endswith(MARKER) for key in checkpoint["state_dict"]):
        expose_activations(model)
    present = {plain_name(name) for name, _ in model.named_modules(remove_duplicate=False)}
    for entries in (checkpoint["state_dict"], checkpoint[KEY]["masks"]):
        for key in [key for key in entries if plain_name(key).rpartition(".")[0] not in present]:
            del entries[key]
