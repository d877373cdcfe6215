"""3x3 convolutions that Winograd's method does not suit: those with a stride, and those on an image's few channels.

A few pixels' patches are copied into a panel, which stays in the cache. Tensors are channels-last.
"""

import math
from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from .launch import Kernel, Task, scratch, task_count
from .matrices import GROUP, add_outer_products, multiply
from .vectors import LANES, Floats, Int, Vector, loop, part, select


@Kernel
def _convolve(
    task: Task, x: Floats, y: Floats, weights: Floats, to_x: Floats, to_weights: Floats, images: Int, height: Int,
    width: Int, stride: Int, inputs: Int, outputs: Int, memory: Floats, memory_step: Int, *, few_inputs: int,
    forward: bool, for_x: bool, for_weights: bool,
) -> None:  # fmt: skip
    """Going `forward` it writes `y`. Otherwise `y` is the error, and the task's part of each gradient is written."""
    zeros, sink = Floats.local(LANES), Floats.local(LANES)
    zeros[0] = sink[0] = Vector.zeros()
    down, across, patch = (
        (height - 1) // stride + 1,
        (width - 1) // stride + 1,
        (inputs * 9 + LANES - 1) // LANES * LANES,
    )
    patches = memory + task.thread * memory_step
    results, sums = patches + patch * GROUP, to_weights + task.index * patch * outputs
    # A task has whole images, so that no other adds to its part of the input's gradient.
    first, last = part(task.index, task.count, images)
    _clear(patches, patch * GROUP)
    if for_weights:
        _clear(sums, patch * outputs)

    def each_tap(group: Int, tensor: Floats, elsewhere: Floats, act: Callable[[Floats, Floats], None]) -> None:
        for row in loop(0, GROUP):
            pixel = group + row
            image, top, left = (
                pixel // (down * across),
                pixel // across % down * stride - 1,
                pixel % across * stride - 1,
            )
            corner = tensor + ((image * height + top) * width + left) * inputs
            for tap in range(9):
                i, j = divmod(tap, 3)
                is_inside = (top + i).within(height) & (left + j).within(width) & (image < last)
                source = corner + (width * i + j) * inputs
                for channel in range(few_inputs):
                    block, lane = divmod(tap * few_inputs + channel, LANES)
                    target = patches + (row * LANES + (block * LANES * GROUP + lane))
                    target.copy_number(select(is_inside, source, elsewhere) + channel)
                for block_start in () if few_inputs else loop(0, inputs, LANES):
                    in_panel = patches + ((inputs * tap + block_start) * GROUP + row * LANES)
                    act(select(is_inside, source + block_start, elsewhere), in_panel)

    def each_output(group: Int, elsewhere: Floats, act: Callable[[Floats, Floats], None]) -> None:
        for row in loop(0, GROUP):
            for channel in loop(0, outputs, LANES):
                in_y = select(group + row < last * down * across, y + ((group + row) * outputs + channel), elsewhere)
                act(in_y, results + (channel * GROUP + row * LANES))

    if for_x:
        _clear(to_x + first * height * width * inputs, (last - first) * height * width * inputs)
    for group in loop(first * down * across, last * down * across, GROUP):
        if forward or for_weights:
            each_tap(group, x, zeros, _into_panel)
        if forward:
            multiply(patches, patch, weights, outputs, results)
            each_output(group, sink, _from_panel)
        else:
            each_output(group, zeros, _into_panel)
        if for_weights:
            add_outer_products(results, outputs, patches, patch, sums)
        if for_x:
            multiply(results, outputs, weights, patch, patches)
            each_tap(group, to_x, sink, _add_from_panel)


def _clear(memory: Floats, count: Int) -> None:
    for index in loop(0, count, LANES):
        memory[index] = Vector.zeros()


def _into_panel(tensor: Floats, panel: Floats) -> None:
    panel[0] = tensor[0]


def _from_panel(tensor: Floats, panel: Floats) -> None:
    tensor[0] = panel[0]


def _add_from_panel(tensor: Floats, panel: Floats) -> None:
    tensor[0] += panel[0]


def forward(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    y = x.new_empty(len(x), *(math.ceil(size / stride) for size in x.shape[2:]), len(weight))
    weights = _matrix(weight).unflatten(0, (-1, LANES)).transpose(1, 2).contiguous()
    _run(x, y, weights, None, None, stride, len(weight), forward=True)
    return y.permute(0, 3, 1, 2)


def backward(
    error: Tensor, x: Tensor, weight: Tensor | None, stride: int, for_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The input's gradient if `weight` is given, and the weight's if asked for."""
    inputs, outputs, to_x, weights, sums = x.shape[1], error.shape[1], None, None, None
    if weight is not None:
        to_x = x.new_empty(len(x), *x.shape[2:], inputs).permute(0, 3, 1, 2)
        weights = _matrix(weight).unflatten(1, (-1, LANES)).transpose(0, 1).contiguous()
    if for_weight:
        sums = x.new_empty(task_count(len(x)), _patch_size(inputs) // LANES, outputs, LANES)
    _run(x, error, weights, to_x, sums, stride, outputs, forward=False)
    if sums is None:
        return to_x, None
    matrix = sums.sum(0).transpose(0, 1).flatten(1)[:, : 9 * inputs].contiguous()
    return to_x, matrix.view(outputs, 3, 3, inputs).permute(0, 3, 1, 2)


def _patch_size(inputs: int) -> int:
    return math.ceil(9 * inputs / LANES) * LANES


def _matrix(weight: Tensor) -> Tensor:
    matrix = weight.permute(0, 2, 3, 1).flatten(1)
    return functional.pad(matrix, (0, _patch_size(weight.shape[1]) - matrix.shape[1]))


def _run(
    x: Tensor, y: Tensor, weights: Tensor | None, to_x: Tensor | None, sums: Tensor | None, stride: int, outputs: int,
    forward: bool,
) -> None:  # fmt: skip
    images, inputs, height, width = x.shape
    memory = scratch((_patch_size(inputs) + outputs) * GROUP)
    _convolve(
        task_count(images), x, y, weights, to_x, sums, images, height, width, stride, inputs, outputs, memory,
        memory.shape[1], few_inputs=inputs if inputs < LANES else 0, forward=forward, for_x=to_x is not None,
        for_weights=sums is not None,
    )  # fmt: skip
