"""Which weights pruning and regrowth cover."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_interventions.errors import InterventionError
from lightning_interventions.layers.names import is_named, lies_under, no_match

from .masks import MaskedParameter, weights
from .selection import Ranking

_LAYERS = (
    nn.Linear, nn.Bilinear, nn.modules.conv._ConvNd, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention
)  # fmt: skip


def targets(model: nn.Module, include: Sequence[str] | None, exclude: Sequence[str] | None) -> list[MaskedParameter]:
    """The covered weights: by default those of linear, convolutional, recurrent and attention layers."""
    everything = [weight for weight in weights(model) if not _is_empty(weight.parameter)]
    if include is None:
        chosen = {weight for weight in everything if _is_usual(weight)}
    else:
        chosen = {weight for pattern in include for weight in _included(everything, pattern)}
    for pattern in exclude or ():
        chosen -= set(_matching(everything, "exclude", pattern))
    _refuse_computed_weights(model, include, exclude)
    if not chosen:
        raise InterventionError(
            "No weight is covered. The default is the weights of linear, convolutional, recurrent and "
            "attention layers; name others with `include`, or exclude fewer."
        )
    ordered = [weight for weight in everything if weight in chosen]
    for weight in ordered:
        _require_whole(weight)
    return ordered


def ranking(weight: MaskedParameter, scores: Tensor, eligible: Tensor | None, absolute: bool = False) -> Ranking:
    layer = next((module for module, _ in weight.owners if _is_layer(module)), None)
    transposed = _is_conv1d(layer) or bool(getattr(layer, "transposed", False))
    return Ranking(weight.name, scores, eligible, absolute, transposed)


def require_finite(weight: MaskedParameter) -> None:
    if not torch.stack(weight.parameter.detach().aminmax()).isfinite().all():
        raise InterventionError(f"The weights of {weight.name} are not finite: training has diverged.")


def _is_conv1d(module: nn.Module | None) -> bool:
    """Hugging Face's linear layer in GPT-2, whose weight is stored inputs first."""
    return type(module).__name__ == "Conv1D"


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, _LAYERS) or _is_conv1d(module)


def _is_empty(parameter: nn.Parameter) -> bool:
    return not nn.parameter.is_lazy(parameter) and not hasattr(parameter, "ds_id") and parameter.numel() == 0


def _is_usual(weight: MaskedParameter) -> bool:
    by_default = any(_is_layer(module) and "weight" in attribute for module, attribute in weight.owners)
    matrix = nn.parameter.is_lazy(weight.parameter) or weight.parameter.ndim > 1
    return (by_default and matrix) or weight.mask is not None


def _matching(everything: list[MaskedParameter], argument: str, pattern: str) -> list[MaskedParameter]:
    found = [weight for weight in everything if any(lies_under(name, pattern) for name in weight.names)]
    if not found:
        raise no_match(argument, pattern, [weight.name for weight in everything if _is_usual(weight)])
    return found


def _included(everything: list[MaskedParameter], pattern: str) -> list[MaskedParameter]:
    """A pattern takes the usual weights below it; failing those, the matrices; then what it names itself."""
    found = _matching(everything, "include", pattern)
    chosen = (
        [weight for weight in found if _is_usual(weight)]
        or [weight for weight in found if weight.parameter.ndim > 1]
        or [weight for weight in found if any(is_named(name, pattern) for name in weight.names)]
    )
    if not chosen:
        raise InterventionError(
            f"`include` pattern {pattern!r} matches no matrix. To cover {found[0].name}, name it in full."
        )
    return chosen


def _refuse_computed_weights(model: nn.Module, include: Sequence[str] | None, exclude: Sequence[str] | None) -> None:
    """A weight that is computed in each forward pass has no parameter to hold zeros."""
    for name, module in model.named_modules():
        computed = "weight" in vars(module) or nn.utils.parametrize.is_parametrized(module)
        if computed and _is_layer(module):
            wanted = include is None or any(lies_under(f"{name}.weight", pattern) for pattern in include)
            if wanted and not any(lies_under(f"{name}.weight", pattern) for pattern in exclude or ()):
                raise InterventionError(
                    f"The weight of {name} is computed by a parametrization or by torch.nn.utils.prune. "
                    f'Remove that first, or leave the layer out with exclude="{name}".'
                )


def _require_whole(weight: MaskedParameter) -> None:
    parameter = weight.parameter
    if nn.parameter.is_lazy(parameter):
        raise InterventionError(f"{weight.name} is not initialised: pass one batch through the lazy model first.")
    if any(hasattr(parameter, sign) for sign in ("device_mesh", "ds_id", "_fsdp_flattened")):
        raise InterventionError(f"{weight.name} is sharded. Masks need whole weights: use one device or DDP.")
    if not parameter.is_floating_point():
        raise InterventionError(f"{weight.name} is {parameter.dtype}; only floating-point weights take masks.")
