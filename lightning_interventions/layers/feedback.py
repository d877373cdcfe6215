"""Feedback weights, which carry the error back in place of a forward weight. Rules create them and masks cover them."""

from torch import Tensor, nn

OPTIMIZER_STATE_PREFIX = "feedback_"
"""An optimizer that was not given a feedback weight keeps its state with the forward weight's, under this prefix."""


def feedback_name(weight_name: str) -> str:
    """The attribute that holds the feedback weight, on the module that owns the forward weight."""
    return f"{weight_name}_feedback"


def feedback_weight(module: nn.Module, weight_name: str = "weight") -> Tensor | None:
    """The feedback weight of `module`'s weight: a Parameter if it learns, a buffer if it is fixed, or None."""
    return getattr(module, feedback_name(weight_name), None)


def forward_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """`model`'s parameters by name, less the feedback weights."""
    return {name: p for name, p in model.named_parameters() if not name.endswith(feedback_name(""))}
