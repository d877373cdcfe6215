"""The kernels as differentiable operations. These check the types, sizes and layouts that kernels trust."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from . import direct, innovation, normalisation, winograd
from .vectors import LANES

_MAX_FEW_INPUTS = 4


class CpuKernels:
    """Each method returns None for arguments that it does not serve, and the caller then uses torch."""

    def convolve(self, layer: nn.Conv2d, x: Tensor, feedback: Tensor | None = None) -> Tensor | None:
        """`layer(x)`, with the error sent back through `feedback` if that is given."""
        weight, feedback = layer.weight, layer.weight if feedback is None else feedback
        (outputs, inputs, *size), stride = weight.shape, layer.stride[0]
        geometry = (size, layer.padding, layer.dilation, layer.groups, layer.stride[1], layer.padding_mode)
        is_plain = geometry == ([3, 3], (1, 1), (1, 1), 1, stride, "zeros") and layer.bias is None
        is_first_layer = inputs <= _MAX_FEW_INPUTS and not x.requires_grad
        fits = is_plain and outputs % LANES == 0 and (inputs % LANES == 0 or is_first_layer)
        if not (fits and _serves(x, weight, feedback) and x.shape[1] == inputs and feedback.shape == weight.shape):
            return None
        return _Convolution.apply(_channels_last(x), weight, feedback, stride)

    def norm_relu(self, x: Tensor, shortcut: Tensor | None, norm: nn.BatchNorm2d, relu: bool) -> Tensor | None:
        """`relu(norm(x) + shortcut)`, or the same without the ReLU. In training it updates `norm`'s statistics."""
        if norm.momentum is None or not (norm.affine and norm.track_running_stats):
            return None
        others = [] if shortcut is None else [shortcut]
        vectors: list[Any] = [norm.weight, norm.bias, norm.running_mean, norm.running_var]
        if not _serves(x, *others, *vectors) or x.shape[1] % LANES or x.numel() == x.shape[1]:
            return None
        if any(each.shape != x.shape for each in others) or any(each.shape != x.shape[1:2] for each in vectors):
            return None
        if not norm.training and torch.is_grad_enabled():
            return None
        shortcut = None if shortcut is None else _channels_last(shortcut)
        return _NormRelu.apply(_channels_last(x), shortcut, norm.weight, norm.bias, norm, relu)

    def teach(self, instruction: Tensor, activity: Tensor, *by_unit: Tensor) -> Tensor | None:
        """Dynamic innovation's teaching signal, given each unit's gain, and its predictor's slope and intercept."""
        if not _serves(instruction, activity) or instruction.shape != activity.shape or activity[0].numel() % LANES:
            return None
        if any((each.shape, each.dtype, each.is_cpu) != (activity[:1].shape, torch.float64, True) for each in by_unit):
            return None
        return innovation.teaching(*map(_channels_last, (instruction, activity, *by_unit)))


def _serves(images: Tensor, *others: Tensor) -> bool:
    is_recorded = torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu")
    are_plain = (type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype == torch.float32 for x in (images, *others))
    return not is_recorded and images.ndim == 4 and images.numel() > 0 and all(are_plain)


def _channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, feedback: Tensor, stride: int) -> Tensor:
        ctx.stride, ctx.is_direct = stride, stride > 1 or x.shape[1] < LANES
        ctx.save_for_backward(x, feedback)
        # Autograd forbids changing a custom function's view in place.
        return (direct.forward(x, weight, stride) if ctx.is_direct else winograd.forward(x, weight)).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor | None, ...]:
        (x, feedback), (for_x, for_weight) = ctx.saved_tensors, ctx.needs_input_grad[:2]
        error, weight = _channels_last(error), feedback if for_x else None
        if not (for_x or for_weight):
            return None, None, None, None
        if ctx.is_direct:
            return *direct.backward(error, x, weight, ctx.stride, for_weight), None, None
        return *winograd.backward(error, x if for_weight else None, weight), None, None


class _NormRelu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, shortcut: Tensor | None, weight: Tensor, bias: Tensor, norm: Any, relu: bool
    ) -> Tensor:
        mean, variance = normalisation.moments(x) if norm.training else (norm.running_mean, norm.running_var)
        if norm.training:
            count = x.numel() // x.shape[1]
            norm.running_mean.lerp_(mean, norm.momentum)
            norm.running_var.lerp_(variance * (count / (count - 1)), norm.momentum)
            norm.num_batches_tracked.add_(1)
        affine = [each.contiguous() for each in (mean, (variance + norm.eps).rsqrt_(), weight, bias)]
        y, ctx.relu = normalisation.normalise(x, shortcut, affine, relu), relu
        # Without a shortcut, recomputing the ReLU's input is cheaper than reading its output again.
        ctx.save_for_backward(x, y if relu and shortcut is not None else None, *affine)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor | None, ...]:
        x, y, *affine = ctx.saved_tensors
        return (
            *normalisation.backward(_channels_last(error), x, y, affine, ctx.relu, ctx.needs_input_grad[1]),
            None,
            None,
        )
