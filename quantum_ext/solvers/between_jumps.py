"""What a walker does between one jump and the next, on a set of nodes joined by couplings."""

import numpy as np
from scipy import linalg

from quantum_ext.errors import QuantumError

MAX_PART = 1024
# Energies this close, relative to their spread, are equal, and an amplitude this small is zero.
EQUAL_ENERGY, DARK_AMPLITUDE = 1e-12, 1e-9
FAINT_CHANCE = 1e-14
MAX_CONDITION, CONVERGED, REFINEMENTS = 1e4, 1e-7, 8


class Part:
    def __init__(self, nodes: np.ndarray, hamiltonian: np.ndarray, jump_rates: np.ndarray) -> None:
        self.nodes, self.block, self.jump_rates = nodes, np.ix_(nodes, nodes), jump_rates[nodes]
        if self.jump_rates.any() and len(nodes) > MAX_PART:
            raise QuantumError(
                f"The steady state of {len(nodes):,} coupled nodes is past the limit of {MAX_PART:,}; "
                "ask for evolve(state, time) at a late time."
            )
        self.hamiltonian = hamiltonian[self.block] - hamiltonian[nodes[0], nodes[0]] * np.eye(len(nodes))
        self.dark = _dark_states(self.hamiltonian, self.jump_rates > 0)
        self.decay = np.add.outer(self.jump_rates, self.jump_rates) / 2
        if self.jump_rates.any():
            bright = linalg.null_space(self.dark.conj().T) if self.dark.size else np.eye(len(nodes))
            self.solver = _Lyapunov(-1j * self.hamiltonian - np.diag(self.jump_rates / 2), bright)

    def dwell(self, state: np.ndarray) -> np.ndarray:
        """The integral over time of the part of `state` that is not dark, until its next jump."""
        if not self.jump_rates.any():
            return np.zeros(state.shape, complex)
        total = self.solver.solve(state)
        # The residual is accurate entry by entry, so refining gives even the least likely jumps their digits.
        for _ in range(REFINEMENTS):
            total = (total + total.conj().T) / 2
            pushed = (self.hamiltonian @ total.view(self.hamiltonian.dtype)).view(complex)
            correction = self.solver.solve(state - 1j * (pushed - pushed.conj().T) - self.decay * total)
            total += correction
            if np.abs(correction).max() <= CONVERGED * np.abs(total).max():
                return (total + total.conj().T) / 2
        raise QuantumError(
            "The network has more than one steady state, or a state that decays too slowly for double precision to "
            "tell; ask for evolve(state, time) at the time of interest."
        )

    def stays(self, index: int, *, rough: bool) -> np.ndarray:
        """The time spent on each node, from the `index`th until the next jump. A rough value takes far less work."""
        if rough and self.jump_rates.any() and self.solver.triangle is None:
            stays = self.solver.diagonal_from_node(index)
            return stays * ((stays * self.jump_rates > FAINT_CHANCE) | (self.jump_rates == 0))
        landed = np.diag(np.eye(1, len(self.nodes), index)[0])
        stays = self.dwell(landed).diagonal().real.clip(min=0)
        if (is_faint := (stays * self.jump_rates < FAINT_CHANCE) & (self.jump_rates > 0)).any():
            # Interference can close a path exactly. What is left is rounding, which falls differently a second time.
            again = self.dwell(0.7 * landed).diagonal().real / 0.7
            stays[is_faint & (np.abs(again - stays) > 1e-6 * stays)] = 0
        return stays


def _dark_states(hamiltonian: np.ndarray, has_jumps: np.ndarray) -> np.ndarray:
    """Orthonormal columns: the eigenvectors that avoid every node with jumps."""
    spaces = [np.empty((len(hamiltonian), 0))]
    if not has_jumps.all():
        energies, vectors = np.linalg.eigh(hamiltonian)
        for space in np.split(vectors, 1 + np.flatnonzero(np.diff(energies) > EQUAL_ENERGY * np.ptp(energies)), 1):
            _, amplitudes, directions = np.linalg.svd(np.linalg.qr(space[has_jumps], mode="r"))
            spaces.append(space @ directions[np.count_nonzero(amplitudes > DARK_AMPLITUDE) :].conj().T)
    return np.hstack(spaces)


class _Lyapunov:
    """Solves A X + X A^+ = -Y within the span of `basis`."""

    def __init__(self, drift: np.ndarray, basis: np.ndarray) -> None:
        drift = basis.conj().T @ drift @ basis
        values, vectors = np.linalg.eig(drift)
        if np.linalg.cond(vectors) < MAX_CONDITION:
            self.triangle, self.into = None, np.linalg.solve(vectors, basis.conj().T)
            sums = np.add.outer(values, values.conj())
            self.weights = -1 / np.where(sums, sums, -np.finfo(float).eps * np.abs(values).max())
        else:
            # Near critical damping the eigenvectors merge, and only the slower Schur form is stable.
            self.triangle, vectors = linalg.schur(drift, output="complex")
            self.into = (basis @ vectors).conj().T
        self.back = basis @ vectors

    def solve(self, source: np.ndarray) -> np.ndarray:
        source = self.into @ source @ self.into.conj().T
        if self.triangle is None:
            solution = self.weights * source
        else:
            solution, scale, _ = linalg.lapack.ztrsyl(self.triangle, self.triangle, source, tranb="C")
            solution /= -scale
        return self.back @ solution @ self.back.conj().T

    def diagonal_from_node(self, index: int) -> np.ndarray:
        amplitudes = self.back * self.into[:, index]
        return np.vecdot(amplitudes, amplitudes @ self.weights).real
