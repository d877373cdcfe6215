"""Evolution without dissipation, in the Hamiltonian's eigenbasis: the cost does not depend on the time."""

import numpy as np

from .generators import MULTIPLY_ADD_COST
from .real_form import CHUNK, fold, unfold


def cost(size: int, states: np.ndarray, out: np.ndarray) -> float:
    eigenbasis = 100 * size**2 + 0.15 * size**3
    if _amplitudes(states, size) is not None:
        return eigenbasis
    return eigenbasis + out.shape[0] * out.shape[1] * (3 * size**2 + 2 * MULTIPLY_ADD_COST * size**3)


def advance(hamiltonian: np.ndarray, states: np.ndarray, times: np.ndarray, out: np.ndarray) -> np.ndarray:
    size = len(hamiltonian)
    energies, basis = np.linalg.eigh(hamiltonian)
    phases = np.exp(np.multiply.outer(times, -1j * energies))
    if np.iscomplexobj(basis):
        return _in_complex_basis(basis, phases, states, out)
    whole = out.shape[2] == size**2
    if (amplitudes := _amplitudes(states, size)) is not None:
        turned = phases * (amplitudes.real @ basis + 1j * (amplitudes.imag @ basis))
        real, imag = turned.real.copy() @ basis.T, turned.imag.copy() @ basis.T
        columns, rows = np.stack([real + imag, imag - real], 2), np.stack([real, imag], 1)
        if whole:
            np.matmul(columns, rows, out=out[0].reshape(-1, size, size))
        else:
            out[0] = real**2 + imag**2
        return (columns[-1] @ rows[-1]).reshape(1, -1)

    rotated = basis.T @ states.reshape(-1, size, size) @ basis
    step = max(1, CHUNK // states.size)
    for start in range(0, len(times), step):
        due = slice(start, start + step)
        turned = np.empty((len(states), len(times[due]), size**2))
        scale_coherences(rotated, phases[due], turned)
        halfway = basis @ turned.reshape(len(states), -1, size, size)
        out[:, due] = (halfway @ basis.T).reshape(turned.shape) if whole else np.vecdot(halfway, basis)
    return (halfway[:, -1] @ basis.T).reshape(states.shape)


def _in_complex_basis(basis: np.ndarray, phases: np.ndarray, states: np.ndarray, out: np.ndarray) -> np.ndarray:
    size, inverse = len(basis), basis.conj().T
    matrices = np.empty((len(states), size, size), complex)
    unfold(states.reshape(matrices.shape), matrices)
    rotated = inverse @ matrices @ basis
    read = slice(None, None, 1 if out.shape[2] == size**2 else size + 1)
    for index, row in enumerate(phases):
        states = fold(basis @ (rotated * np.outer(row, row.conj())) @ inverse).reshape(states.shape)
        out[:, index] = states[:, read]
    return states


def scale_coherences(states: np.ndarray, factors: np.ndarray, out: np.ndarray) -> None:
    """Multiply entry (i, j) of each state by f_i conj(f_j), for each row f of `factors`."""
    # The real form of F * rho is Re(F) * S + Im(F) * S^T.
    mirrored, step = states.mT.copy(), max(1, CHUNK // states.size)
    for start in range(0, len(factors), step):
        rows = factors[start : start + step]
        outer = rows[:, :, None] * rows[:, None].conj()
        scaled = outer.real * states[:, None] + outer.imag * mirrored[:, None]
        out[:, start : start + step] = scaled.reshape(len(states), len(rows), -1)


def _amplitudes(states: np.ndarray, size: int) -> np.ndarray | None:
    """The vector of a lone pure state."""
    state = states[0].reshape(size, size)
    node = state.diagonal().argmax()
    if len(states) > 1 or state[node, node] <= 0:
        return None
    column, row = state[:, node], state[node]
    real, imag = np.array([column + row, column - row]) / (2 * np.sqrt(state[node, node]))
    rest = np.array([real + imag, imag - real]).T @ np.array([real, imag]) - state
    return real + 1j * imag if np.linalg.norm(rest) <= 1e-13 * np.linalg.norm(state) else None
