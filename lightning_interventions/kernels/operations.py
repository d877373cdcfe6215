"""The CPU's kernels as differentiable operations. These check the types, sizes and layouts that kernels trust."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from typing_extensions import override

from lightning_interventions._compat.autograd import is_watched
from lightning_interventions._compat.unshared import told_if_unshared

from . import attention, direct, innovation, normalisation, projection, winograd
from .arguments import are_ordinary, are_vectors, channels_last, is_population, is_three_by_three, norm_vectors
from .interface import Kernels
from .second_derivative import differentiable_gradients
from .vectors import LANES

_MAX_FEW_INPUTS = 4
# On so few pixels most taps fall on the padding, and most of a Winograd tile outside.
_MAX_TINY_MAP = 4
# Each thread keeps 36 numbers for every pair of channels. Beyond this they leave the cache, and torch is as fast.
_MAX_CHANNEL_PAIRS = 256 * 256
# The direct kernels work on eight images at a time.
_MIN_DIRECT_BATCH = 4


class CpuKernels(Kernels):
    @override
    def convolve(self, layer: nn.Conv2d, x: Tensor, feedback: Tensor | None = None) -> Tensor | None:
        weight, feedback = layer.weight, layer.weight if feedback is None else feedback
        (outputs, inputs, *_), stride = weight.shape, layer.stride[0]
        is_first_layer = inputs <= _MAX_FEW_INPUTS and not x.requires_grad
        fits = is_three_by_three(layer) and outputs % LANES == 0 and (inputs % LANES == 0 or is_first_layer)
        biases = [] if (bias := layer.bias) is None else [bias]
        if not (fits and _serves(x, weight, feedback, *biases) and x.shape[1] == inputs):
            return None
        if feedback.shape != weight.shape or not are_vectors(biases, outputs):
            return None
        is_direct = stride > 1 or inputs < LANES or x.shape[2] * x.shape[3] <= _MAX_TINY_MAP
        if inputs * outputs > _MAX_CHANNEL_PAIRS or (is_direct and x.shape[0] < _MIN_DIRECT_BATCH):
            return None
        return _Convolution.apply(channels_last(x), weight, feedback, bias, stride, is_direct)

    @override
    def norm_relu(self, x: Tensor, shortcut: Tensor | None, norm: nn.BatchNorm2d, relu: bool) -> Tensor | None:
        others = [] if shortcut is None else [shortcut]
        if not (vectors := norm_vectors(x, shortcut, norm)) or not _serves(x, *others, *vectors) or x.shape[1] % LANES:
            return None
        if not norm.training and torch.is_grad_enabled():
            return None
        shortcut = None if shortcut is None else channels_last(shortcut)
        return _NormRelu.apply(channels_last(x), shortcut, norm.weight, norm.bias, norm, relu)

    @override
    def attend(self, joined: Tensor, heads: int) -> Tensor | None:
        if not _are_plain(joined) or joined.ndim != 3 or not joined.numel() or joined.shape[2] % (3 * heads * LANES):
            return None
        return None if is_watched([joined]) else _Attention.apply(joined.contiguous(), heads)

    @override
    def teach(self, instruction: Tensor, activity: Tensor, *by_unit: Tensor, overwrites: bool = False) -> Tensor | None:
        if instruction.requires_grad or not _serves_population([instruction, activity], by_unit):
            return None
        return innovation.teaching(*map(channels_last, (instruction, activity, *by_unit)), overwrites=overwrites)

    @override
    def inspect(
        self, taught: Tensor, instruction: Tensor, activity: Tensor, *by_unit: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        if not _serves_population([taught, instruction, activity], by_unit):
            return None
        return innovation.inspect(*map(channels_last, (taught, instruction, activity, *by_unit)))

    @override
    def project(self, error: Tensor, feedback: Tensor) -> Tensor | None:
        if not _are_plain(error, feedback) or error.ndim != 2 or feedback.shape[:-1] != error.shape[1:]:
            return None
        if (
            error.requires_grad
            or not error.numel()
            or error.shape[1] > projection.MAX_CLASSES
            or feedback.shape[1] % LANES
        ):
            return None
        return projection.project(error.contiguous(), feedback.contiguous())


def _serves(images: Tensor, *others: Tensor) -> bool:
    return _are_plain(images, *others) and images.ndim == 4 and images.numel() > 0


def _serves_population(signals: Sequence[Tensor], by_unit: Sequence[Tensor]) -> bool:
    return _are_plain(*signals) and is_population(signals, by_unit) and signals[0].shape[1:].numel() % LANES == 0


def _are_plain(*tensors: Tensor) -> bool:
    if not are_ordinary(*tensors) or torch.is_autocast_enabled("cpu"):
        return False
    return all(x.is_cpu and x.dtype == torch.float32 for x in tensors)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, feedback: Tensor, bias: Tensor | None, stride: int, is_direct: bool
    ) -> Tensor:
        ctx.stride, ctx.is_direct = stride, is_direct
        ctx.save_for_backward(x, feedback)
        return direct.forward(x, weight, bias, stride) if is_direct else winograd.forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor | None, ...]:
        (x, feedback), (for_x, for_weight, _, for_bias, _, _) = ctx.saved_tensors, ctx.needs_input_grad
        error, to_x, to_weight = channels_last(error), None, None
        if torch.is_grad_enabled():
            to_x, to_weight = differentiable_gradients(error, x, feedback, ctx.stride, for_x, for_weight)
        elif ctx.is_direct:
            to_x = direct.input_gradient(error, x, feedback, ctx.stride) if for_x else None
            to_weight = direct.weight_gradient(error, x, ctx.stride) if for_weight else None
        elif for_x or for_weight:
            to_x, to_weight = winograd.backward(error, x if for_weight else None, feedback if for_x else None)
        return to_x, to_weight, None, error.sum((0, 2, 3)) if for_bias else None, None, None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joined: Tensor, heads: int) -> Tensor:
        ctx.heads = heads
        ctx.save_for_backward(joined)
        return attention.forward(joined, heads)

    @staticmethod
    @once_differentiable  # as torch's own attention on a CPU is
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor, None]:
        return attention.backward(error.contiguous(), ctx.saved_tensors[0], ctx.heads), None


class _NormRelu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, shortcut: Tensor | None, weight: Tensor, bias: Tensor, norm: Any, relu: bool
    ) -> Tensor:
        affine = normalisation.statistics(x, norm)
        if norm.training:
            norm.num_batches_tracked.add_(1)
        y, ctx.relu, ctx.eps = normalisation.normalise(x, shortcut, affine, relu), relu, norm.eps
        # Without a shortcut, recomputing the ReLU's input is cheaper than reading its output again.
        ctx.save_for_backward(x, y if relu and shortcut is not None else None, weight, affine)
        return y

    @staticmethod
    @told_if_unshared
    def backward(ctx: Any, error: Tensor, is_unshared: bool) -> tuple[Tensor | None, ...]:
        (x, y, weight, affine), for_shortcut = ctx.saved_tensors, ctx.needs_input_grad[1]
        if not torch.is_grad_enabled():  # or else a second derivative is to follow
            error = channels_last(error)
            return *normalisation.backward(error, x, y, affine, ctx.relu, for_shortcut, is_unshared), None, None
        if ctx.relu:
            error = error * ((normalisation.normalise(x, None, affine, True) if y is None else y) > 0)
        to_x, to_weight, to_bias = torch.ops.aten.native_batch_norm_backward(
            error, x, weight, None, None, affine[0], affine[1], True, ctx.eps, [True] * 3
        )
        return to_x, error if for_shortcut else None, to_weight, to_bias, None, None
