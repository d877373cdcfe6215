"""Damping and changes of activation on a model, with or without a Trainer."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn

from lightning_interventions.arguments import require_number
from lightning_interventions.errors import InterventionError
from lightning_interventions.layers.kinds import is_activation
from lightning_interventions.layers.names import Patterns, as_patterns, plain_name

from .hook_points import (
    ACTIVATIONS,
    MARKER,
    apply_marker,
    close_neutral_sites,
    expose_activations,
    find_hook_points,
    hook_point_of,
    marker,
    open_sites,
    set_modulation,
)


def require_modulation(damping: float, activation: str | None) -> float:
    """Check the arguments, and return the damping as a plain float."""
    if activation is not None and (not isinstance(activation, str) or activation not in ACTIVATIONS):
        raise InterventionError(f"`activation` must be one of {', '.join(ACTIVATIONS)}; not {activation!r}.")
    return require_number("damping", damping)


def modulation_sites(model: nn.Module, sites: Patterns, activation: str | None) -> list[nn.Module]:
    """Find the sites and hook them, neutral."""
    modules = find_hook_points(model, as_patterns("sites", sites))
    for name, module in modules.items():
        if activation is not None and not is_activation(module) and not isinstance(module, nn.Identity):
            raise InterventionError(f"The site {name} is a {type(module).__name__}, so it has no activation to change.")
    open_sites(modules.values())
    return list(modules.values())


def modulate(model: nn.Module, damping: float = 1.0, activation: str | None = None, *, sites: Patterns = None) -> None:
    """Make each site compute `damping * activation(x)` from now on, in place of any earlier modulation."""
    damping = require_modulation(damping, activation)
    for module in modulation_sites(model, sites, activation):
        set_modulation(module, damping, activation)
    close_neutral_sites(model)


def remove_modulation(model: nn.Module) -> None:
    """Give the model its own activations back, undamped. The weights stay as they are."""
    neutralise(model)
    close_neutral_sites(model)


def modulations(model: nn.Module) -> dict[str, tuple[float, str | None]]:
    """The damping and the new activation, if any, of each modulated site."""
    sites = ((plain_name(name), hook_point_of(module)) for name, module in model.named_modules())
    return {name: (site.damping, site.activation) for name, site in sites if site and site.modulated}


def neutralise(model: nn.Module) -> None:
    for module in model.modules():
        if (site := hook_point_of(module)) and site.modulated:
            set_modulation(module, 1.0, None)


def markers(model: nn.Module) -> dict[str, Tensor]:
    """The entries that modulation adds to the model's `state_dict`."""
    sites = ((name, hook_point_of(module)) for name, module in model.named_modules(remove_duplicate=False))
    return {f"{name}.{MARKER}": marker(site) for name, site in sites if site and site.modulated}


def pop_markers(state_dict: MutableMapping[str, Any]) -> dict[str, Tensor]:
    return {key: state_dict.pop(key) for key in list(state_dict) if key.endswith(MARKER)}


def apply_markers(model: nn.Module, stored: Mapping[str, Tensor]) -> None:
    names = {plain_name(key).removesuffix(f".{MARKER}"): value for key, value in stored.items()}
    if names:
        expose_activations(model)
    modules = {plain_name(name): module for name, module in model.named_modules(remove_duplicate=False)}
    if missing := [name for name in names if name not in modules]:
        raise InterventionError(f"The checkpoint modulates {missing[0]}, but the model has no such module.")
    open_sites(modules[name] for name in names)
    for name, value in names.items():
        apply_marker(modules[name], value)
