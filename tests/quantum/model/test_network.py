"""What a network accepts, what it refuses, and how it converts."""

import copy
import pickle
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import qutip
from numpy.testing import assert_allclose, assert_array_equal
from quantum_support import TIGHT, by_definition, network_a, random_network, random_state
from scipy import sparse

from quantum_ext import Network, QuantumError, with_sink

X = np.array([[0, 1], [1, 0]])
PAIR = Network(X)


@pytest.mark.parametrize(
    "form", [np.ndarray.tolist, np.asfortranarray, sparse.csr_array, sparse.coo_matrix, qutip.Qobj]
)
def test_matrices_in_any_form(form):
    network, state = network_a(), random_state(0, 3)
    assert Network(form(network.couplings), form(network.rates), network.dephasing) == network
    assert_array_equal(network.evolve(form(state), [1]), network.evolve(state, [1]))
    assert_array_equal(network.propagate([form(state)], 1), network.propagate(state[None], 1))


@pytest.mark.parametrize("state", [1, np.int64(1), [0, 1], [0, 1j], [[0], [1]], qutip.basis(2, 1), qutip.fock_dm(2, 1)])
def test_states_in_any_form(state):
    assert_allclose(PAIR.populations(state, range(2)), [[0, 1], [np.sin(1) ** 2, np.cos(1) ** 2]], atol=1e-12)


def test_a_network_never_changes():
    couplings = X.astype(float)
    network = Network(couplings, dephasing=1)
    couplings[:] = 0
    assert network == Network(X, dephasing=[1, 1]) != network.replace(dephasing=2)
    for each in (network, pickle.loads(pickle.dumps(network)), copy.deepcopy(network)):
        assert each in {network}
        with pytest.raises(ValueError, match="read-only"):
            each.couplings[0, 1] = 2
        with pytest.raises(AttributeError):
            each.hbar = 2


def test_the_mask_acts_on_the_hamiltonian_alone():
    network = network_a().replace(mask=[[0, 1, 1], [1, 0, 0], [1, 0, 0]], energies=[1, 2, 3])
    assert_array_equal(network.hamiltonian, [[1, 1, 0], [1, 2, 0], [0, 0, 3]])
    assert network.couplings[1, 2] == 0.5 and network.rates[2, 1] == 0.2


def test_an_edge_hops_from_its_source_to_its_target():
    network = Network.from_edges([(0, 1), (1, 2, 3.0)], size=4, directed=True, coupling=2, rate=0.5, dephasing=0.1)
    adjacency = sparse.coo_array(([1, 3], ([0, 1], [1, 2])), shape=(4, 4))
    assert network == Network.from_adjacency(adjacency, coupling=2, rate=0.5, dephasing=0.1)
    assert_array_equal(network.couplings[1], [2, 0, 6, 0])
    assert_array_equal(network.rates, 0.5 * adjacency.toarray().T)
    assert network.replace(couplings=None).populations(0, 200)[0, 2] == pytest.approx(1)


@pytest.mark.parametrize("edges", [[(0, 1, -2), (1, 0, -2)], np.array([[0.0, 1.0, -2.0]]), [(1, 0, {"weight": -2})]])
def test_undirected_edges_in_any_form(edges):
    assert Network.from_edges(edges) == Network(-2 * X)


def test_qutip_conversions_describe_the_same_network():
    network, state = random_network(0, 5, hbar=0.7), qutip.Qobj(random_state(0, 5))
    expected = by_definition(network)
    assert_allclose(network.liouvillian(), expected.full(), atol=1e-14)
    assert network.qutip_liouvillian() == expected
    result = qutip.mesolve(network.qutip_hamiltonian(), state, [0, 1], network.qutip_jump_operators(), options=TIGHT)
    assert_allclose(result.final_state.full(), network.evolve(state, 1)[0], atol=1e-9)
    channel = network.qutip_channel(1)
    assert channel.iscptp
    assert_allclose(channel(state).full(), result.final_state.full(), atol=1e-9)


def test_evolving_imports_neither_qutip_nor_torch():
    code = "import sys, quantum_ext as q; q.Network(dephasing=[1, 2]).evolve(0, 1); print(*sys.modules)"
    assert not {"qutip", "torch"} & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Network(), "needs an array"),
        (lambda: Network(rates=[[0, 1], [-0.1, 0]]), r"rates\[1, 0\] is -0.1; it must not be negative"),
        (lambda: Network(rates=[[-1, 1], [1, -1]]), r"rates\[0, 0\] is -1, but the diagonal must be 0"),
        (lambda: Network([[0, 1], [2, 0]]), r"symmetric, but couplings\[0, 1\] is 1 and couplings\[1, 0\] is 2"),
        (lambda: Network([[0, 1e-30], [2e-30, 0]]), "symmetric"),
        (lambda: Network([[0, np.nan], [np.nan, 0]]), r"couplings\[0, 1\] is nan"),
        (lambda: Network([[0, 1j], [1j, 0]]), r"must be Hermitian, but couplings\[0, 1\]"),
        (lambda: Network([[3, 1], [1, 0]]), r"couplings\[0, 0\] is 3.*energies"),
        (lambda: Network([[0, 1], [1]]), "rows of equal length"),
        (lambda: Network([["0", "1"], ["1", "0"]]), "must be numbers"),
        (lambda: Network(X, np.zeros((3, 3))), r"rates must be a 2 x 2 matrix, but has shape \(3, 3\)"),
        (lambda: Network(X, dephasing=[1, -1]), r"dephasing\[1\] is -1"),
        (lambda: Network(X, dephasing=[1]), "one for each of 2 nodes"),
        (lambda: Network(X, energies=[0, np.inf]), r"energies\[1\] is inf"),
        (lambda: Network(X, mask=X / 2), r"mask\[0, 1\] is 0.5"),
        (lambda: Network(X, mask=np.triu(X)), r"mask must be symmetric"),
        (lambda: Network(X, mask=np.ones((2, 2))), r"mask\[0, 0\] is 1"),
        (lambda: Network(X, hbar=0), "hbar is 0"),
        (lambda: Network.from_adjacency(-X, rate=1), r"adjacency\[0, 1\] is -1"),
        (lambda: Network.from_adjacency(np.eye(2)), r"adjacency\[0, 0\] is 1"),
        (lambda: Network.from_edges([]), "at least one edge"),
        (lambda: Network.from_edges([(0, 1), (1, 0, 2)]), r"edges\[1\] .* weight 2, but an earlier one gave it 1"),
        (lambda: Network.from_edges([(0, 0)]), "joins node 0 to itself"),
        (lambda: Network.from_edges([(0, -1)]), "numbered from 0"),
        (lambda: Network.from_edges([(0, 1.5)]), "numbered from 0"),
        (lambda: Network.from_edges([(0, 2)], size=2), "numbered 0 to 1"),
        (lambda: Network.from_edges([("a", "b")]), r"edges\[0\] is \('a', 'b'\)"),
        (lambda: Network.from_edges([(0, 1, np.nan)]), r"weight of edges\[0\] is nan"),
        (lambda: PAIR.evolve(0, [0, 2, 1]), r"sorted, but times\[2\] is 1, after 2"),
        (lambda: PAIR.evolve(0, [-1, 1]), r"times\[0\] is -1"),
        (lambda: PAIR.evolve(0, [0, np.nan]), r"times\[1\] is nan"),
        (lambda: PAIR.evolve(0, []), "at least one"),
        (lambda: PAIR.evolve(2, 1), "numbered 0 to 1"),
        (lambda: PAIR.evolve([0.5, 0.5], 1), "squares sum to 0.5.*diagonal matrix"),
        (lambda: PAIR.evolve([1, 0, 0], 1), "3 amplitudes"),
        (lambda: PAIR.evolve(np.eye(2), 1), "trace is 2"),
        (lambda: PAIR.evolve(np.diag([1.5, -0.5]), 1), r"population state\[1, 1\] is -0.5"),
        (lambda: PAIR.evolve([[0.5, 0.6], [0.6, 0.5]], 1), r"state\[0, 1\] is 0.6, more than"),
        (lambda: PAIR.evolve([[0.5, 0.1j], [0.1j, 0.5]], 1), r"Hermitian, but state\[0, 1\]"),
        (lambda: network_a().evolve((2 * np.eye(3) - 1) / 3, 1), "eigenvalue -0.333"),
        (lambda: PAIR.propagate(np.eye(3), 1), r"shape \(\.\.\., 2, 2\)"),
        (lambda: PAIR.channel(-1), "time is -1"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(QuantumError, match=message):
        build()


@pytest.mark.parametrize(
    ("ask", "alternative"),
    [
        (lambda network: network.evolve(0, np.arange(10**4)), "populations"),
        (lambda network: network.channel(1), "propagate"),
        (lambda network: network.liouvillian(), "qutip_liouvillian"),
        (lambda network: network.propagate(np.eye(200), np.arange(10**4)), "fewer matrices"),
        (lambda network: Network(sparse.coo_array((10**6, 10**6))), "1,000,000 nodes"),
        (lambda network: Network.from_edges([(0, 10**9)]), "without gaps"),
    ],
)
def test_what_cannot_fit_is_refused_with_an_alternative(ask, alternative, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**30))
    with pytest.raises(QuantumError, match=f"(?=.*1.0 GiB is free).*{alternative}"):
        ask(random_network(0, 200))


def test_one_node_converts_to_qutip():
    network = Network(dephasing=[4])
    converted = [*network.qutip_jump_operators(), network.qutip_liouvillian(), network.qutip_channel(1)]
    assert [each.full().item() for each in converted] == [2, 0, 1]


def test_a_sink_does_not_mask_couplings_given_later():
    couplings = network_a().couplings
    assert_array_equal(with_sink(PAIR, 1, 1).replace(couplings=couplings).hamiltonian, couplings)
