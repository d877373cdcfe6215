"""Dynamic innovation's teaching signal and its audit, in float64, with two passes over the activity and no temporaries.

They compute what `teaching` and `inspect` in `rules.innovation` define, and are tested against those.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .audit import AUDITED_ROWS, audit_findings
from .launch import Kernel, Task, task_count
from .vectors import LANES, Doubles, Floats, Int, Sum, Vector, loop, part

# So many units of every example stay in the second cache between the passes.
_BLOCK = 128
# A unit's coefficients and sums stay in registers for so many examples.
_RUN = 8
_AUDITED_SUMS = AUDITED_ROWS + 1


@dataclass
class _Example:
    """One example's vector of units: the activity h, the neutral observation n and the prediction P."""

    index: Int
    h: Vector
    neutral: Vector
    prediction: Vector


class _Fit:
    """For one block of units at a time, the line that the batch gives for what the predictor leaves."""

    def __init__(self, activity: Floats, by_unit: Sequence[Doubles], examples: Int, units: Int) -> None:
        self.activity, self.by_unit, self.examples, self.units = activity, by_unit, examples, units
        self.origin, self.mean, self.variance, self.slope, self.intercept = (Doubles.local(_BLOCK) for _ in range(5))

    def blocks(self, task: Task, *signals: Floats) -> Iterator[None]:
        start, stop = (vectors * LANES for vectors in part(task.index, task.count, self.units // LANES))
        for first in loop(start, stop, _BLOCK):
            self.first, self.size = first, (stop - first).at_most(_BLOCK)
            self._fit(signals)
            yield

    def runs(self, *needed_next: Floats) -> Iterator[tuple[Int, Iterator[_Example]]]:
        """A vector of units within the block, and a loop over a few of the examples.

        Each pass fetches what the next one reads, since the processor does not foresee a step between examples.
        """

        def examples(first: Int, unit: Int) -> Iterator[_Example]:
            gain, alpha, beta = (each[unit] for each in self.by_unit)
            for example in loop(first, (first + _RUN).at_most(self.examples)):
                index = example * self.units + unit
                for tensor in needed_next:
                    (tensor + index).prefetch()
                h = self.activity[index].widened()
                yield _Example(index, h, gain * h, alpha * h + beta)

        for first in loop(0, self.examples, _RUN):
            for unit in loop(0, self.size, LANES):
                yield unit, examples(first, self.first + unit)

    def slope_of(self, unit: Int, sum_y: Vector, sum_xy: Vector) -> Vector:
        """The least-squares slope of some `y` on the activity, where `x` is the activity less its origin."""
        covariance = sum_xy / self.examples - self.mean[unit] * (sum_y / self.examples)
        return (covariance / self.variance[unit]).where_positive(self.variance[unit])

    def _fit(self, signals: Sequence[Floats]) -> None:
        sum_x, sum_xx, sum_xu, sum_u = stored = self.mean, self.variance, self.slope, self.intercept
        for unit in loop(0, self.size, LANES):
            self.origin[unit] = self.activity[self.first + unit].widened()
            sum_x[unit] = sum_u[unit] = sum_xx[unit] = sum_xu[unit] = Vector.zeros(wide=True)
        for unit, examples in self.runs(*signals):
            origin = self.origin[unit]
            pairs = ((each.h - origin, each.neutral - each.prediction) for each in examples)
            _add_to([each + unit for each in stored], ((x, x * x, x * u, u) for x, u in pairs))
        for unit in loop(0, self.size, LANES):
            self.mean[unit] = mean = sum_x[unit] / self.examples
            self.variance[unit] = sum_xx[unit] / self.examples - mean * mean
            self.slope[unit] = slope = self.slope_of(unit, sum_u[unit], sum_xu[unit])
            self.intercept[unit] = sum_u[unit] / self.examples - slope * (mean + self.origin[unit])


def _add_to(places: Sequence[Doubles], terms: Iterator[Sequence[Vector]]) -> None:
    totals = [Sum(place[0]) for place in places]
    for row in terms:
        for total, term in zip(totals, row, strict=True):
            total.add(term)
    for place, total in zip(places, totals, strict=True):
        place[0] = total.value


@Kernel
def _teach(
    task: Task, instruction: Floats, activity: Floats, gain: Doubles, alpha: Doubles, beta: Doubles, taught: Floats,
    examples: Int, units: Int,
) -> None:  # fmt: skip
    fit = _Fit(activity, (gain, alpha, beta), examples, units)
    for _ in fit.blocks(task, instruction, taught):
        for unit, run in fit.runs(activity + _BLOCK):
            # P and F are both lines in the activity, so their sum is one line.
            slope, intercept = alpha[fit.first + unit] + fit.slope[unit], beta[fit.first + unit] + fit.intercept[unit]
            for each in run:
                apical = instruction[each.index].widened() + each.neutral
                taught[each.index] = (apical - (slope * each.h + intercept)).narrowed()


@Kernel
def _audit(
    task: Task, taught: Floats, instruction: Floats, activity: Floats, gain: Doubles, alpha: Doubles, beta: Doubles,
    found: Doubles, examples: Int, units: Int,
) -> None:  # fmt: skip
    """`found` gets a row for each of the terms below, summed over the batch. The last two become the soma slope."""

    def terms(unit: Int, run: Iterator[_Example]) -> Iterator[Sequence[Vector]]:
        for each in run:
            n, s = each.neutral, instruction[each.index].widened()
            projection, x = fit.slope[unit] * each.h + fit.intercept[unit], each.h - fit.origin[unit]
            miss, left = taught[each.index].widened() - s, n - each.prediction - projection
            yield n, each.prediction, projection, miss * miss, s * s, left * left, n * n, left, x * left

    def places(unit: Int) -> list[Doubles]:
        return [sums + (unit * _AUDITED_SUMS + row * LANES) for row in range(_AUDITED_SUMS)]

    fit, sums = _Fit(activity, (gain, alpha, beta), examples, units), Doubles.local(_AUDITED_SUMS * _BLOCK)
    for _ in fit.blocks(task, instruction, taught):
        for place in loop(0, _AUDITED_SUMS * _BLOCK, LANES):
            sums[place] = Vector.zeros(wide=True)
        for unit, run in fit.runs(activity + _BLOCK):
            _add_to(places(unit), terms(unit, run))
        for unit in loop(0, fit.size, LANES):
            totals = [place[0] for place in places(unit)]
            for row, total in enumerate([*totals[:-2], fit.slope_of(unit, *totals[-2:])]):
                found[units * row + fit.first + unit] = total


def teaching(
    instruction: Tensor, activity: Tensor, gain: Tensor, alpha: Tensor, beta: Tensor, *, overwrites: bool
) -> Tensor:
    """`r = a - P(h) - F(h)`, for channels-last tensors whose number of units `LANES` divides."""
    taught, units = instruction if overwrites else torch.empty_like(activity), gain.numel()
    _teach(task_count(units // _BLOCK or 1), instruction, activity, gain, alpha, beta, taught, len(activity), units)
    return taught


def inspect(
    taught: Tensor, instruction: Tensor, activity: Tensor, gain: Tensor, alpha: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    (examples, channels, *size), units = activity.shape, gain.numel()
    found = gain.new_empty(AUDITED_ROWS, *size, channels)
    _audit(task_count(units // _BLOCK or 1), taught, instruction, activity, gain, alpha, beta, found, examples, units)
    return audit_findings(found)
