"""What the kernels of a CPU and of a GPU have in common. It imports neither Numba nor Triton."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import grad


class CompilationError(RuntimeError):
    """The compiler is missing or has failed, so the caller may fall back to eager execution."""


class Kernels:
    """Each method returns None for arguments that it does not serve, and the caller then uses torch."""

    def convolve(self, layer: nn.Conv2d, x: Tensor, feedback: Tensor | None = None) -> Tensor | None:
        """`layer(x)`, with the error sent back through `feedback` if that is given."""
        return None

    def norm_relu(self, x: Tensor, shortcut: Tensor | None, norm: nn.BatchNorm2d, relu: bool) -> Tensor | None:
        """`relu(norm(x) + shortcut)`, or the same without the ReLU. In training it updates `norm`'s statistics."""
        return None

    def attend(self, joined: Tensor, heads: int) -> Tensor | None:
        """Self-attention, where each token's features are its queries, keys and values, each head by head."""
        return None

    def teach(self, instruction: Tensor, activity: Tensor, *by_unit: Tensor, overwrites: bool = False) -> Tensor | None:
        """Dynamic innovation's teaching signal, given each unit's gain, and its predictor's slope and intercept.

        If it `overwrites`, the signal may take the instruction's place in memory.
        """
        return None

    def inspect(
        self, taught: Tensor, instruction: Tensor, activity: Tensor, *by_unit: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """What an audit finds of that signal: the invariants, and each unit's batch sums of n, P and F."""
        return None

    def project(self, error: Tensor, feedback: Tensor) -> Tensor | None:
        """`error @ feedback`, for an output's error and a population's direct feedback."""
        return None


AUDITED_ROWS = 8


def audit_findings(found: Tensor) -> tuple[Tensor, Tensor]:
    """What `inspect` returns, from its kernel's `AUDITED_ROWS` channels-last rows.

    They are the batch sums of n, P and F, those of the squares of r - s, s, n - P - F and n, and the soma slope.
    """
    miss, instruction, left, neutral = found[3:7].sum((1, 2, 3))
    above, below = torch.stack([miss, left, neutral, instruction, neutral, instruction]).view(2, 3)
    error, traffic, strength = torch.where(above == 0, 0.0, (above / below).sqrt())
    return torch.stack([error, traffic, found[7].abs().max(), strength]), found[:3].permute(0, 3, 1, 2)


def is_three_by_three(layer: nn.Conv2d) -> bool:
    """Whether it is an ordinary 3x3 convolution that pads with one row of zeros."""
    geometry = (layer.weight.shape[2:], layer.padding, layer.dilation, layer.groups, layer.padding_mode)
    return geometry == ((3, 3), (1, 1), (1, 1), 1, "zeros") and layer.stride[0] == layer.stride[1]


def norm_vectors(x: Tensor, shortcut: Tensor | None, norm: nn.BatchNorm2d) -> list[Tensor] | None:
    """The weight, bias, running mean and running variance, if `norm` is an ordinary one and all the shapes fit."""
    vectors = [each for each in (norm.weight, norm.bias, norm.running_mean, norm.running_var) if each is not None]
    if norm.momentum is None or not norm.track_running_stats or len(vectors) < 4 or x.ndim != 4:
        return None
    fits = x.numel() > x.shape[1] and (shortcut is None or shortcut.shape == x.shape)
    return vectors if fits and are_vectors(vectors, x.shape[1]) else None


def is_population(signals: Sequence[Tensor], by_unit: Sequence[Tensor]) -> bool:
    """Whether `signals` are batches of one shape, and `by_unit` have a float64 for each of its units."""
    shape, device = signals[0].shape, signals[0].device
    if len(shape) != 4 or not shape.numel() or any(each.shape != shape for each in signals):
        return False
    return all((each.shape, each.dtype, each.device) == ((1, *shape[1:]), torch.float64, device) for each in by_unit)


def are_vectors(tensors: Sequence[Tensor], length: int) -> bool:
    return all(each.shape == (length,) and each.is_contiguous() for each in tensors)


def are_ordinary(*tensors: Tensor) -> bool:
    """Whether they have memory that a kernel can read, and no tracer would miss that kernel."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return not is_traced and all(type(each) in (Tensor, nn.Parameter) for each in tensors)


def channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


def differentiable_gradients(
    error: Tensor, x: Tensor, feedback: Tensor, stride: int, for_x: bool, for_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Those of a 3x3 convolution's input and weight, by torch, when a second derivative is to follow."""
    to_x = grad.conv2d_input(x.shape, feedback.to(error.dtype), error, stride, 1) if for_x else None
    return to_x, grad.conv2d_weight(x, feedback.shape, error, stride, 1) if for_weight else None
