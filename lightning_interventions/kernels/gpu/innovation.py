"""Dynamic innovation's teaching signal and its audit, in float64, with each program on a few units of every example.

They compute what `teaching` and `inspect` in `rules.innovation` define, and are tested against those.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_interventions.kernels.audit import AUDITED_ROWS, audit_findings

from .cross_check import cross_checked
from .launch import launch

_UNITS = 32
_EXAMPLES = 64
# A sum over the batch runs in so many lanes, which meet only at its end.
_LANES = tl.constexpr(16)


@triton.jit
def _block(
    step: tl.tensor, unit: tl.tensor, examples: tl.tensor, units: tl.tensor, EXAMPLES: tl.constexpr
) -> tl.tensor:
    """The places of the next examples' units, and which of those exist."""
    example = step * EXAMPLES + tl.arange(0, EXAMPLES)[:, None]
    return example * units + unit, (example < examples) & (unit < units)


@triton.jit
def _read(values: tl.tensor, place: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(values + place, inside, 0.0).to(tl.float64)


@triton.jit
def _total(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 0, keep_dims=True)


@triton.jit
def _slope(sum_y: tl.tensor, sum_xy: tl.tensor, mean: tl.tensor, variance: tl.tensor, examples: tl.tensor) -> tl.tensor:
    """The least-squares slope of some `y` on the activity, where `x` is the activity less its origin."""
    return tl.where(variance > 0, (sum_xy - mean * sum_y) / examples / tl.where(variance > 0, variance, 1.0), 0.0)


@triton.jit
def _fit(
    activity: tl.tensor, gain: tl.tensor, alpha: tl.tensor, beta: tl.tensor, unit: tl.tensor, examples: tl.tensor,
    units: tl.tensor, STEPS: tl.constexpr, EXAMPLES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The line that the batch gives for what the predictor leaves, and the activity's origin, mean and variance."""
    origin = _read(activity, unit, unit < units)
    zero = tl.zeros((_LANES, unit.shape[1]), tl.float64)
    sum_x, sum_xx, sum_xu, sum_u = zero, zero, zero, zero
    for step in range(STEPS):
        for part in tl.static_range(EXAMPLES // _LANES):
            place, inside = _block(step * (EXAMPLES // _LANES) + part, unit, examples, units, _LANES)
            h = _read(activity, place, inside)
            x, u = tl.where(inside, h - origin, 0.0), tl.where(inside, gain * h - (alpha * h + beta), 0.0)
            sum_x, sum_xx, sum_xu, sum_u = sum_x + x, sum_xx + x * x, sum_xu + x * u, sum_u + u
    mean, sum_u, sum_xu = _total(sum_x) / examples, _total(sum_u), _total(sum_xu)
    variance = _total(sum_xx) / examples - mean * mean
    slope = _slope(sum_u, sum_xu, mean, variance, examples)
    return slope, sum_u / examples - slope * (mean + origin), origin, mean, variance


@triton.jit
def _units(gains: tl.tensor, alphas: tl.tensor, betas: tl.tensor, units: tl.tensor, UNITS: tl.constexpr) -> tl.tensor:
    unit = tl.program_id(0) * UNITS + tl.arange(0, UNITS)[None, :]
    return unit, _read(gains, unit, unit < units), _read(alphas, unit, unit < units), _read(betas, unit, unit < units)


@triton.jit
def _teach(
    taught: tl.tensor, instruction: tl.tensor, activity: tl.tensor, gains: tl.tensor, alphas: tl.tensor,
    betas: tl.tensor, examples: tl.tensor, units: tl.tensor, STEPS: tl.constexpr, EXAMPLES: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:  # fmt: skip
    unit, gain, alpha, beta = _units(gains, alphas, betas, units, UNITS)
    slope, intercept, _, _, _ = _fit(activity, gain, alpha, beta, unit, examples, units, STEPS, EXAMPLES)
    for step in range(STEPS):
        place, inside = _block(step, unit, examples, units, EXAMPLES)
        h = _read(activity, place, inside)
        apical = _read(instruction, place, inside) + gain * h
        # P and F are both lines in the activity, so their sum is one line.
        tl.store(taught + place, (apical - ((alpha + slope) * h + (beta + intercept))).to(tl.float32), inside)


@triton.jit
def _audit(
    result: tl.tensor, taught: tl.tensor, instruction: tl.tensor, activity: tl.tensor, gains: tl.tensor,
    alphas: tl.tensor, betas: tl.tensor, examples: tl.tensor, units: tl.tensor, STEPS: tl.constexpr,
    EXAMPLES: tl.constexpr, UNITS: tl.constexpr,
) -> None:  # fmt: skip
    """`result` gets the rows that `audit_findings` reads."""
    unit, gain, alpha, beta = _units(gains, alphas, betas, units, UNITS)
    slope, intercept, origin, mean, variance = _fit(activity, gain, alpha, beta, unit, examples, units, STEPS, EXAMPLES)
    zero = tl.zeros((_LANES, UNITS), tl.float64)
    sum_n, sum_p, sum_f, sum_left, sum_x_left = zero, zero, zero, zero, zero
    miss_miss, s_s, left_left, n_n = zero, zero, zero, zero
    for step in range(STEPS * EXAMPLES // _LANES):
        place, inside = _block(step, unit, examples, units, _LANES)
        h, s = _read(activity, place, inside), _read(instruction, place, inside)
        n, p, f = gain * h, tl.where(inside, alpha * h + beta, 0.0), tl.where(inside, slope * h + intercept, 0.0)
        miss, left = _read(taught, place, inside) - s, n - p - f
        sum_n, sum_p, sum_f = sum_n + n, sum_p + p, sum_f + f
        sum_left, sum_x_left = sum_left + left, sum_x_left + (h - origin) * left
        miss_miss, s_s, left_left, n_n = miss_miss + miss * miss, s_s + s * s, left_left + left * left, n_n + n * n
    sums = (sum_n, sum_p, sum_f, miss_miss, s_s, left_left, n_n)
    for row in tl.static_range(7):
        tl.store(result + row * units + unit, _total(sums[row]), unit < units)
    soma_slope = _slope(_total(sum_left), _total(sum_x_left), mean, variance, examples)
    tl.store(result + 7 * units + unit, soma_slope, unit < units)


@cross_checked(lambda instruction, *_: instruction)  # the projection takes off all of the traffic
def teaching(instruction: Tensor, activity: Tensor, *by_unit: Tensor) -> Tensor:
    """`r = a - P(h) - F(h)`, for channels-last tensors."""
    taught = torch.empty_like(instruction)
    _run(_teach, activity, taught, instruction, activity, *by_unit)
    return taught


def inspect(taught: Tensor, instruction: Tensor, activity: Tensor, *by_unit: Tensor) -> tuple[Tensor, Tensor]:
    found = activity.new_empty(AUDITED_ROWS, *activity.shape[2:], activity.shape[1], dtype=torch.float64)
    _run(_audit, activity, found, taught, instruction, activity, *by_unit)
    return audit_findings(found)


def _run(kernel: Any, activity: Tensor, *tensors: Tensor) -> None:
    examples, units = len(activity), activity.shape[1:].numel()
    sizes = (examples, units, triton.cdiv(examples, _EXAMPLES), _EXAMPLES, _UNITS)
    launch(kernel, (triton.cdiv(units, _UNITS),), *tensors, *sizes)
