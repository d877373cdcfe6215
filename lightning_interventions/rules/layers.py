"""Sorts a model's modules into what a rule serves, and what it cannot."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import Tensor, nn
from torch.nn.parameter import UninitializedParameter

from lightning_interventions.layers.kinds import is_activation

Conv = nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
Layer = nn.Linear | Conv

_PLAIN_FORWARDS = {kind.forward for kind in Layer.__args__}
# These send no error through a weight matrix, so they learn from their local Jacobian under any rule.
_LOCAL = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


@dataclass
class Parts:
    """A model's modules and parameters by name, less those that the user excluded."""

    layers: dict[str, Layer]
    populations: dict[str, nn.Module]
    unserved: dict[str, str]
    parameters: dict[str, Tensor]


def find_parts(model: nn.Module, exclude: Sequence[str] = ()) -> Parts:
    """A population is an activation module, or a module whose `is_population` is true."""

    def is_excluded(name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in exclude)

    parts = Parts({}, {}, {}, {})
    closed: list[str] = []
    for name, module in model.named_modules():
        if name.startswith(tuple(closed)):
            continue
        if is_excluded(name) or (isinstance(module, Layer) and is_excluded(f"{name}.weight")):
            pass
        elif reason := _why_unserved(module):
            parts.unserved[name] = reason
        elif is_activation(module) or getattr(module, "is_population", False):
            parts.populations[name] = module
        else:
            if isinstance(module, Layer):
                parts.layers[name] = module
            own = module.named_parameters(name, recurse=False)
            parts.parameters |= {key: parameter for key, parameter in own if not is_excluded(key)}
            continue
        closed.append(f"{name}." if name else "")
    return parts


def _why_unserved(module: nn.Module) -> str | None:
    own = dict(module.named_parameters(recurse=False))
    kind = type(module).__name__
    if any(isinstance(parameter, UninitializedParameter) for parameter in own.values()):
        return f"a {kind} has no weight until its first forward pass"
    if isinstance(module, Layer):
        if "weight" not in own:
            return f"its weight is computed by a parametrization, not stored ({kind})"
        if type(module).forward not in _PLAIN_FORWARDS or "forward" in vars(module):
            return f"{kind} has a forward pass of its own"
        return None
    # A container may only add its own parameters, as a positional embedding is. The first pass will tell.
    is_container = next(module.children(), None) is not None and not isinstance(module, nn.MultiheadAttention)
    if is_container or isinstance(module, _LOCAL):
        return None
    if any(parameter.squeeze().dim() > 1 for parameter in own.values()):
        return f"{kind} applies its weights itself, not through a Linear or Conv layer"
    return None
