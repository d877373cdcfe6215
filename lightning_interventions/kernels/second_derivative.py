"""A kernel's result has no gradient, so a backward pass that is itself differentiated goes through torch."""

from torch import Tensor
from torch.nn import grad


def differentiable_gradients(
    error: Tensor, x: Tensor, feedback: Tensor, stride: int, for_x: bool, for_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Those of a 3x3 convolution's input and weight."""
    to_x = grad.conv2d_input(x.shape, feedback.to(error.dtype), error, stride, 1) if for_x else None
    return to_x, grad.conv2d_weight(x, feedback.shape, error, stride, 1) if for_weight else None
