"""One outcome of an instrument: a completely positive map."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse


@dataclass(frozen=True, eq=False)
class Branch:
    """rho -> sum of K rho K^+ over `kraus`, plus the diagonal state `transitions @ populations`.

    As Kraus operators, the second term would take a matrix for each of its entries.
    """

    kraus: np.ndarray
    transitions: sparse.coo_array

    @classmethod
    def coherent(cls, kraus: np.ndarray) -> "Branch":
        return cls(kraus, sparse.coo_array(kraus.shape[1:]))

    @classmethod
    def classical(cls, transitions: sparse.coo_array) -> "Branch":
        return cls(np.empty((0, *transitions.shape), complex), transitions)

    @property
    def size(self) -> int:
        return self.kraus.shape[-1]

    def scaled(self, fraction: float) -> "Branch":
        return Branch(np.sqrt(fraction) * self.kraus, fraction * self.transitions)

    @cached_property
    def node_effect(self) -> np.ndarray:
        """The diagonal effect of the transitions."""
        return np.bincount(self.transitions.col, self.transitions.data, self.size)

    @cached_property
    def kraus_effect(self) -> np.ndarray:
        rows = self.kraus.reshape(-1, self.size)
        return rows.conj().T @ rows

    @cached_property
    def forgets(self) -> bool:
        """Whether it leaves one state whatever the input, as a node's readout, an erasure or a sharp projector does."""
        if len(self.kraus):
            singular = np.linalg.svd(np.hstack(list(self.kraus)), compute_uv=False)
            return not self.transitions.nnz and bool((singular[1:] <= 1e-14 * singular[0]).all())
        return len(set(self.transitions.row.tolist())) == 1 or (
            self.transitions.nnz == self.size**2 and not np.ptp(self.transitions.data)
        )

    def probabilities(self, states: np.ndarray) -> np.ndarray:
        """For each of a stack of states."""
        found = states.diagonal(axis1=1, axis2=2).real @ self.node_effect
        if len(self.kraus):
            found = found + (states.reshape(len(states), -1) @ self.kraus_effect.conj().ravel()).real
        return found

    def apply(self, matrices: np.ndarray) -> np.ndarray:
        result = np.zeros(matrices.shape, complex)
        for operator in self.kraus:
            # Two large products in place of one pair for each matrix.
            right = np.tensordot(matrices, operator.conj(), (-1, 1))
            result += np.tensordot(right, operator, (-2, 1)).swapaxes(-1, -2)
        if self.transitions.nnz:
            diagonals = np.einsum("...ii->...i", result)
            populations = matrices.diagonal(axis1=-2, axis2=-1).reshape(-1, self.size)
            diagonals += (self.transitions @ populations.T).T.reshape(diagonals.shape)
        return result

    def superoperator(self) -> np.ndarray:
        """On stacked columns."""
        result = np.tensordot(self.kraus.conj(), self.kraus, (0, 0)).swapaxes(1, 2).reshape(self.size**2, -1)
        result[:: self.size + 1, :: self.size + 1] += self.transitions.toarray()
        return result
