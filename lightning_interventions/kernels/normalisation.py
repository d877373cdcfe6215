"""BatchNorm, a shortcut and ReLU as one operation. Tensors are channels-last.

Each direction reads its inputs twice: once for the channels' sums, and once to apply them.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .launch import Kernel, Task, task_count
from .vectors import LANES, Doubles, Floats, Int, Sum, Vector, loop, part

# So many pixels stay in the cache while each group of channels is read, and their float32 sum is accurate.
_RUN = 32
_PIXELS_PER_TASK = 256


def _sum_by_channel(
    task: Task, pixels: Int, channels: Int, sums: Doubles, terms: Callable[[Int], Callable[[Int], Sequence[Vector]]]
) -> None:
    """Sum two terms over the task's pixels. `terms` is given a channel, and what it returns an element's index."""
    own = sums + task.index * channels * 2
    for index in loop(0, channels * 2, LANES):
        own[index] = Vector.zeros(wide=True)
    start, stop = part(task.index, task.count, pixels)
    for first in loop(start, stop, _RUN):
        for channel in loop(0, channels, LANES):
            at, totals = terms(channel), [Sum(Vector.zeros()) for _ in range(2)]
            for pixel in loop(first, (first + _RUN).at_most(stop)):
                for total, term in zip(totals, at(pixel * channels + channel), strict=True):
                    total.add(term)
            for row, total in enumerate(totals):
                own[channels * row + channel] += total.value.widened()


def _each_element(task: Task, pixels: Int, channels: Int, act: Callable[[Int], Callable[[Int], None]]) -> None:
    start, stop = part(task.index, task.count, pixels)
    for first in loop(start, stop, _RUN):
        for channel in loop(0, channels, LANES):
            at = act(channel)
            for pixel in loop(first, (first + _RUN).at_most(stop)):
                at(pixel * channels + channel)


def _totals(sums: Doubles, tasks: Int, channels: Int, channel: Int) -> list[Vector]:
    totals = [Sum(Vector.zeros(wide=True)) for _ in range(2)]
    for index in loop(0, tasks):
        for row, total in enumerate(totals):
            total.add(sums[(index * 2 + row) * channels + channel])
    return [total.value for total in totals]


@Kernel
def _sum_moments(task: Task, x: Floats, pixels: Int, channels: Int, sums: Doubles) -> None:
    def terms(channel: Int) -> Callable[[Int], Sequence[Vector]]:
        origin = _origin(x, pixels, channels, channel)
        return lambda index: (shifted := x[index] - origin, shifted * shifted)

    _sum_by_channel(task, pixels, channels, sums, terms)


def _origin(x: Floats, pixels: Int, channels: Int, channel: Int) -> Vector:
    """Measuring from a typical value gives both moments in one pass, without cancellation."""
    first, *others = (x[pixels * (2 * index + 1) // 7 * channels + channel] for index in range(3))
    return first + (others[0] - first + (others[1] - first)) * (1 / 3)


@Kernel
def _moments(task: Task, x: Floats, pixels: Int, channels: Int, sums: Doubles, tasks: Int, moments: Floats) -> None:
    for channel in loop(0, channels, LANES):
        offset, square = (total / pixels for total in _totals(sums, tasks, channels, channel))
        moments[channel] = (_origin(x, pixels, channels, channel).widened() + offset).narrowed()
        variance = square - offset * offset
        moments[channels + channel] = variance.where_positive(variance).narrowed()


@Kernel
def _normalise(
    task: Task, x: Floats, shortcut: Floats, y: Floats, pixels: Int, channels: Int, mean: Floats, scale: Floats,
    weight: Floats, bias: Floats, *, adds: bool, relu: bool,
) -> None:  # fmt: skip
    def act(channel: Int) -> Callable[[Int], None]:
        centre, gain, offset = mean[channel], scale[channel] * weight[channel], bias[channel]

        def at(index: Int) -> None:
            value = (x[index] - centre) * gain + offset
            value = value + shortcut[index] if adds else value
            y[index] = value.where_positive(value) if relu else value

        return at

    _each_element(task, pixels, channels, act)


def _passed(error: Floats, x: Floats, y: Floats, affine: Sequence[Vector], mask: str) -> Callable[[Int], list[Vector]]:
    """The error that the ReLU lets through, and the centred input."""
    centre, gain, offset = affine

    def at(index: Int) -> list[Vector]:
        centred = x[index] - centre
        if mask == "none":
            return [error[index], centred]
        return [error[index].where_positive(y[index] if mask == "output" else centred * gain + offset), centred]

    return at


@Kernel
def _sum_errors(
    task: Task, error: Floats, x: Floats, y: Floats, pixels: Int, channels: Int, mean: Floats, scale: Floats,
    weight: Floats, bias: Floats, sums: Doubles, to_shortcut: Floats, *, mask: str, stores: bool,
) -> None:  # fmt: skip
    def terms(channel: Int) -> Callable[[Int], Sequence[Vector]]:
        passed = _passed(error, x, y, (mean[channel], scale[channel] * weight[channel], bias[channel]), mask)

        def at(index: Int) -> Sequence[Vector]:
            through, centred = passed(index)
            if stores:
                to_shortcut[index] = through
            return through, through * centred

        return at

    _sum_by_channel(task, pixels, channels, sums, terms)


@Kernel
def _parameter_gradients(
    task: Task, channels: Int, scale: Floats, sums: Doubles, tasks: Int, to_weight: Floats, to_bias: Floats
) -> None:
    for channel in loop(0, channels, LANES):
        plain, weighted = _totals(sums, tasks, channels, channel)
        to_bias[channel], to_weight[channel] = plain.narrowed(), weighted.narrowed() * scale[channel]


@Kernel
def _input_gradient(
    task: Task, error: Floats, x: Floats, y: Floats, pixels: Int, channels: Int, mean: Floats, scale: Floats,
    weight: Floats, bias: Floats, to_weight: Floats, to_bias: Floats, to_x: Floats, *, mask: str,
) -> None:  # fmt: skip
    def act(channel: Int) -> Callable[[Int], None]:
        gain = scale[channel] * weight[channel]
        passed = _passed(error, x, y, (mean[channel], gain, bias[channel]), mask)
        shift, slope = to_bias[channel] / pixels, scale[channel] * to_weight[channel] / pixels

        def at(index: Int) -> None:
            through, centred = passed(index)
            to_x[index] = (through - shift - centred * slope) * gain

        return at

    _each_element(task, pixels, channels, act)


def moments(x: Tensor) -> Tensor:
    """Each channel's mean and biased variance, as two rows."""
    pixels, channels, tasks = _sizes(x)
    sums, result = x.new_empty(tasks, 2, channels, dtype=torch.float64), x.new_empty(2, channels)
    _sum_moments(tasks, x, pixels, channels, sums)
    _moments(1, x, pixels, channels, sums, tasks, result)
    return result


def normalise(x: Tensor, shortcut: Tensor | None, affine: Sequence[Tensor], relu: bool) -> Tensor:
    """`(x - mean) * scale * weight + bias + shortcut`, where `affine` has those four in that order."""
    (pixels, channels, tasks), y = _sizes(x), torch.empty_like(x)
    _normalise(tasks, x, shortcut, y, pixels, channels, *affine, adds=shortcut is not None, relu=relu)
    return y


def backward(
    error: Tensor, x: Tensor, y: Tensor | None, affine: Sequence[Tensor], relu: bool, for_shortcut: bool
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """The gradients of the input, the shortcut, the weight and the bias. Without a shortcut, `y` is not needed."""
    pixels, channels, tasks = _sizes(x)
    mask = "none" if not relu else "input" if y is None else "output"
    sums = x.new_empty(tasks, 2, channels, dtype=torch.float64)
    to_x, to_weight, to_bias = torch.empty_like(x), x.new_empty(channels), x.new_empty(channels)
    stores = for_shortcut and relu
    through = torch.empty_like(x) if stores else error
    _sum_errors(tasks, error, x, y, pixels, channels, *affine, sums, through, mask=mask, stores=stores)
    _parameter_gradients(1, channels, affine[1], sums, tasks, to_weight, to_bias)
    _input_gradient(
        tasks, through, x, y, pixels, channels, *affine, to_weight, to_bias, to_x, mask="none" if stores else mask
    )
    return to_x, through if for_shortcut else None, to_weight, to_bias


def _sizes(x: Tensor) -> tuple[int, int, int]:
    pixels = x.numel() // x.shape[1]
    return pixels, x.shape[1], task_count(pixels // _PIXELS_PER_TASK or 1)
