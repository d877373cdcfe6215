"""How a `state_dict` records modulation, so that no plain model takes its weights unnoticed."""

import json
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor

from lightning_interventions.files import require_known_format

# A plain model's `load_state_dict` rejects this key, and so shows its name to the user.
MARKER = "modulated__load_with_lightning_interventions_restore"
FORMAT_VERSION = 1

# With strict=False torch ignores an unknown key, but never a wrong shape. No real tensor starts with these axes.
_GUARD_AXES = (1,) * 6


def marker(damping: float, activation: str | None) -> Tensor:
    """A modulation as a tensor, which is all that a `state_dict` may safely hold."""
    fields = {"format_version": FORMAT_VERSION, "damping": damping, "activation": activation}
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def read_marker(stored: Tensor) -> tuple[float, str | None]:
    fields = json.loads(bytes(stored.to(torch.uint8).tolist()))
    require_known_format("The stored modulation", fields["format_version"], FORMAT_VERSION)
    return fields["damping"], fields["activation"]


def pop_markers(state_dict: MutableMapping[str, Any]) -> dict[str, Tensor]:
    """Leave the weights alone in `state_dict`, in their own shapes."""
    remove_guard(state_dict)
    return {key: state_dict.pop(key) for key in list(state_dict) if key.endswith(MARKER)}


def add_guard(state_dict: MutableMapping[str, Any], key: str) -> None:
    """Give one tensor a shape that no plain model accepts."""
    state_dict[key] = state_dict[key][(None,) * len(_GUARD_AXES)]


def remove_guard(state_dict: MutableMapping[str, Any]) -> None:
    if any(key.endswith(MARKER) for key in state_dict):
        for key, value in state_dict.items():
            if isinstance(value, Tensor) and value.shape[: len(_GUARD_AXES)] == _GUARD_AXES:
                state_dict[key] = value[(0,) * len(_GUARD_AXES)]
