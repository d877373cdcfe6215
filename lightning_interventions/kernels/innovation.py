"""Dynamic innovation's teaching signal, in float64, with two passes over the activity and no temporaries.

It computes what `rules.innovation.teaching` defines, and is tested against that.
"""

import torch
from torch import Tensor

from .launch import Kernel, Task, task_count
from .vectors import LANES, Doubles, Floats, Int, Vector, loop, part

# So many units' sums fit in the first cache, and each example gives a run that the processor prefetches.
_BLOCK = 256


@Kernel
def _teach(
    task: Task, instruction: Floats, activity: Floats, gain: Doubles, alpha: Doubles, beta: Doubles, taught: Floats,
    examples: Int, units: Int,
) -> None:  # fmt: skip
    sum_x, sum_u, sum_xx, sum_xu, origin = (Doubles.local(_BLOCK) for _ in range(5))
    slope, intercept = sum_x, sum_u
    start, stop = (vectors * LANES for vectors in part(task.index, task.count, units // LANES))
    for first in loop(start, stop, _BLOCK):
        size = (stop - first).at_most(_BLOCK)

        def observe(example: Int, unit: Int, first: Int = first) -> tuple[Vector, Vector, Vector]:
            """The activity h, the neutral observation n and the prediction P."""
            h = activity[example * units + first + unit].widened()
            return h, gain[first + unit] * h, alpha[first + unit] * h + beta[first + unit]

        for unit in loop(0, size, LANES):
            origin[unit] = activity[first + unit].widened()
            sum_x[unit] = sum_u[unit] = sum_xx[unit] = sum_xu[unit] = Vector.zeros(wide=True)
        for example in loop(0, examples):
            for unit in loop(0, size, LANES):
                (activity + ((example + 2) * units + first + unit)).prefetch()
                h, neutral, prediction = observe(example, unit)
                x, u = h - origin[unit], neutral - prediction
                sum_x[unit] += x
                sum_u[unit] += u
                sum_xx[unit] += x * x
                sum_xu[unit] += x * u
        for unit in loop(0, size, LANES):
            mean_x, mean_u = sum_x[unit] / examples, sum_u[unit] / examples
            variance = sum_xx[unit] / examples - mean_x * mean_x
            slope[unit] = ((sum_xu[unit] / examples - mean_x * mean_u) / variance).where_positive(variance)
            intercept[unit] = mean_u - slope[unit] * (mean_x + origin[unit])
        for example in loop(0, examples):
            for unit in loop(0, size, LANES):
                index = example * units + first + unit
                for tensor in (instruction, activity, taught):
                    (tensor + (index + units * 2)).prefetch()
                h, neutral, prediction = observe(example, unit)
                apical = instruction[index].widened() + neutral
                taught[index] = (apical - prediction - (slope[unit] * h + intercept[unit])).narrowed()


def teaching(instruction: Tensor, activity: Tensor, gain: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    """`r = a - P(h) - F(h)`, for channels-last tensors whose number of units `LANES` divides."""
    taught, units = torch.empty_like(activity), gain.numel()
    _teach(task_count(units // _BLOCK or 1), instruction, activity, gain, alpha, beta, taught, len(activity), units)
    return taught
