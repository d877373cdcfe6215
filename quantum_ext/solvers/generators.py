"""The right-hand sides of the quantum and the classical equation, as real linear maps on flat vectors.

Costs are rough nanoseconds on one core, fixed so that the choice of method never depends on a timing.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol, cast

import numpy as np
from scipy import linalg, sparse
from scipy.linalg import blas

from .real_form import CHUNK, padded

# Adds a linear function of its first argument to its second.
Accumulate = Callable[[np.ndarray, np.ndarray], None]
MULTIPLY_ADD_COST = 0.035
PANEL = 136
POWER_STEPS = 6
# Sizes up to which a generator's own matrix, dense or sparse, is faster to apply than its structure.
MAX_DENSE_MATRIX, MAX_MATRIX = 10, 18


class Generator(Protocol):
    length: int
    populations: slice
    cost: float

    @property
    def damping(self) -> float:
        """How far left of zero the eigenvalues reach."""

    def frequency(self, duration: float) -> float:
        """How far from the real axis they reach, as sharply as an evolution of this duration repays."""

    def matrix(self) -> np.ndarray: ...

    def accumulator(self, shift: float, scale: float, adjoint: bool) -> Accumulate:
        """Applies `scale * (L + shift)`, or its adjoint."""


class Hopping:
    """dp/dt = Q p."""

    def __init__(self, rates: np.ndarray) -> None:
        self.rates, self.leaving = rates, rates.sum(0)
        self.length, self.populations = len(rates), slice(None)
        self.cost = 1500 + 0.25 * rates.size

    @cached_property
    def damping(self) -> float:
        return float(np.add.outer(self.leaving, self.leaving).max(where=self.rates > 0, initial=0))

    def frequency(self, duration: float) -> float:
        return 0.0

    def matrix(self) -> np.ndarray:
        return self.rates - np.diag(self.leaving)

    def accumulator(self, shift: float, scale: float, adjoint: bool) -> Accumulate:
        transposed = (self.rates + np.diag(shift - self.leaving)).T

        def accumulate(vector: np.ndarray, out: np.ndarray) -> None:
            blas.dgemv(scale, transposed, vector, 1.0, out, 0, 1, 0, 1, not adjoint, True)

        return accumulate


class Lindbladian:
    """dS/dt = [Re H, S]^T + [Im H, S] - decay * S + diag(k diag(S)), for the real form S of the density matrix."""

    def __init__(self, hamiltonian: np.ndarray, rates: np.ndarray, dephasing: np.ndarray) -> None:
        self.size = size = len(hamiltonian)
        self.length, self.populations = size * size, slice(None, None, size + 1)
        self.is_complex = np.iscomplexobj(hamiltonian) and bool(hamiltonian.imag.any())
        self.hamiltonian = (hamiltonian if self.is_complex else hamiltonian.real).copy()
        energies = self.hamiltonian.ravel()[self.populations].real
        # A common energy does nothing but cost digits.
        energies -= (energies.max() + energies.min()) / 2
        self.hopping, self.dephasing = Hopping(rates), dephasing
        self.widths = (self.hopping.leaving + dephasing) / 2
        entries = np.count_nonzero(self.hamiltonian)
        self.is_coherent = entries > np.count_nonzero(energies)
        self.is_closed = not self.widths.any()
        dense_cost = 2500 + 2 * MULTIPLY_ADD_COST * size**3
        cache_misses = min(1 + size / 2000, 3)
        sparse_cost = 11000 + (1.5 * size + 0.35 * entries) * size * cache_misses
        self.is_sparse = sparse_cost < dense_cost
        self.cost = min(dense_cost, sparse_cost) * (1 + self.is_complex) + self.length

    @cached_property
    def damping(self) -> float:
        return max(self.hopping.damping, float(np.sort(self.widths)[-2:].sum()))

    @cached_property
    def _gershgorin_spread(self) -> float:
        energies = self.hamiltonian.diagonal().real
        radii = np.abs(self.hamiltonian).sum(0) - np.abs(energies)
        return float((energies + radii).max() - (energies - radii).min())

    @cached_property
    def _exact_spread(self) -> float:
        return float(np.ptp(linalg.eigvalsh(self.hamiltonian, check_finite=False)))

    @cached_property
    def _weighted_spread(self) -> float:
        """Gershgorin's bound after a diagonal scaling, which a few steps of the power method make nearly sharp."""
        energies, sizes = self.hamiltonian.diagonal().real, np.abs(self.hamiltonian)
        sizes.ravel()[self.populations] = 0
        diagonals = np.array([energies, -energies])
        shifts = diagonals - diagonals.min() + self._gershgorin_spread / 16
        scales = np.ones_like(diagonals)
        for _ in range(POWER_STEPS):
            scales = (scales @ sizes + shifts * scales) / self._gershgorin_spread
        return float((scales @ sizes / scales + diagonals).max(1).sum())

    def frequency(self, duration: float) -> float:
        likely_saving = self._gershgorin_spread * duration * self.cost / 4
        eigenvalues_cost = 25000 + 30 * self.length + 0.05 * self.size**3
        if likely_saving > eigenvalues_cost:
            return self._exact_spread
        scaling_cost = POWER_STEPS * (4000 + self.length)
        return self._weighted_spread if likely_saving > scaling_cost else self._gershgorin_spread

    def decay(self) -> np.ndarray:
        """Each entry's rate of loss. Dephasing is left off the diagonal, so that it need not cancel there."""
        decay = np.add.outer(self.widths, self.widths)
        decay.ravel()[self.populations] = self.hopping.leaving
        return decay

    def matrix(self) -> np.ndarray:
        matrix = np.zeros((self.length, self.length))
        blocks, nodes = matrix.reshape((self.size,) * 4), np.arange(self.size)
        blocks[nodes, :, :, nodes] = self.hamiltonian.real
        blocks[:, nodes, nodes, :] -= self.hamiltonian.real[:, None]
        if self.is_complex:
            blocks[:, nodes, :, nodes] += self.hamiltonian.imag
            blocks[nodes, :, nodes, :] += self.hamiltonian.imag
        matrix.ravel()[:: self.length + 1] -= self.decay().ravel()
        matrix[self.populations, self.populations] += self.hopping.rates
        return matrix

    def accumulator(self, shift: float, scale: float, adjoint: bool) -> Accumulate:
        hamiltonian = self.hamiltonian * (-scale if adjoint else scale)
        parts = [hamiltonian.real.copy(), hamiltonian.imag.copy()] if self.is_complex else [hamiltonian]
        commute = _commutator([_compressed(part) for part in parts] if self.is_sparse else parts)
        factors, rates = (scale * (shift - self.decay())).ravel(), self.hopping.rates
        if not (self.is_sparse and self.size > 2 * PANEL):
            return _accumulator(commute, factors, rates, scale, adjoint)
        hops, scratch, diagonal = _compressed(rates) * scale, np.empty(CHUNK), self.populations
        hops = hops.T if adjoint else hops

        def accumulate(vector: np.ndarray, out: np.ndarray) -> None:
            # In parts that stay in the cache, which a state of this size does not.
            for start in range(0, self.length, CHUNK):
                part = slice(start, start + CHUNK)
                blas.daxpy(np.multiply(factors[part], vector[part], scratch[: len(out[part])]), out[part])
            out[diagonal] += hops @ vector[diagonal]
            commute(vector.reshape(self.size, -1), out.reshape(self.size, -1))

        return accumulate


def weighted_sum(generators: list[Lindbladian], adjoint: bool) -> Callable[[list[float]], Accumulate]:
    """From weights to the accumulator of that sum of generators. Each call reweighs the same accumulator."""
    size, length = generators[0].size, generators[0].length
    hamiltonians = np.array([-each.hamiltonian if adjoint else each.hamiltonian for each in generators])
    is_sparse = all(each.is_sparse for each in generators)
    pattern = np.logical_or(hamiltonians.any(0), not is_sparse)
    losses = [np.append(-each.decay(), each.hopping.rates) for each in generators]
    entries = hamiltonians[:, pattern]
    parts = [entries.real, entries.imag] if np.iscomplexobj(entries) else [entries]
    terms = np.hstack([losses, *parts])
    total = np.empty(terms.shape[1])
    factors, rates, couplings = np.split(total, [length, 2 * length])
    matrices: list[Any] = []
    for values in np.split(couplings, len(parts)):
        matrices.append(_compressed(pattern) if is_sparse else values.reshape(size, size))
        if is_sparse:
            matrices[-1].data = values
    accumulate = _accumulator(_commutator(matrices), factors, rates.reshape(size, size), 1.0, adjoint)

    def reweigh(weights: list[float]) -> Accumulate:
        blas.dgemv(1.0, terms.T, weights, 0.0, total, 0, 1, 0, 1, False, True)
        return accumulate

    return reweigh


def side_by_side(generators: list[Lindbladian], adjoint: bool) -> Accumulate:
    """Applies each generator to its own part of a vector, and writes the sum to one that is zero."""
    size, length = generators[0].size, generators[0].length
    if size <= MAX_MATRIX:
        matrix = np.hstack([each.matrix().T if adjoint else each.matrix() for each in generators])
        if size <= MAX_DENSE_MATRIX:
            return cast(Accumulate, matrix.dot)
        compressed = _compressed(matrix)
        return lambda vectors, out: np.copyto(out, compressed @ vectors)
    accumulators = [each.accumulator(0.0, 1.0, adjoint) for each in generators]

    def apply(vectors: np.ndarray, out: np.ndarray) -> None:
        for accumulate, vector in zip(accumulators, vectors.reshape(-1, length), strict=True):
            accumulate(vector, out)

    return apply


def _accumulator(
    commute: Accumulate, factors: np.ndarray, rates: np.ndarray, scale: float, adjoint: bool
) -> Accumulate:
    size, transposed, scratch = len(rates), rates.T, np.empty(rates.size)

    def accumulate(vector: np.ndarray, out: np.ndarray) -> None:
        blas.daxpy(np.multiply(factors, vector, scratch), out)
        blas.dgemv(scale, transposed, vector, 1.0, out, 0, size + 1, 0, size + 1, not adjoint, True)
        commute(vector.reshape(size, size), out.reshape(size, size))

    return accumulate


def _commutator(parts: list[Any]) -> Accumulate:
    """`parts` are the Hamiltonian's real part and any imaginary part, both dense or both sparse."""
    real, *imaginary = parts
    commute = _sparse_commutator(real) if sparse.issparse(real) else _dense_commutator(real)
    if not imaginary:
        return commute

    def commute_both(state: np.ndarray, out: np.ndarray) -> None:
        commute(state, out)
        out += imaginary[0] @ state
        out += (imaginary[0] @ state.T).T

    return commute_both


def _dense_commutator(hamiltonian: np.ndarray) -> Accumulate:
    # BLAS sees every matrix transposed, and writes in place only if given it that way.
    symmetric = hamiltonian.T

    def commute(state: np.ndarray, out: np.ndarray) -> None:
        state, out = state.T, out.T
        blas.dgemm(1.0, symmetric, state, 1.0, out, False, True, True)
        blas.dgemm(-1.0, state, symmetric, 1.0, out, True, False, True)

    return commute


def _compressed(dense: np.ndarray) -> sparse.csr_array:
    """Several times faster than SciPy's conversion."""
    rows, columns = np.divmod(np.flatnonzero(dense != 0), dense.shape[1])
    return sparse.csr_array((dense[rows, columns], columns, rows.searchsorted(np.arange(len(dense) + 1))), dense.shape)


def _sparse_commutator(hamiltonian: sparse.csr_array) -> Accumulate:
    size = hamiltonian.shape[0]
    width = size if size <= 2 * PANEL else PANEL
    wide, tall = padded(width, size), padded(size, width)

    def commute(state: np.ndarray, out: np.ndarray) -> None:
        # A panel of columns stays in the cache while the product visits its rows in the graph's order.
        for start in range(0, size, width):
            panel, count = slice(start, start + width), min(width, size - start)
            out[panel] += _transposed(hamiltonian @ state[:, panel], tall[:, :count])
            out[:, panel] -= hamiltonian @ _transposed(state[panel], wide[:count])

    return commute


def _transposed(matrix: np.ndarray, scratch: np.ndarray) -> np.ndarray:
    if scratch.strides == matrix.strides or matrix.shape[1] % 16:
        return matrix.T
    scratch[...] = matrix
    return scratch.T
