"""exp(tL) by squaring a dense matrix: a cost that grows only with the logarithm of the stiffness."""

import math

import numpy as np

from .generators import MULTIPLY_ADD_COST, Generator

# A Taylor series of this degree is exact to rounding while the step times the norm is at most REACH.
DEGREE, REACH = 9, 1 / 8


def cost(length: int, vectors: int, extent: float) -> float:
    """For `vectors` results in all, where `extent` is the norm of L times the duration."""
    products = DEGREE + math.log2(1 + extent / REACH)
    return products * (9000 + length**2 * (1 + MULTIPLY_ADD_COST * (length + vectors)) + 2 * length * vectors)


def workspace(length: int, vectors: int) -> int:
    return 8 * length * (4 * length + 4 * vectors)


def advance(generator: Generator, starts: np.ndarray, times: np.ndarray, adjoint: bool) -> np.ndarray:
    """Every row of `starts` at every time. Each time is a whole number of short steps, in binary, and a remainder."""
    matrix = generator.matrix()
    squarings = max(0, math.frexp(np.abs(matrix).sum(0).max() * times[-1] / REACH)[1])
    step = math.ldexp(times[-1], -squarings)
    counts, remainders = np.divmod(times / step, 1)
    matrix *= step
    states = _within_a_step(matrix if adjoint else matrix.T, starts, remainders)
    # Squaring exp(hL) - I keeps the slow rates, which adding I would round away.
    change = matrix / DEGREE
    for order in range(DEGREE - 1, 0, -1):
        change = (matrix + matrix @ change) / order
    digits = np.ldexp(counts, -np.arange(squarings + 1)[:, None]) % 2 >= 1
    for level, due in enumerate(digits):
        if level:
            change = change @ change + 2 * change
        if level % 4 == 3:
            _keep_trace(change[generator.populations])
        if due.any():
            chosen = states[due]
            chosen += (chosen.reshape(-1, len(change)) @ (change if adjoint else change.T)).reshape(chosen.shape)
            states[due] = chosen
    return states


def _within_a_step(matrix: np.ndarray, starts: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    if not fractions.any():
        return np.tile(starts, (len(fractions), 1, 1))
    terms = [starts]
    for order in range(1, DEGREE + 1):
        terms.append(terms[-1] @ matrix / order)
    powers = np.vander(fractions, DEGREE + 1, increasing=True)
    return (powers @ np.reshape(terms, (DEGREE + 1, -1))).reshape(-1, *starts.shape)


def _keep_trace(population_rows: np.ndarray) -> None:
    """Make each column sum to zero, as it should: any error in the trace doubles with every squaring."""
    sizes = np.abs(population_rows)
    population_rows -= sizes * (population_rows.sum(0) / (sizes.sum(0) + np.finfo(float).tiny))
