"""The diamond norm of a map that keeps matrices Hermitian, between certified bounds.

With J the Choi matrix, the norm is the largest f(rho) = ||(R^+ (x) I) J (R (x) I)||_1 over states rho = R R^+. The
function f is concave and of degree one, so at any rho of full rank its gradient G gives both bounds:
Tr(rho G) <= norm <= the largest eigenvalue of G. A primal-dual Newton method closes that gap. It moves the d^2
unknowns of rho, where the usual semidefinite program has d^4.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from quantum_ext.errors import QuantumError

# The gap between the bounds, as a fraction of the norm: the target, and the most that rounding may leave.
TARGET_GAP = 1e-9
MAX_GAP = 1e-7
MAX_STEPS = 80
# Time grows as the sixth power of the size.
MAX_SIZE = 32


class NormBounds(NamedTuple):
    lower: float
    upper: float


def choi(superoperator: np.ndarray) -> np.ndarray:
    """The Choi matrix, input before output, of a superoperator on stacked columns."""
    size = round(len(superoperator) ** 0.5)
    return superoperator.reshape((size,) * 4).transpose(3, 1, 2, 0).reshape(superoperator.shape)


def diamond_norm(chois: Sequence[np.ndarray], size: int) -> NormBounds:
    """The norm of the map on `size` levels whose output has one diagonal block for each Choi matrix."""
    scale = max(np.abs(block).max() for block in chois)
    if not scale:
        return NormBounds(0.0, 0.0)
    blocks = [_on_used_outputs(_hermitian(block) / scale, size) for block in chois if block.any()]
    point = _Point(blocks, np.eye(size) / np.sqrt(size))
    lower, upper = point.value, point.ceiling
    # The dual slack, like every step, is held in the frame in which rho is the identity.
    slack = np.eye(size) * (upper - lower) / size
    fraction = 0.1
    for _ in range(MAX_STEPS):
        if upper - lower <= TARGET_GAP * upper:
            break
        barrier = max(fraction * slack.trace().real, 0.2 * TARGET_GAP * upper) / size
        point, slack, length = _advance(point, slack, barrier)
        lower, upper = max(lower, point.value), min(upper, point.ceiling)
        is_centred = point.ceiling - point.value < 3 * slack.trace().real
        fraction = (0.03 if length > 0.9 else 0.2) if is_centred else 0.7
    if upper - lower > MAX_GAP * upper:
        raise QuantumError(
            f"The diamond norm lies between {scale * lower:.9g} and {scale * upper:.9g}, and rounding keeps those "
            "bounds apart: use the upper one."
        )
    return NormBounds(float(scale * min(lower, upper)), float(scale * upper))


def _hermitian(matrix: np.ndarray) -> np.ndarray:
    """Nothing holds back the other part of a step, so it would grow from rounding."""
    return (matrix + matrix.conj().T) / 2


def _on_used_outputs(block: np.ndarray, size: int) -> np.ndarray:
    """A projector's branch reaches few of the output's dimensions, and the cost is cubic in their number."""
    tensor = block.reshape((size,) * 4)
    _, singular, basis = np.linalg.svd(np.linalg.qr(tensor.reshape(-1, size), "r"))
    basis = basis[singular >= 1e-14 * singular[0]]
    if len(basis) == size:
        return block
    return np.einsum("po,aobq->apbq", basis, tensor @ basis.conj().T).reshape(size * len(basis), -1)


class _Spectrum:
    """One block's output at rho, split into its positive and negative parts."""

    def __init__(self, block: np.ndarray, root: np.ndarray) -> None:
        size = len(root)
        half = (root.conj().T @ block.reshape(size, -1)).reshape(block.shape)
        output = (root.conj().T @ half.conj().T.reshape(size, -1)).reshape(block.shape)
        values, vectors = np.linalg.eigh(output)
        weighted = (vectors * np.sqrt(np.abs(values))).reshape(size, -1)
        self.gradient = _hermitian(weighted @ weighted.conj().T)
        noise = 1e-14 * np.abs(values).max()
        above, below = values > noise, values < -noise
        self.positive, self.negative = np.ascontiguousarray(vectors[:, above]), np.ascontiguousarray(vectors[:, below])
        self.positive_adjoint, self.negative_conjugate = self.positive.conj().T, self.negative.conj().reshape(size, -1)
        # Only pairs of opposite sign bend the trace norm.
        self.weights = 2 / (1 / values[above, None] - 1 / values[below])

    def curvature(self, step: np.ndarray) -> np.ndarray:
        """Minus the Hessian of f, applied to `step`."""
        size = len(step)
        moved = (step @ self.negative.reshape(size, -1)).reshape(self.negative.shape)
        back = self.positive @ (self.weights * (self.positive_adjoint @ moved))
        half = back.reshape(size, -1) @ self.negative_conjugate.T
        return half + half.conj().T

    def curvature_diagonal(self) -> np.ndarray:
        """Roughly the diagonal of `curvature`."""
        size = len(self.gradient)
        paired = np.abs(self.positive) ** 2 @ self.weights
        half = paired.reshape(size, -1) @ (np.abs(self.negative_conjugate) ** 2).T
        return half + half.T


class _Point:
    """A state rho = R R^+, where R has orthogonal columns, so that R^+ R is the diagonal of its `populations`."""

    def __init__(self, blocks: list[np.ndarray], root: np.ndarray) -> None:
        self.blocks, self.root = blocks, root
        self.populations = (np.abs(root) ** 2).sum(0)
        self.spectra = [_Spectrum(block, root) for block in blocks]
        self.gradient = np.sum([spectrum.gradient for spectrum in self.spectra], axis=0)
        self.value = self.gradient.trace().real
        self.ceiling = np.linalg.eigvalsh(self.gradient / np.sqrt(np.outer(self.populations, self.populations)))[-1]

    def merit(self, barrier: float) -> float:
        return self.value + barrier * np.log(self.populations).sum()


def _advance(point: _Point, slack: np.ndarray, barrier: float) -> tuple[_Point, np.ndarray, float]:
    """One damped step towards the maximum of f + barrier * log det rho, and its length."""
    identity = np.eye(len(slack))
    step = _newton_step(point, slack, barrier)
    slack_step = barrier * identity - slack - _hermitian(slack @ step)
    values, vectors = np.linalg.eigh(step)
    length = _inside(values[0])
    dual_length = _inside(linalg.eigh(slack_step, slack, eigvals_only=True, check_finite=False)[0])
    floor = point.merit(barrier) - 1e-13 * point.value
    while True:
        factor = vectors * np.sqrt(1 + length * values)
        left, singular, right = np.linalg.svd(point.root @ factor)
        norm = np.linalg.norm(singular)
        moved = _Point(point.blocks, left * (singular / norm))
        if moved.merit(barrier) >= floor or length < 1e-3:
            break
        length /= 2
    frame = factor @ right.conj().T / norm
    return moved, _hermitian(frame.conj().T @ (slack + dual_length * slack_step) @ frame), min(length, dual_length)


def _inside(lowest: float) -> float:
    """The longest step, up to 1, that keeps I + step positive with room to spare."""
    return 0.98 / max(-lowest, 0.98)


def _newton_step(point: _Point, slack: np.ndarray, barrier: float) -> np.ndarray:
    """By conjugate gradients, among the steps that keep the trace."""
    size, populations = len(slack), np.diag(point.populations)
    own = slack.diagonal().real
    diagonal = sum(spectrum.curvature_diagonal() for spectrum in point.spectra) + (own[:, None] + own) / 2
    normal = populations / diagonal
    normal /= np.vdot(normal, populations)

    def projected(residual: np.ndarray) -> np.ndarray:
        return residual - np.vdot(normal, residual).real * populations

    residual = projected(point.gradient + barrier * np.eye(size))
    step, direction = np.zeros_like(residual), residual / diagonal
    energy = np.vdot(residual, direction).real
    for _ in range(4 * size * size):
        if np.linalg.norm(residual) <= 0.3 * barrier:
            break
        bent = sum(spectrum.curvature(direction) for spectrum in point.spectra) + _hermitian(slack @ direction)
        length = energy / np.vdot(direction, bent).real
        step += length * direction
        residual = projected(residual - length * bent)
        scaled = residual / diagonal
        energy, before = np.vdot(residual, scaled).real, energy
        direction = scaled + energy / before * direction
    return step
