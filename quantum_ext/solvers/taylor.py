"""Evolution under L(t) = sum of w_k(t) L_k with smooth weights, by a Taylor series in time.

Within a step each weight is a polynomial, so each of the state's Taylor coefficients follows from the earlier ones by
one product. A step is then long, the weights are read only a few times in it, and every output in it is another sum.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

DEGREE, MAX_TERMS = 18, 72
# The most radians in a step. Terms then grow to a few hundred times the state, which costs no digit that counts.
REACH = 8.0
MAX_TERM_NORM, MAX_HALVINGS, CHECK_EVERY = 1e4, 6, 3
_NODES = (chebyshev.chebpts2(DEGREE + 1) + 1) / 2
_ORDERS = np.arange(1.0, MAX_TERMS + 1)[:, None, None]


class WeightedSum(NamedTuple):
    weights: Callable[[np.ndarray], np.ndarray]
    """A row for each time."""
    rates: np.ndarray
    """The fastest rate of each L_k."""
    apply: Callable[[np.ndarray, np.ndarray], object]
    """Writes the sum of each L_k on its own part of the first vector to the second, which is zero."""


def advance(
    generator: WeightedSum, state: np.ndarray, times: np.ndarray, out: np.ndarray, max_step: float, tolerance: float
) -> np.ndarray | None:
    """Fills `out` and returns the last state, or returns None if the weights are not smooth enough."""
    read = slice(None, None, 1 if out.shape[1] == len(state) else out.shape[1] + 1)
    now, done, last, step = 0.0, 0, float(times[-1]), max_step
    while now < last:
        for _ in range(MAX_HALVINGS):
            count = math.ceil((last - now) / step - 1e-9)
            end = last if count <= 1 else now + (last - now) / count
            step = end - now
            weights = generator.weights(now + step * _NODES)
            if (radians := step * (np.abs(weights) @ generator.rates).max()) > REACH:
                step *= 0.9 * REACH / radians
            elif step > 0 and (terms := _series(generator, step * weights, state, tolerance)) is not None:
                break
            else:
                step *= 0.6
            if now + step == now:
                return None
        else:
            return None
        due = int(times.searchsorted(end, "right"))
        out[done:due] = ((times[done:due, None] - now) / step) ** np.arange(len(terms)) @ terms[:, read]
        state, now, done = terms.sum(0), end, due
        step = min(max_step, step * min(1.5, 0.95 * REACH / radians if radians else 1.5))
    return state


def _series(generator: WeightedSum, weights: np.ndarray, state: np.ndarray, tolerance: float) -> np.ndarray | None:
    """The state's Taylor coefficients in the fraction of the step, or None if the step is too long."""
    to_chebyshev, to_powers = _conversions()
    series = to_chebyshev @ weights
    effects = np.abs(series) @ generator.rates
    if effects[-3:].sum() > tolerance:
        return None
    # What is only rounding would become large coefficients of the high powers.
    kept = max(1, int((effects[::-1].cumsum() > tolerance / 100).sum()))
    powers = np.ascontiguousarray((to_powers[:kept, :kept] @ series[:kept])[::-1].T) / _ORDERS
    # The first rows stand for the coefficients before the zeroth, so that every window is as long.
    rows = np.zeros((kept + MAX_TERMS, len(state)))
    terms, mixed = rows[kept - 1 :], np.empty((weights.shape[1], len(state)))
    terms[0], flat, apply, norm = state, mixed.ravel(), generator.apply, state.dot(state)
    for order in range(1, MAX_TERMS + 1):
        powers[order - 1].dot(rows[order - 1 : order - 1 + kept], mixed)
        apply(flat, terms[order])
        if order >= kept + 1 and order % CHECK_EVERY == 0:
            latest = terms[order - 2 : order + 1].ravel()
            if latest.dot(latest) <= tolerance**2 * norm and _has_ended(generator, powers, rows, order, tolerance):
                terms = terms[: order + 1]
                return terms if np.vdot(terms, terms) <= MAX_TERM_NORM**2 * norm else None
    return None


def _has_ended(generator: WeightedSum, powers: np.ndarray, rows: np.ndarray, order: int, tolerance: float) -> bool:
    """Whether the products that the series leaves out are small. Three small terms may be only a gap in it."""
    kept = powers.shape[2]
    window = rows[order : order + kept]
    sizes = np.sqrt(np.vecdot(window, window))
    left_out = (generator.rates @ np.abs(powers[order - 1])).cumsum() @ sizes
    return bool(left_out <= 10 * tolerance * np.linalg.norm(rows[kept - 1]))


@cache
def _conversions() -> tuple[np.ndarray, np.ndarray]:
    """From values at the nodes to a Chebyshev series on [0, 1], and from that to powers."""
    to_powers = np.zeros((DEGREE + 1, DEGREE + 1))
    to_powers[:2, :2] = [[1, -1], [0, 2]]
    for degree in range(2, DEGREE + 1):
        last = to_powers[:, degree - 1]
        to_powers[:, degree] = 4 * np.roll(last, 1) - 2 * last - to_powers[:, degree - 2]
    return np.linalg.inv(chebyshev.chebvander(2 * _NODES - 1, DEGREE)), to_powers
