"""3x3 convolutions of stride 1 by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), which needs a quarter of the products.

Each 4x4 tile of the output is `At [(G w Gt) * (Bt x B)] A` for the 6x6 window `x` around it. The input's gradient
is the same convolution of the error, with the weights turned round, and one transform of the error serves the
weight's gradient too. Tensors are channels-last.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

from torch import Tensor

from .launch import Kernel, Task, scratch, task_count
from .matrices import GROUP, add_outer_products, multiply
from .vectors import LANES, Floats, Int, Vector, loop, part, select

POINTS = 36
Line = Sequence[Vector]


def _by_bt(d: Line) -> Line:
    a, b, c, e = d[4] - 4 * d[2], d[3] - 4 * d[1], d[4] - d[2], d[3] - d[1]
    return [4 * d[0] + (d[4] - 5 * d[2]), a + b, a - b, c + 2 * e, c - 2 * e, 4 * d[1] + (d[5] - 5 * d[3])]


def _by_at(d: Line) -> Line:
    a, b, c, e = d[1] + d[2], d[1] - d[2], d[3] + d[4], d[3] - d[4]
    return [d[0] + (a + c), b + 2 * e, a + 4 * c, (b + 8 * e) + d[5]]


def _by_a(d: Line) -> Line:
    a, b, c, e = d[0] + d[2], d[1] + d[3], d[0] + 4 * d[2], d[1] + 4 * d[3]
    return [d[0], a + b, a - b, c + 2 * e, c - 2 * e, d[3]]


def _by_g(d: Line) -> Line:
    a, b = d[0] + d[2], d[0] + 4 * d[2]
    return [
        d[0] * 0.25,
        (a + d[1]) * (-1 / 6),
        (a - d[1]) * (-1 / 6),
        (b + 2 * d[1]) * (1 / 24),
        (b - 2 * d[1]) * (1 / 24),
        d[2],
    ]


def _by_gt(d: Line) -> Line:
    a, b, c, e = (d[1] + d[2]) * (1 / 6), (d[1] - d[2]) * (1 / 6), d[3] + d[4], d[3] - d[4]
    return [d[0] * 0.25 - a + c * (1 / 24), e * (1 / 12) - b, c * (1 / 6) - a + d[5]]


def _transform(by: Callable[[Line], Line], columns: Iterable[Line]) -> Iterator[tuple[int, Vector]]:
    """Apply `by` to the columns of a square of vectors, and then to its rows. The results are numbered row by row."""
    rows = zip(*map(by, columns), strict=True)
    return enumerate(chain.from_iterable(map(by, rows)))


class _Tile:
    """Where a tile's pixels lie. One that is outside the images is given the address `elsewhere`."""

    def __init__(self, number: Int, images: Int, height: Int, width: Int) -> None:
        down, across = (height + 3) // 4, (width + 3) // 4
        image, top, left = number // (down * across), number // across % down * 4, number % across * 4
        self._first, self._width = (image * height + top) * width + left, width
        self._rows = {i: (top + i).within(height) & (image < images) for i in range(-1, 5)}
        self._columns = {j: (left + j).within(width) for j in range(-1, 5)}

    def pixel(self, i: int, j: int, tensor: Floats, channels: Int, elsewhere: Floats) -> Floats:
        inside = tensor + (self._first + self._width * i + j) * channels
        return select(self._rows[i] & self._columns[j], inside, elsewhere)


@Kernel
def _transform_weights(
    task: Task, weights: Floats, input_step: Int, output_step: Int, row_step: Int, column_step: Int, inputs: Int,
    outputs: Int, transformed: Floats,
) -> None:  # fmt: skip
    for output in loop(0, outputs, LANES):
        for channel in loop(*part(task.index, task.count, inputs)):
            source = weights + (channel * input_step + output * output_step)
            target = transformed + (output * inputs + channel * LANES)
            taps = (
                [(source + (row_step * i + column_step * j)).gather(output_step) for i in range(3)] for j in range(3)
            )
            for point, value in _transform(_by_g, taps):
                target[inputs * outputs * point] = value


@Kernel
def _convolve(
    task: Task, x: Floats, weights: Floats, y: Floats, other: Floats, gradients: Floats, images: Int, height: Int,
    width: Int, inputs: Int, outputs: Int, memory: Floats, memory_step: Int, *, convolves: bool, correlates: bool,
) -> None:  # fmt: skip
    """`y = x * weights` if it `convolves`; the task's part of the gradient of `<other, y>` if it `correlates`."""
    zeros, sink = Floats.local(LANES), Floats.local(LANES)
    zeros[0] = Vector.zeros()
    # The spare vector keeps the 36 panels from falling into the same sets of the cache.
    x_step, y_step, matrix = inputs * GROUP + LANES, outputs * GROUP + LANES, inputs * outputs
    x_panels = memory + task.thread * memory_step
    y_panels = x_panels + x_step * POINTS
    sums = y_panels + y_step * POINTS
    for index in loop(0, matrix * POINTS, LANES) if correlates else ():
        sums[index] = Vector.zeros()

    def each_tile(group: Int, channels: Int, panels: Floats, transform: Callable[[_Tile, Int, Floats], None]) -> None:
        for row in loop(0, GROUP):
            tile = _Tile(group * GROUP + row, images, height, width)
            for channel in loop(0, channels, LANES):
                transform(tile, channel, panels + (channel * GROUP + row * LANES))

    def read_x(tile: _Tile, channel: Int, panel: Floats) -> None:
        window = ([tile.pixel(i, j, x + channel, inputs, zeros)[0] for i in range(-1, 5)] for j in range(-1, 5))
        for point, value in _transform(_by_bt, window):
            panel[x_step * point] = value

    def read_other(tile: _Tile, channel: Int, panel: Floats) -> None:
        pixels = ([tile.pixel(i, j, other + channel, outputs, zeros)[0] for i in range(4)] for j in range(4))
        for point, value in _transform(_by_a, pixels):
            panel[y_step * point] = value

    def write_y(tile: _Tile, channel: Int, panel: Floats) -> None:
        for pixel, value in _transform(_by_at, _points(panel, y_step)):
            tile.pixel(*divmod(pixel, 4), y + channel, outputs, sink)[0] = value

    groups = (images * ((height + 3) // 4) * ((width + 3) // 4) + GROUP - 1) // GROUP
    for group in loop(*part(task.index, task.count, groups)):
        each_tile(group, inputs, x_panels, read_x)
        if correlates:
            each_tile(group, outputs, y_panels, read_other)
        for point in loop(0, POINTS):
            x_panel, y_panel = x_panels + point * x_step, y_panels + point * y_step
            if correlates:
                add_outer_products(x_panel, inputs, y_panel, outputs, sums + point * matrix)
            if convolves:
                multiply(x_panel, inputs, weights + point * matrix, outputs, y_panel)
        if convolves:
            each_tile(group, outputs, y_panels, write_y)

    for output in loop(0, outputs, LANES) if correlates else ():
        for channel in loop(0, inputs):
            source = sums + (output * inputs + channel * LANES)
            target = gradients + ((task.index * inputs + channel) * outputs * 9 + output)
            for tap, value in _transform(_by_gt, _points(source, matrix)):
                target[outputs * (8 - tap)] = value


def _points(first: Floats, step: Int) -> Iterator[Line]:
    return ([first[step * (6 * i + j)] for i in range(6)] for j in range(6))


def forward(x: Tensor, weight: Tensor) -> Tensor:
    outputs, inputs = weight.stride()[:2]
    transformed = _transformed(weight, 0, (inputs, outputs, *weight.stride()[2:]), x.shape[1], len(weight))
    return _run(x, transformed, None, len(weight))[0]  # type: ignore[return-value]


def backward(error: Tensor, x: Tensor | None, weight: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """The input's gradient if `weight` is given, and the weight's if `x` is."""
    if weight is None:
        assert x is not None
        return _run(error, None, x, x.shape[1])
    outputs, inputs, rows, columns = weight.stride()
    turned = _transformed(weight, 2 * (rows + columns), (outputs, inputs, -rows, -columns), *weight.shape[:2])
    return _run(error, turned, x, weight.shape[1])


def _transformed(weight: Tensor, first: int, steps: Sequence[int], inputs: int, outputs: int) -> Tensor:
    transformed = weight.new_empty(POINTS * inputs * outputs)
    start = weight.data_ptr() + first * weight.element_size()
    _transform_weights(task_count(inputs * outputs // 1024 or 1), start, *steps, inputs, outputs, transformed)
    return transformed


def _run(x: Tensor, weights: Tensor | None, other: Tensor | None, outputs: int) -> tuple[Tensor | None, Tensor | None]:
    images, inputs, height, width = x.shape
    groups = math.ceil(images * math.ceil(height / 4) * math.ceil(width / 4) / GROUP)
    # Each task of the weight's gradient clears and transforms a matrix for every point.
    tasks = task_count(groups if other is None else math.ceil(groups / 4))
    y = None if weights is None else x.new_empty(images, height, width, outputs)
    gradients = None if other is None else x.new_empty(tasks, inputs, 3, 3, outputs)
    memory = scratch(POINTS * ((inputs + outputs) * GROUP + 2 * LANES + (other is not None) * inputs * outputs))
    _convolve(
        tasks, x, weights, y, other, gradients, images, height, width, inputs, outputs, memory, memory.shape[1],
        convolves=weights is not None, correlates=other is not None,
    )  # fmt: skip
    return (
        None if y is None else y.permute(0, 3, 1, 2),
        None if gradients is None else gradients.sum(0).permute(0, 3, 1, 2),
    )
