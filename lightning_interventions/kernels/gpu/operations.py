"""A GPU's kernels as differentiable operations. These check the types, sizes and layouts that kernels trust."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from typing_extensions import override

from lightning_interventions.kernels.arguments import (
    are_ordinary,
    channels_last,
    is_population,
    is_three_by_three,
    norm_vectors,
)
from lightning_interventions.kernels.interface import Kernels
from lightning_interventions.kernels.second_derivative import differentiable_gradients

from . import convolution, innovation, normalisation

DEVICE_TYPE = "cuda"
_TYPES = (torch.float32, torch.bfloat16, torch.float16)
# A tile holds all of a layer's channels, so wider layers are left to cuDNN.
_WIDTHS = (16, 32, 64)
_MAX_COLOURS = 3
# The kernels count places in 32 bits.
_MAX_VALUES = 2**30


def suits_kernels(layer: nn.Conv2d) -> bool:
    """Whether the kernels serve a layer of this shape."""
    is_narrow = layer.out_channels in _WIDTHS and (layer.in_channels in _WIDTHS or layer.in_channels <= _MAX_COLOURS)
    return is_narrow and layer.bias is None and is_three_by_three(layer)


class GpuKernels(Kernels):
    def __init__(self, convolves: bool) -> None:
        self.convolves = convolves

    @override
    def convolve(self, layer: nn.Conv2d, x: Tensor, feedback: Tensor | None = None) -> Tensor | None:
        weight, feedback = layer.weight, layer.weight if feedback is None else feedback
        if not (self.convolves and suits_kernels(layer) and x.ndim == 4 and _are_plain(x, weight, feedback)):
            return None
        shape = (layer.out_channels, layer.in_channels, 3, 3)
        if not weight.shape == feedback.shape == shape or x.shape[1] != layer.in_channels:
            return None
        if (x.requires_grad and x.shape[1] not in _WIDTHS) or x[:, 0].numel() * layer.out_channels > _MAX_VALUES:
            return None
        dtype = torch.get_autocast_dtype(DEVICE_TYPE) if torch.is_autocast_enabled(DEVICE_TYPE) else weight.dtype
        if x.dtype != dtype and not torch.is_autocast_enabled(DEVICE_TYPE):
            return None
        return _Convolution.apply(channels_last(x.to(dtype)), weight, feedback, layer.stride[0])

    @override
    def norm_relu(self, x: Tensor, shortcut: Tensor | None, norm: nn.BatchNorm2d, relu: bool) -> Tensor | None:
        others = [] if shortcut is None else [shortcut]
        if not norm.training or not (vectors := norm_vectors(x, shortcut, norm)):
            return None
        if not _are_plain(x, *others, *vectors) or any(each.dtype != torch.float32 for each in vectors):
            return None
        if any(each.dtype != x.dtype for each in others):
            return None
        x = x.contiguous(memory_format=_layout(x))
        shortcut = None if shortcut is None else shortcut.contiguous(memory_format=_layout(x))
        return _NormRelu.apply(x, shortcut, norm.weight, norm.bias, norm, relu)

    @override
    def teach(self, instruction: Tensor, activity: Tensor, *by_unit: Tensor, overwrites: bool = False) -> Tensor | None:
        signals = [instruction, activity]
        if instruction.requires_grad or not (_are_plain(*signals) and is_population(signals, by_unit)):
            return None
        return innovation.teaching(*map(channels_last, (*signals, *by_unit)))

    @override
    def inspect(
        self, taught: Tensor, instruction: Tensor, activity: Tensor, *by_unit: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        signals = [taught, instruction, activity]
        if not (_are_plain(*signals) and is_population(signals, by_unit)):
            return None
        return innovation.inspect(*map(channels_last, (*signals, *by_unit)))


def _are_plain(*tensors: Tensor) -> bool:
    if not are_ordinary(*tensors) or (device := tensors[0].device).type != DEVICE_TYPE:
        return False
    return all(x.device == device and x.dtype in _TYPES and 0 < x.numel() <= _MAX_VALUES for x in tensors)


def _layout(x: Tensor) -> torch.memory_format:
    return torch.channels_last if x.is_contiguous(memory_format=torch.channels_last) else torch.contiguous_format


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, feedback: Tensor, stride: int) -> Tensor:
        ctx.stride = stride
        ctx.save_for_backward(x, feedback)
        return convolution.forward(x, weight, stride)

    @staticmethod
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor | None, ...]:
        (x, feedback), (for_x, for_weight, _, _), error = ctx.saved_tensors, ctx.needs_input_grad, channels_last(error)
        if torch.is_grad_enabled():
            return *differentiable_gradients(error, x, feedback, ctx.stride, for_x, for_weight), None, None
        to_weight = convolution.weight_gradient(error, x, ctx.stride) if for_weight else None
        return convolution.input_gradient(error, x, feedback, ctx.stride) if for_x else None, to_weight, None, None


class _NormRelu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, shortcut: Tensor | None, weight: Tensor, bias: Tensor, norm: Any, relu: bool
    ) -> Tensor:
        running = (norm.running_mean, norm.running_var, norm.num_batches_tracked)
        y, found = normalisation.forward(
            x, shortcut, weight, bias, relu, float(norm.momentum), float(norm.eps), *running
        )
        ctx.save_for_backward(x, y if relu else None, found, weight)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor | None, ...]:
        x, y, found, weight = ctx.saved_tensors
        error = error.contiguous(memory_format=_layout(x))
        return *normalisation.backward(error, x, y, found, weight, ctx.needs_input_grad[1]), None, None
