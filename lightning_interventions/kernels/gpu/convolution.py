"""Channels-last 3x3 convolutions with few channels, as matrix products whose rows are gathered as they are read.

cuDNN's tiles are wider than such a layer, and its deterministic weight gradients are slower still.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional, grad

from .cross_check import cross_checked
from .launch import launch

# The smallest side of a matrix that `tl.dot` takes.
_MIN_SIDE = 16
# The weight's gradient is summed in parts, so that about so many programs share the work.
_PROGRAMS = 1024
_MIN_PIXELS_IN_A_PART = 256


@triton.jit
def _gather(
    source: tl.tensor, pixel: tl.tensor, tap: tl.tensor, channel: tl.tensor, wanted: tl.tensor, CHANNELS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STRIDE: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The values of a HEIGHT by WIDTH source that each tap joins to each pixel of a ROWS by COLUMNS result."""
    image, row, column = pixel // (ROWS * COLUMNS), pixel // COLUMNS % ROWS, pixel % COLUMNS
    if BACKWARD:
        down, across = row + 1 - tap // 3, column + 1 - tap % 3
        wanted = wanted & (down >= 0) & (across >= 0) & (down % STRIDE == 0) & (across % STRIDE == 0)
        down, across = down // STRIDE, across // STRIDE
    else:
        down, across = row * STRIDE - 1 + tap // 3, column * STRIDE - 1 + tap % 3
        wanted = wanted & (down >= 0) & (across >= 0)
    place = ((image * HEIGHT + down) * WIDTH + across) * CHANNELS + channel
    return tl.load(source + place, wanted & (down < HEIGHT) & (across < WIDTH), 0.0)


@triton.jit
def _convolve(
    source: tl.tensor, taps: tl.tensor, result: tl.tensor, pixels: tl.tensor, CHANNELS: tl.constexpr,
    OUTPUTS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    STRIDE: tl.constexpr, BACKWARD: tl.constexpr, PRECISION: tl.constexpr, PIXELS: tl.constexpr, TERMS: tl.constexpr,
) -> None:  # fmt: skip
    """A step sums TERMS products: all the channels of one tap or, for an image's few colours, all nine taps."""
    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None]
    output, term = tl.arange(0, OUTPUTS)[None, :], tl.arange(0, TERMS)
    total = tl.zeros((PIXELS, OUTPUTS), tl.float32)
    for step in range(9 if TERMS == CHANNELS else 1):
        if TERMS == CHANNELS:
            tap, channel, wanted = step, term[None, :], pixel < pixels
        else:
            tap, channel = term[None, :] // CHANNELS, term[None, :] % CHANNELS
            wanted = (pixel < pixels) & (tap < 9)
        values = _gather(source, pixel, tap, channel, wanted, CHANNELS, HEIGHT, WIDTH, ROWS, COLUMNS, STRIDE, BACKWARD)
        row = step * TERMS + term[:, None]
        weights = tl.load(taps + row * OUTPUTS + output, row < 9 * CHANNELS, 0.0)
        total = tl.dot(values, weights, total, input_precision=PRECISION)
    tl.store(result + pixel * OUTPUTS + output, total, pixel < pixels)


@triton.jit
def _correlate(
    source: tl.tensor, error: tl.tensor, parts: tl.tensor, pixels: tl.tensor, CHANNELS: tl.constexpr,
    OUTPUTS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    STRIDE: tl.constexpr, PRECISION: tl.constexpr, PART: tl.constexpr, PIXELS: tl.constexpr, TERMS: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of TERMS weights of each output, summed over one PART of the pixels."""
    part, term, output = tl.program_id(1), tl.program_id(0) * TERMS + tl.arange(0, TERMS), tl.arange(0, OUTPUTS)
    tap, channel = term[None, :] // CHANNELS, term[None, :] % CHANNELS
    total = tl.zeros((TERMS, OUTPUTS), tl.float32)
    for first in range(0, PART, PIXELS):
        pixel = part * PART + first + tl.arange(0, PIXELS)[:, None]
        wanted = (pixel < pixels) & (tap < 9)
        values = _gather(source, pixel, tap, channel, wanted, CHANNELS, HEIGHT, WIDTH, ROWS, COLUMNS, STRIDE, False)
        errors = tl.load(error + pixel * OUTPUTS + output[None, :], pixel < pixels, 0.0)
        total = tl.dot(tl.trans(values), errors, total, input_precision=PRECISION)
    place = (part * OUTPUTS + output[None, :]) * (9 * CHANNELS) + term[:, None]
    tl.store(parts + place, total, term[:, None] < 9 * CHANNELS)


@cross_checked(lambda x, weight, stride: functional.conv2d(x, weight, None, stride, 1))
def forward(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    """The weight is rounded to the type of `x`."""
    size = [triton.cdiv(side, stride) for side in x.shape[2:]]
    return _product(x, weight.permute(2, 3, 1, 0), size, stride, backward=False)


@cross_checked(lambda error, x, feedback, stride: grad.conv2d_input(x.shape, feedback, error, stride, 1))
def input_gradient(error: Tensor, x: Tensor, feedback: Tensor, stride: int) -> Tensor:
    return _product(error, feedback.permute(2, 3, 0, 1), list(x.shape[2:]), stride, backward=True)


@cross_checked(lambda error, x, stride: grad.conv2d_weight(x, (error.shape[1], x.shape[1], 3, 3), error, stride, 1))
def weight_gradient(error: Tensor, x: Tensor, stride: int) -> Tensor:
    """In float32, whatever the type of the other two."""
    channels, outputs, pixels = x.shape[1], error.shape[1], error.numel() // error.shape[1]
    terms = min(triton.next_power_of_2(9 * channels), 64)
    blocks = triton.cdiv(9 * channels, terms)
    part = max(triton.next_power_of_2(pixels * blocks // _PROGRAMS), _MIN_PIXELS_IN_A_PART)
    parts = x.new_empty(triton.cdiv(pixels, part), outputs, 3, 3, channels, dtype=torch.float32)
    geometry = (channels, outputs, *x.shape[2:], *error.shape[2:], stride)
    launch(_correlate, (blocks, len(parts)), x, error, parts, pixels, *geometry, _precision(x), part, 64, terms)
    return parts.sum(0).permute(0, 3, 1, 2)


def _product(source: Tensor, taps: Tensor, size: list[int], stride: int, backward: bool) -> Tensor:
    """`taps` has a matrix, from the source's channels to the result's, for each place in the 3x3 window."""
    channels, outputs = taps.shape[2:]
    result = source.new_empty(len(source), *size, outputs)
    pixels, block = result.numel() // outputs, 128 if max(channels, outputs) < 64 else 64
    terms = channels if channels >= _MIN_SIDE else triton.next_power_of_2(9 * channels)
    geometry = (channels, outputs, *source.shape[2:], *size, stride, backward)
    arguments = (source, source.new_empty(taps.shape).copy_(taps), result, pixels, *geometry, _precision(source))
    launch(_convolve, (triton.cdiv(pixels, block),), *arguments, block, terms)
    return result.permute(0, 3, 1, 2).detach()  # autograd forbids changing a custom function's view in place


def _precision(x: Tensor) -> str:
    return "tf32" if x.dtype == torch.float32 and torch.backends.cuda.matmul.allow_tf32 else "ieee"
