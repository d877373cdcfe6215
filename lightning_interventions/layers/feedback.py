"""A weight's feedback twin: rules create it, and masks cover it."""

from torch import Tensor, nn


def feedback_name(weight_name: str) -> str:
    """The attribute that holds the twin, on the module that owns the weight."""
    return f"{weight_name}_feedback"


def feedback_weight(module: nn.Module, weight_name: str = "weight") -> Tensor | None:
    """The twin of `module`'s weight: a Parameter if it learns, a buffer if it is frozen, or None."""
    return getattr(module, feedback_name(weight_name), None)


def forward_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """`model`'s parameters by name, less the twins."""
    return {name: p for name, p in model.named_parameters() if not name.endswith(feedback_name(""))}
