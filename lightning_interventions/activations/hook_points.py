"""Sites: modules whose output passes through a change of activation, noise and damping, in that order.

One hook a site applies all three, so the order of the callbacks cannot matter.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

from lightning_interventions.checkpoints.formats import FORMAT_VERSION, require_readable
from lightning_interventions.errors import InterventionError
from lightning_interventions.layers.kinds import is_activation
from lightning_interventions.layers.names import is_named, no_match, plain_name
from lightning_interventions.layers.structure import mark_restructured

from .noise import add_noise

ACTIVATIONS: dict[str, tuple[type[nn.Module], Callable[[Tensor], Tensor]]] = {
    "elu": (nn.ELU, functional.elu),
    "gelu": (nn.GELU, functional.gelu),
    "identity": (nn.Identity, torch.clone),
    "leaky_relu": (nn.LeakyReLU, functional.leaky_relu),
    "mish": (nn.Mish, functional.mish),
    "relu": (nn.ReLU, torch.relu),
    "sigmoid": (nn.Sigmoid, torch.sigmoid),
    "silu": (nn.SiLU, functional.silu),
    "softplus": (nn.Softplus, functional.softplus),
    "tanh": (nn.Tanh, torch.tanh),
}

# A plain model's `load_state_dict` rejects this key, and so shows its name to the user.
MARKER = "modulated__load_with_lightning_interventions_restore"

_SITE = "_intervention_site"


@dataclass
class Site:
    damping: float = 1.0
    activation: str | None = None
    noise: tuple[int, ...] = ()
    """Handles of the noise that is added here."""
    was_inplace: bool = False
    hooks: list[RemovableHandle] = field(default_factory=list)

    @property
    def modulated(self) -> bool:
        return self.damping != 1 or self.activation is not None

    def __getstate__(self) -> dict[str, Any]:
        # Noise belongs to a run, and does not follow a copy of the model out of it.
        return {**vars(self), "noise": ()}


def find_hook_points(model: nn.Module, patterns: Sequence[str] | None) -> dict[str, nn.Module]:
    """The modules that `patterns` name, or by default every activation module."""
    expose_activations(model)
    modules = {plain_name(name): module for name, module in model.named_modules() if name}
    leaves = [name for name, module in modules.items() if not any(module.children())]
    if patterns is None:
        if found := {name: module for name, module in modules.items() if is_activation(module)}:
            return found
        raise InterventionError(
            "The model has no activation modules to attach to; a call such as F.relu(x) is not a module. "
            f"Use nn.ReLU and its like, or name the modules to act after, as in sites={leaves[:2]}."
        )
    for pattern in patterns:
        if not any(is_named(name, pattern) for name in modules):
            raise no_match("sites", pattern, leaves)
    found = {name: module for name, module in modules.items() if any(is_named(name, p) for p in patterns)}
    for name, module in found.items():
        if type(module).forward is nn.Module.forward:
            raise InterventionError(f"The site {name} is a container that is never called. Name its modules.")
    return found


def hook_point_of(module: nn.Module) -> Site | None:
    return vars(module).get(_SITE)


def open_sites(modules: Iterable[nn.Module]) -> list[Site]:
    """Hook each module that is not hooked yet. A new site is neutral."""
    modules = list(modules)
    fresh = [module for module in modules if hook_point_of(module) is None]
    for module in fresh:
        vars(module)[_SITE] = Site(
            hooks=[
                module.register_forward_hook(_intervene, prepend=True),
                module.register_state_dict_post_hook(_save_modulation),
                module.register_load_state_dict_pre_hook(_load_modulation),
            ]
        )
    if fresh:
        _hooks_changed()
    return [vars(module)[_SITE] for module in modules]


def close_neutral_sites(model: nn.Module) -> None:
    """Unhook the sites that no longer do anything."""
    neutral = [m for m in model.modules() if (site := hook_point_of(m)) and not site.modulated and not site.noise]
    for module in neutral:
        for hook in vars(module).pop(_SITE).hooks:
            hook.remove()
    if neutral:
        _hooks_changed()


def set_modulation(module: nn.Module, damping: float, activation: str | None) -> None:
    if activation is not None and activation not in ACTIVATIONS:
        raise InterventionError(f"Unknown activation {activation!r}; the choices are {', '.join(ACTIVATIONS)}.")
    (site,) = open_sites([module])
    site.damping, site.activation = damping, activation
    # The new activation reads the old one's input, which an in-place module would overwrite.
    site.was_inplace |= bool(getattr(module, "inplace", False))
    if site.was_inplace:
        vars(module)["inplace"] = activation is None
    mark_restructured()


def marker(site: Site) -> Tensor:
    """The site's modulation as a tensor, which is all that a `state_dict` may safely hold."""
    fields = {"format_version": FORMAT_VERSION, "damping": site.damping, "activation": site.activation}
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def read_marker(stored: Tensor) -> tuple[float, str | None]:
    fields = json.loads(bytes(stored.to(torch.uint8).tolist()))
    require_readable(fields)
    return fields["damping"], fields["activation"]


def apply_marker(module: nn.Module, stored: Tensor) -> None:
    set_modulation(module, *read_marker(stored))


def _intervene(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
    site = getattr(module, _SITE)
    if not site.modulated and not site.noise:
        return None
    if site.activation is not None:
        output = inputs[0]
    # Recurrent and attention layers return their output first, then their state or attention weights.
    first = output[0] if type(output) is tuple else output
    if not isinstance(first, Tensor):
        raise InterventionError(f"A site must return a tensor, but {type(module).__name__} returned {type(first)}.")
    if first.is_nested:
        parts = [_transform(site, part, module.training) for part in first.unbind()]
        first = torch.nested.as_nested_tensor(parts, layout=first.layout)
    else:
        first = _transform(site, first, module.training)
    return (first, *output[1:]) if type(output) is tuple else first


def _transform(site: Site, values: Tensor, training: bool) -> Tensor:
    if site.activation is not None:
        values = ACTIVATIONS[site.activation][1](values)
    for handle in site.noise:
        values = add_noise(values, handle, training)
    return values if site.damping == 1 else values * site.damping


def _save_modulation(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if (site := hook_point_of(module)) and site.modulated:
        state[prefix + MARKER] = marker(site)


def _load_modulation(
    module: nn.Module, state: dict[str, Any], prefix: str, _: Any, __: bool, missing: list[str], *___: Any
) -> None:
    if prefix + MARKER in state:
        apply_marker(module, state.pop(prefix + MARKER))
    elif (site := hook_point_of(module)) and site.modulated:
        missing.append(prefix + MARKER)


def expose_activations(model: nn.Module) -> None:
    """Give each transformer layer's activation, by default a function, a module of its own."""
    for layer in list(model.modules()):
        if isinstance(layer, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
            kinds: dict[Any, type[nn.Module]] = {functional.relu: nn.ReLU, functional.gelu: nn.GELU}
            current = layer.activation
            module = kinds[current]().train(layer.training) if current in kinds else current
            if isinstance(module, nn.Module):
                replace_child(layer, "activation", module)


def replace_child(parent: nn.Module, name: str, child: nn.Module) -> None:
    setattr(parent, name, child)
    if isinstance(parent, nn.TransformerDecoderLayer) and name == "activation":
        # A copy of this layer falls back to ReLU unless it finds the activation among its plain attributes.
        vars(parent)[name] = child


def _hooks_changed() -> None:
    # Compiled code does not notice a new hook.
    torch._dynamo.reset_code_caches()
    mark_restructured()
