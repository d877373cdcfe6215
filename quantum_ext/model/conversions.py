"""A network's operators as sparse matrices and as QuTiP objects. QuTiP is imported on first use."""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

if TYPE_CHECKING:
    from qutip import Qobj


def liouvillian(hamiltonian: np.ndarray, rates: np.ndarray, dephasing: np.ndarray) -> sparse.csr_array:
    """L on matrices stacked by columns."""
    size, leaving = len(hamiltonian), rates.sum(0)
    widths = (leaving + dephasing) / 2
    decay = np.add.outer(widths, widths)
    np.fill_diagonal(decay, leaving)
    nodes, entries = np.arange(size)[:, None], np.arange(size**2)
    (row, column), (target, source) = hamiltonian.nonzero(), rates.nonzero()
    couplings = np.broadcast_to(hamiltonian[row, column], (size, len(row)))
    parts = [
        (-1j * couplings, nodes * size + row, nodes * size + column),
        (1j * couplings.conj(), row * size + nodes, column * size + nodes),
        (-decay, entries, entries),
        (rates[target, source], target * (size + 1), source * (size + 1)),
    ]
    values, rows, columns = (np.concatenate(part, axis=None) for part in zip(*parts, strict=True))
    return sparse.csr_array((values, (rows, columns)), shape=(size**2, size**2))


def operator(matrix: np.ndarray) -> "Qobj":
    from qutip import Qobj

    return Qobj(sparse.csr_matrix(matrix))


def jump_operators(rates: np.ndarray, dephasing: np.ndarray) -> list["Qobj"]:
    from qutip import Qobj, data

    strengths = np.sqrt(rates + np.diag(dephasing))
    return [
        Qobj(data.one_element_csr(rates.shape, (target, source), strengths[target, source]), copy=False)
        for target, source in np.argwhere(strengths).tolist()
    ]


def superoperator(matrix: Any, size: int) -> "Qobj":
    from qutip import Qobj

    return Qobj(matrix, dims=[[[size], [size]]] * 2)
