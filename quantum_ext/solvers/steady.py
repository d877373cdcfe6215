"""The steady state, from the chain of nodes on which successive jumps land.

A jump, dephasing included, leaves the walker on a node, so where it lands next is a Markov chain. The steady state is
that chain's stationary mixture of the states between jumps, and there is one for each closed class. Besides those,
an eigenvector of H that avoids every node with jumps is dark: it never decays.
"""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from quantum_ext.errors import QuantumError

from .between_jumps import DARK_AMPLITUDE, EQUAL_ENERGY, Part

ROUGH_ERROR = 1e-9


def solve(hamiltonian: np.ndarray, rates: np.ndarray, dephasing: np.ndarray, start: np.ndarray | None) -> np.ndarray:
    size, jumps = len(hamiltonian), rates + np.diag(dephasing)
    jump_rates = jumps.sum(0)
    count, labels = csgraph.connected_components(sparse.csr_array(hamiltonian != 0), directed=False)
    parts = [Part(np.flatnonzero(labels == label), hamiltonian, jump_rates) for label in range(count)]
    chain, waits = _landings(parts, jumps, rough=True)
    if not _is_accurate(parts, jumps, chain, waits):
        chain, _ = _landings(parts, jumps, rough=False)
    classes = _closed_classes(chain, np.flatnonzero(jumps.any(1)))
    dark_count = sum(part.dark.shape[1] for part in parts)

    if start is None:
        if len(classes) + dark_count > 1:
            raise _several(classes, dark_count)
        start = np.eye(size, dtype=complex) / size
    visits, arrivals = _until_absorbed(chain, classes, jumps @ _dwell(parts, start).diagonal().real)
    state = _trapped(parts, hamiltonian, start + np.diag(visits))
    for members in classes:
        landed = np.zeros(size)
        landed[members] = _stationary(chain[np.ix_(members, members)])
        mixture = _dwell(parts, np.diag(landed))
        state += mixture * (arrivals[members].sum() / mixture.trace().real)
    return state / state.trace().real


def _several(classes: list[np.ndarray], dark_count: int) -> QuantumError:
    causes = [f"the walker cannot leave the nodes linked with node {members[0]}" for members in classes[:2]]
    if dark_count:
        causes.append(f"{dark_count} of the Hamiltonian's eigenstates never {'decay' if dark_count > 1 else 'decays'}")
    return QuantumError(
        f"The network has more than one steady state ({', and '.join(causes)}); "
        "steady_state(state) gives the one that a state approaches."
    )


def _dwell(parts: list[Part], state: np.ndarray) -> np.ndarray:
    total = np.zeros(state.shape, complex)
    for part in parts:
        total[part.block] = part.dwell(state[part.block])
    return total


def _landings(parts: list[Part], jumps: np.ndarray, *, rough: bool) -> tuple[np.ndarray, np.ndarray]:
    """The chance that after landing on j the walker next lands on i, with a last node for never; and each wait."""
    size, is_target = len(jumps), jumps.sum(1) > 0
    chain, waits = np.zeros((size + 1, size + 1)), np.zeros(size)
    for part in parts:
        indices = np.flatnonzero(is_target[part.nodes])
        nodes = part.nodes[indices]
        stays = np.reshape([part.stays(index, rough=rough) for index in indices.tolist()], (-1, len(part.nodes)))
        chain[:size, nodes] = jumps[:, part.nodes] @ stays.T
        never = np.square(np.abs(part.dark[indices])).sum(1)
        chain[size, nodes], waits[nodes] = never * (never > DARK_AMPLITUDE**2), stays.sum(1)
    return chain, waits


def _is_accurate(parts: list[Part], jumps: np.ndarray, chain: np.ndarray, waits: np.ndarray) -> bool:
    """Whether a rough chain mixes fast enough that its error, measured on a random vector, does not matter."""
    if not (waits > 0).any():
        return False
    size, targets = len(jumps), np.flatnonzero(jumps.any(1))
    probe = np.zeros(size)
    probe[targets] = np.random.default_rng(0).normal(size=len(targets))
    error = chain[:size, :size] @ probe - jumps @ _dwell(parts, np.diag(probe)).diagonal().real + 1e-16 * probe
    mixing = np.eye(len(targets)) - chain[np.ix_(targets, targets)] + (0 if chain[size].any() else 1 / len(targets))
    left, gaps, _ = np.linalg.svd(mixing)
    effect = np.linalg.norm(error[targets] @ left / gaps.clip(min=1e-100)) * np.sqrt(len(targets))
    return bool(effect * waits.max() < ROUGH_ERROR * waits[waits > 0].min())


def _closed_classes(chain: np.ndarray, targets: np.ndarray) -> list[np.ndarray]:
    _, labels = csgraph.connected_components(sparse.csr_array(chain), connection="strong")
    to, source = chain.nonzero()
    closed = np.setdiff1d(labels[targets], labels[source[labels[to] != labels[source]]])
    return sorted((np.flatnonzero(labels == label) for label in closed), key=min)


def _eliminate(chain: np.ndarray, kept: int) -> np.ndarray:
    """Take all but the first `kept` nodes out of the chain, last first, and return each one's chance of moving on.

    Nothing is subtracted (the method of Grassmann, Taksar and Heyman), so chances of any size keep their digits.
    """
    leaving = np.ones(len(chain))
    for node in range(len(chain) - 1, kept - 1, -1):
        leaving[node] = chain[:node, node].sum()
        chain[:node, node] /= leaving[node]
        reached = np.flatnonzero(chain[:node, node])
        chain[reached, :node] += np.outer(chain[reached, node], chain[node, :node])
    return leaving


def _stationary(chain: np.ndarray) -> np.ndarray:
    leaving, weights = _eliminate(chain, 1), np.ones(len(chain))
    for node in range(1, len(chain)):
        weights[node] = chain[node, :node] @ weights[:node] / leaving[node]
        weights[: node + 1] /= max(weights[node], 1)
    return weights


def _until_absorbed(chain: np.ndarray, classes: list[np.ndarray], first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From the first landing's distribution: the visits to each passing node, and where a closed class is entered."""
    size = len(first)
    passing = np.setdiff1d(np.flatnonzero(chain.any(0)), np.concatenate([[size], *classes]))
    order = np.concatenate([np.setdiff1d(np.arange(size + 1), passing), passing])
    kept, ordered, inflow = size + 1 - len(passing), chain[np.ix_(order, order)], np.append(first, 0)[order]
    leaving = _eliminate(ordered, kept)
    for node in range(size, kept - 1, -1):
        inflow[:node] += ordered[:node, node] * inflow[node]
    visits = np.zeros(size + 1)
    for node in range(kept, size + 1):
        visits[node] = (inflow[node] + ordered[node, :node] @ visits[:node]) / leaving[node]
    restore = order.argsort()[:size]
    return visits[restore], inflow[restore]


def _trapped(parts: list[Part], hamiltonian: np.ndarray, state: np.ndarray) -> np.ndarray:
    """The average over time of the dark part of `state`: its blocks of equal energy."""
    columns = [np.zeros((len(state), part.dark.shape[1]), hamiltonian.dtype) for part in parts]
    for embedded, part in zip(columns, parts, strict=True):
        embedded[part.nodes] = part.dark
    dark = np.hstack(columns)
    centred = hamiltonian - np.median(hamiltonian.diagonal().real) * np.eye(len(state))
    energies = (dark.conj() * (centred @ dark)).sum(0).real
    equal = np.abs(np.subtract.outer(energies, energies)) <= EQUAL_ENERGY * np.abs(centred).sum(0).max()
    return dark @ (equal * (dark.conj().T @ state @ dark)) @ dark.conj().T
