"""BatchNorm, shortcut and ReLU in training, with two passes over the images in each direction.

The kernels see the images as a table with a row for each pixel and a column for each channel, and work on one tile
of it. They compute in float32, whatever type they read and write.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .cross_check import cross_checked
from .launch import launch

_VALUES_IN_A_TILE = 4096
_MAX_COLUMNS = 64
_TILES_AT_A_TIME = 512


@triton.jit
def _tile(
    pixels: tl.tensor, CHANNELS: tl.constexpr, PLANE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Its channels, its places in memory, and which of those exist. A channel lies in runs of PLANE pixels."""
    pixel = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    place = (pixel // PLANE * CHANNELS + channel[None, :]) * PLANE + pixel % PLANE
    return channel, place, (pixel < pixels) & (channel[None, :] < CHANNELS)


@triton.jit
def _by_channel(vector: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    return tl.load(vector + channel, channel < CHANNELS, 0.0)[None, :]


@triton.jit
def _store_sums(
    sums: tl.tensor, first: tl.tensor, second: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr
) -> None:
    """`sums` is two by channels by tiles."""
    place = sums + channel * tl.num_programs(0) + tl.program_id(0)
    tl.store(place, first, channel < CHANNELS)
    tl.store(place + CHANNELS * tl.num_programs(0), second, channel < CHANNELS)


@triton.jit
def _moments(
    x: tl.tensor, sums: tl.tensor, pixels: tl.tensor, CHANNELS: tl.constexpr, PLANE: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's mean, and its squares about that mean, which do not cancel as squares about zero would."""
    channel, place, inside = _tile(pixels, CHANNELS, PLANE, ROWS, COLUMNS)
    values = tl.load(x + place, inside, 0.0).to(tl.float32)
    mean = tl.sum(values, 0) / tl.minimum(pixels - tl.program_id(0) * ROWS, ROWS)
    centred = tl.where(inside, values - mean[None, :], 0.0)
    _store_sums(sums, mean, tl.sum(centred * centred, 0), channel, CHANNELS)


@triton.jit
def _statistics(
    sums: tl.tensor, found: tl.tensor, running_mean: tl.tensor, running_var: tl.tensor, batches: tl.tensor,
    pixels: tl.tensor, tiles: tl.tensor, momentum: tl.tensor, eps: tl.tensor, ROWS: tl.constexpr, STEPS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:  # fmt: skip
    """One channel's mean and inverse deviation, from its tiles' moments (Chan, Golub and LeVeque, 1979)."""
    channel, channels = tl.program_id(0), tl.num_programs(0)
    means, squares = sums + channel * tiles, sums + (channels + channel) * tiles
    total, spread = tl.zeros((TILES,), tl.float32), tl.zeros((TILES,), tl.float32)
    for step in range(STEPS):
        tile = step * TILES + tl.arange(0, TILES)
        total += tl.load(means + tile, tile < tiles, 0.0) * tl.minimum(pixels - tile * ROWS, ROWS)
    mean = tl.sum(total) / pixels
    for step in range(STEPS):
        tile = step * TILES + tl.arange(0, TILES)
        offset = tl.load(means + tile, tile < tiles, mean) - mean
        spread += tl.load(squares + tile, tile < tiles, 0.0) + offset * offset * tl.minimum(pixels - tile * ROWS, ROWS)
    variance = tl.sum(spread) / pixels
    tl.store(found + channel, mean)
    tl.store(found + channels + channel, 1 / tl.sqrt_rn(variance + eps))
    old_mean, old_variance = tl.load(running_mean + channel), tl.load(running_var + channel)
    old_batches = tl.load(batches, channel == 0)
    tl.debug_barrier()  # every thread has read them before one writes
    tl.store(running_mean + channel, old_mean + momentum * (mean - old_mean))
    tl.store(running_var + channel, old_variance + momentum * (variance * pixels / (pixels - 1) - old_variance))
    tl.store(batches, old_batches + 1, channel == 0)


@triton.jit
def _standardised(
    x: tl.tensor, found: tl.tensor, channel: tl.tensor, place: tl.tensor, inside: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    centred = tl.load(x + place, inside, 0.0).to(tl.float32) - _by_channel(found, channel, CHANNELS)
    return centred * _by_channel(found + CHANNELS, channel, CHANNELS)


@triton.jit
def _normalise(
    x: tl.tensor, shortcut: tl.tensor, found: tl.tensor, weight: tl.tensor, bias: tl.tensor, y: tl.tensor,
    RELU: tl.constexpr, pixels: tl.tensor, CHANNELS: tl.constexpr, PLANE: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    channel, place, inside = _tile(pixels, CHANNELS, PLANE, ROWS, COLUMNS)
    values = _standardised(x, found, channel, place, inside, CHANNELS)
    values = values * _by_channel(weight, channel, CHANNELS) + _by_channel(bias, channel, CHANNELS)
    if shortcut is not None:
        values += tl.load(shortcut + place, inside, 0.0).to(tl.float32)
    if RELU:
        values = tl.where(values < 0, 0.0, values)  # a NaN stays, as it does in torch's ReLU
    tl.store(y + place, values, inside)


@triton.jit
def _through_relu(error: tl.tensor, y: tl.tensor, place: tl.tensor, inside: tl.tensor) -> tl.tensor:
    errors = tl.load(error + place, inside, 0.0).to(tl.float32)
    if y is not None:
        errors = tl.where(tl.load(y + place, inside, 0.0).to(tl.float32) <= 0, 0.0, errors)
    return errors


@triton.jit
def _parameter_gradients(
    error: tl.tensor, x: tl.tensor, y: tl.tensor, found: tl.tensor, sums: tl.tensor, pixels: tl.tensor,
    CHANNELS: tl.constexpr, PLANE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    channel, place, inside = _tile(pixels, CHANNELS, PLANE, ROWS, COLUMNS)
    errors, values = _through_relu(error, y, place, inside), _standardised(x, found, channel, place, inside, CHANNELS)
    _store_sums(sums, tl.sum(errors * values, 0), tl.sum(errors, 0), channel, CHANNELS)


@triton.jit
def _input_gradients(
    error: tl.tensor, x: tl.tensor, y: tl.tensor, found: tl.tensor, weight: tl.tensor, totals: tl.tensor,
    to_x: tl.tensor, to_shortcut: tl.tensor, pixels: tl.tensor, CHANNELS: tl.constexpr, PLANE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    channel, place, inside = _tile(pixels, CHANNELS, PLANE, ROWS, COLUMNS)
    errors, values = _through_relu(error, y, place, inside), _standardised(x, found, channel, place, inside, CHANNELS)
    slope = _by_channel(totals, channel, CHANNELS) / pixels
    mean = _by_channel(totals + CHANNELS, channel, CHANNELS) / pixels
    scale = _by_channel(found + CHANNELS, channel, CHANNELS) * _by_channel(weight, channel, CHANNELS)
    tl.store(to_x + place, (errors - mean - values * slope) * scale, inside)
    if to_shortcut is not None:
        tl.store(to_shortcut + place, errors, inside)


class _Table:
    """The tiles of images that are contiguous, with their channels first or last."""

    def __init__(self, x: Tensor) -> None:
        self.x, self.channels = x, x.shape[1]
        self.pixels = x.numel() // self.channels
        self.plane = 1 if x.is_contiguous(memory_format=torch.channels_last) else x.shape[2:].numel()
        self.columns = min(triton.next_power_of_2(self.channels), _MAX_COLUMNS)
        self.rows = _VALUES_IN_A_TILE // self.columns
        self.tiles = triton.cdiv(self.pixels, self.rows)

    def run(self, kernel: Any, *arguments: Any) -> None:
        grid = (self.tiles, triton.cdiv(self.channels, self.columns))
        launch(kernel, grid, *arguments, self.pixels, self.channels, self.plane, self.rows, self.columns, num_warps=8)

    def sums(self, kernel: Any, *arguments: Any) -> Tensor:
        """Two for each channel and tile."""
        sums = self.x.new_empty(2, self.channels, self.tiles, dtype=torch.float32)
        self.run(kernel, *arguments, sums)
        return sums


def _torch_forward(
    x: Tensor, shortcut: Tensor | None, weight: Tensor, bias: Tensor, relu: bool, momentum: float, eps: float,
    *running: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    mean, variance, batches = running
    y, *found = torch.native_batch_norm(x, weight, bias, mean, variance, True, momentum, eps)
    batches += 1
    y = y if shortcut is None else y + shortcut
    return y.relu() if relu else y, torch.stack(found)


@cross_checked(_torch_forward)
def forward(
    x: Tensor, shortcut: Tensor | None, weight: Tensor, bias: Tensor, relu: bool, momentum: float, eps: float,
    *running: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, and each channel's mean and inverse deviation. It updates the `running` mean, variance and count."""
    table, y, found = _Table(x), torch.empty_like(x), weight.new_empty(2, x.shape[1])
    numbers = (table.pixels, table.tiles, momentum, eps, table.rows)
    steps = (triton.cdiv(table.tiles, _TILES_AT_A_TIME), _TILES_AT_A_TIME)
    launch(_statistics, (table.channels,), table.sums(_moments, x), found, *running, *numbers, *steps)
    table.run(_normalise, x, shortcut, found, weight, bias, y, relu)
    return y, found


def _torch_backward(
    error: Tensor, x: Tensor, y: Tensor | None, found: Tensor, weight: Tensor, for_shortcut: bool
) -> tuple[Tensor | None, ...]:
    error = error if y is None else error * (y > 0)
    to_x, *to_vectors = torch.ops.aten.native_batch_norm_backward(
        error, x, weight, None, None, *found, train=True, eps=0.0, output_mask=[True] * 3
    )
    return to_x, error if for_shortcut else None, *to_vectors


@cross_checked(_torch_backward)
def backward(
    error: Tensor, x: Tensor, y: Tensor | None, found: Tensor, weight: Tensor, for_shortcut: bool
) -> tuple[Tensor | None, ...]:
    """The gradients of `x`, the shortcut, the weight and the bias. `y` is the ReLU's output, if there is a ReLU."""
    table, to_x, to_shortcut = _Table(x), torch.empty_like(x), torch.empty_like(x) if for_shortcut else None
    totals = table.sums(_parameter_gradients, error, x, y, found).sum(2)
    table.run(_input_gradients, error, x, y, found, weight, totals, to_x, to_shortcut)
    return to_x, to_shortcut, *totals
