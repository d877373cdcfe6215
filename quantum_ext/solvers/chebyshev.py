"""exp(tL) v as a series of Chebyshev polynomials on an ellipse round the spectrum of L.

A step needs about one term a radian of the fastest oscillation, and only the square root of the fastest decay. Every
output time in it is another sum of the same terms. The ellipse affects only the cost: the terms' norms say when the
series has converged, and a step whose terms grow enough to cost digits is done again at half the length.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import fft
from scipy.linalg import blas

from .generators import Accumulate, Generator

TOLERANCE = 1e-10
# The logarithm of the largest that exp(hz) may be on the ellipse, and the largest term that a sum may hold.
GROWTH, MAX_TERM_NORM = 9.0, 1e5
MAX_TERMS, MAX_OUTPUTS = 8192, 256
BLOCK_BYTES, MIN_BLOCK, MAX_BLOCK = 2**26, 6, 32
CHECK_EVERY = 4
_LOG_RADII = np.geomspace(1e-4, 30, 48)
_RADII = np.exp(_LOG_RADII)


@dataclass(frozen=True)
class Ellipse:
    """The points `radius * (w + flatness / w) - shift` for |w| = 1."""

    shift: float
    radius: float
    flatness: float

    @classmethod
    def around(cls, damping: float, frequency: float, step: float) -> "Ellipse":
        """The smallest one round [-damping, 0] x [-frequency, frequency] that keeps within GROWTH."""
        x, y = damping / 2, frequency
        overhang = min(x ** (2 / 3) * math.sqrt(x ** (2 / 3) + y ** (2 / 3)) - x, GROWTH / step)
        width = x + overhang
        height = y * width / math.sqrt(overhang * (width + x)) if overhang > 0 else y
        return cls(x, (width + height) / 2, (width - height) / (width + height))

    def terms(self, step: float, tolerance: float) -> int:
        """The order past which every coefficient is below `tolerance`, by Cauchy's estimate on larger ellipses."""
        logarithms = step * (self.radius * (_RADII + self.flatness / _RADII) - self.shift)
        return math.ceil(((logarithms - math.log(tolerance)) / _LOG_RADII).min()) + 1

    def coefficients(self, times: np.ndarray, terms: int) -> np.ndarray:
        """A row for each time: the Fourier coefficients of exp(tz) round the ellipse."""
        half = fft.next_fast_len(terms, real=True)
        angles = np.arange(half + 1) * (math.pi / half)
        tip = self.radius * (1 + self.flatness)
        # The half angle keeps the digits near the right tip, which is all that counts when the problem is stiff.
        points = tip - self.shift - 2 * tip * np.sin(angles / 2) ** 2
        points = points - 1j * self.radius * (1 - self.flatness) * np.sin(angles)
        return fft.irfft(np.exp(np.multiply.outer(times, points)))[:, :terms]


def plan(damping: float, frequency: float, duration: float) -> tuple[float, int]:
    """The step that needs the fewest terms, and their number over the whole duration."""
    best, count = (duration, math.inf), 1
    while True:
        step = duration / count
        terms = Ellipse.around(damping, frequency, step).terms(step, TOLERANCE / count)
        if terms <= MAX_TERMS:
            if terms * count > 0.97 * best[1]:
                return best[0], int(best[1])
            best = (step, terms * count)
        count = max(count + 1, count * 3 // 2)


def workspace(length: int) -> int:
    return 8 * length * (_block(length) + 6)


def _block(length: int) -> int:
    return min(max(BLOCK_BYTES // (8 * length), MIN_BLOCK), MAX_BLOCK)


class Series:
    def __init__(self, generator: Generator, duration: float, max_step: float, adjoint: bool) -> None:
        self.generator, self.duration, self.max_step, self.adjoint = generator, duration, max_step, adjoint
        self.terms = np.empty((_block(generator.length), generator.length))
        self.recurrences: dict[float, tuple[Ellipse, Accumulate]] = {}

    def advance(self, state: np.ndarray, times: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Write the state at each time to the contiguous `out`, or its populations if that is narrower."""
        now, done, step, streak, patience = 0.0, 0, self.max_step, 0, 2
        while done < len(times):
            end = times[min(done + MAX_OUTPUTS, len(times)) - 1]
            end = end if end <= now + 1.001 * step else now + step
            due = slice(done, int(times.searchsorted(end, "right")))
            reached = self._step(state, step, np.append(times[due], end) - now, out[due])
            if reached is None:
                # A longer step that fails at once is tried again only after twice the wait.
                step, streak, patience = step / 2, 0, patience * (1 if streak or not now else 2)
                continue
            state, now, done, streak = reached, end, due.stop, streak + 1
            if streak >= patience and step < self.max_step:
                step, streak = 2 * step, 0
        return state

    def _recurrence(self, step: float) -> tuple[Ellipse, Accumulate]:
        if step not in self.recurrences:
            ellipse = Ellipse.around(self.generator.damping, self.generator.frequency(self.duration), step)
            accumulate = self.generator.accumulator(ellipse.shift, 1 / ellipse.radius, self.adjoint)
            self.recurrences = {step: (ellipse, accumulate)}
        return self.recurrences[step]

    def _step(self, state: np.ndarray, step: float, offsets: np.ndarray, out: np.ndarray) -> np.ndarray | None:
        """The state at the last offset, with the others in `out`; None if the step is too long."""
        ellipse, accumulate = self._recurrence(step)
        norm = blas.dnrm2(state)
        tolerance = TOLERANCE * max(offsets[-1] / self.duration, 1e-4)
        count = ellipse.terms(offsets[-1], tolerance * 1e-3) + CHECK_EVERY if offsets[-1] else 1
        coefficients = ellipse.coefficients(offsets, count)
        sizes = np.abs(coefficients)
        needed = count - (sizes[:, ::-1] > 1e-3 * TOLERANCE).argmax(1)
        envelope = sizes.max(0)
        largest = MAX_TERM_NORM * norm / envelope.max()
        # Past the transform's rounding, the coefficients are as good as zero.
        envelope[envelope < 2e-16 * envelope.max() * (1 + math.sqrt(count))] = 0
        tails = np.append(envelope[::-1].cumsum()[-2::-1], 0)

        terms, block, reached = list(self.terms), len(self.terms), np.empty((1, len(state)))
        terms[0][:] = state
        size, ends_on_output = norm, out.shape[1] == len(state) and len(out) and offsets[-2] == offsets[-1]
        for order in range(count):
            slot = order % block
            term = terms[slot]
            if order:
                weight = -ellipse.flatness * (0 if order == 1 else 2 if order == 2 else 1)
                np.multiply(terms[slot - 2] if order > 1 else state, weight, term)
                accumulate(terms[slot - 1], term)
            converged = order == count - 1
            if (
                converged
                or order % CHECK_EVERY == CHECK_EVERY - 1
                or (order and tails[order] * size <= tolerance * norm)
            ):
                size = math.sqrt(blas.ddot(term, term))
                if not size <= largest:
                    return None
                if not converged and tails[order] * size <= tolerance * norm:
                    converged = tails[order] * blas.dnrm2(terms[slot - 1]) <= tolerance * norm
            if converged or slot == block - 1:
                held, weights = self.terms[: slot + 1], coefficients[:, order - slot : order + 1]
                if not ends_on_output:
                    _add_sums(weights[-1:], held, reached, first=order == slot)
                # The series for an early time ends sooner.
                ended = int((needed[:-1] < order - slot).cumprod().sum())
                if ended < len(out):
                    read = held if out.shape[1] == len(state) else held[:, self.generator.populations]
                    _add_sums(weights[ended:-1], read, out[ended:], first=order == slot)
            if converged:
                break
        return out[-1].copy() if ends_on_output else reached[0]


def _add_sums(weights: np.ndarray, terms: np.ndarray, out: np.ndarray, *, first: bool) -> None:
    blas.dgemm(1.0, terms.T, weights.T, 0.0 if first else 1.0, out.T, False, False, True)
