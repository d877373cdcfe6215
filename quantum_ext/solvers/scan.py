"""Cuts a time-dependent segment into pieces in which an adaptive integrator cannot step over a pulse.

An integrator sees only the times that it asks about, and its steps grow without limit while nothing happens. So the
coefficients are sampled first, and a piece is halved until one polynomial fits all its samples.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

DEGREE, MIN_GAPS = 24, 64
# A Gaussian shows at a sample from seven widths away, so a rough place is sampled up to 2**4 times more closely.
ZOOMS = 4
# What a polynomial may miss, relative to each signal's largest size.
MISFIT = 1e-11


@dataclass(frozen=True)
class Piece:
    start: float
    end: float
    max_step: float
    # The signals' values, if none of them changes.
    level: tuple[float, ...] | None = None


def pieces(signals: Callable[[np.ndarray], np.ndarray], times: np.ndarray, samples: np.ndarray) -> list[Piece]:
    """`samples` is `signals(times)`, a row for each of 2**k + 1 even times."""
    merged: list[Piece] = []
    for piece in _halve(signals, times, samples, MISFIT * np.abs(samples).max(0), ZOOMS):
        if merged and _alike(merged[-1], piece):
            merged[-1] = replace(merged[-1], end=piece.end)
        else:
            merged.append(piece)
    return merged


def _alike(first: Piece, second: Piece) -> bool:
    same_step = math.isclose(first.max_step, second.max_step, rel_tol=1e-6)
    return first.level == second.level and (first.level is not None or same_step)


def _halve(
    signals: Callable[[np.ndarray], np.ndarray], times: np.ndarray, samples: np.ndarray, misfit: np.ndarray, zooms: int
) -> Iterator[Piece]:
    start, end, gaps = float(times[0]), float(times[-1]), len(times) - 1
    changes, basis = samples - samples[0], _polynomials(len(times))
    if not changes.any():
        yield Piece(start, end, end - start, tuple(samples[0].tolist()))
    elif (np.abs(changes - basis @ (basis.T @ changes)) <= misfit).all():
        yield Piece(start, end, 2 * (end - start) / DEGREE)
    elif gaps == MIN_GAPS and not zooms:
        yield Piece(start, end, (end - start) / gaps)
    else:
        if gaps == MIN_GAPS:
            between, places = (times[1:] + times[:-1]) / 2, np.arange(1, gaps + 1)
            times, samples = np.insert(times, places, between), np.insert(samples, places, signals(between), 0)
            gaps, zooms = 2 * gaps, zooms - 1
        for half in slice(gaps // 2 + 1), slice(gaps // 2, None):
            yield from _halve(signals, times[half], samples[half], misfit, zooms)


@cache
def _polynomials(count: int) -> np.ndarray:
    return np.linalg.qr(np.polynomial.legendre.legvander(np.linspace(-1, 1, count), DEGREE))[0]
