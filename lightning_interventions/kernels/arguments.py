"""Checks and lays out the arguments of a CPU's and a GPU's kernels, which trust what they are given."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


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
