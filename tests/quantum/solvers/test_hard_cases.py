"""Cases that have troubled users of other solvers."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from quantum_support import apply, by_definition, network_a, random_matrices, random_network, random_state
from scipy import linalg

from quantum_ext import Network, QuantumError
from quantum_ext.solvers import squaring

X = np.array([[0, 1], [1, 0]])


def in_many_digits(network, time):
    """The state that starts on node 0, from the jump operators in 40 digits."""
    with mpmath.workdps(40):
        exact = np.vectorize(mpmath.mpf)
        eye, hamiltonian = np.eye(network.size), exact(network.hamiltonian)
        generator = -1j * (np.kron(hamiltonian, eye) - np.kron(eye, hamiltonian))
        for (i, j), rate in np.ndenumerate(network.rates + np.diag(network.dephasing)):
            jump, loss = np.outer(eye[i], eye[j]), np.diag(eye[j])
            generator += (np.kron(jump, jump) - (np.kron(loss, eye) + np.kron(eye, loss)) / 2) * mpmath.mpf(rate)
        column = mpmath.expm(mpmath.matrix(generator.tolist()) * time)[:, 0]
        return np.array(list(column), complex).reshape(eye.shape)


def test_the_state_is_given_at_time_zero_whatever_the_first_output():
    network = network_a()
    whole = network.evolve(0, [0, 1, 2])
    assert_allclose(whole[0], np.diag([1, 0, 0]), atol=1e-15)
    assert_allclose(network.evolve(0, [1, 2]), whole[1:], atol=1e-12)
    assert_allclose(network.evolve(0, 2)[0, 0, 0], 0.214385589, atol=1e-9)


@pytest.mark.parametrize("size", [1, 3, 20])
@pytest.mark.parametrize("times", [0, [0], [0, 0], [1e-300], [1e-14], [0] * 300 + [1e-13]])
def test_no_time_changes_nothing(size, times):
    state = random_state(0, size)
    states = random_network(0, size).evolve(state, times)
    assert_allclose(states, np.broadcast_to(state, (np.size(times), size, size)), atol=1e-11)


@pytest.mark.parametrize("fast", [1e6, 1e9])
@pytest.mark.parametrize("where", ["one way", "both ways", "dephasing"])
@pytest.mark.parametrize("time", [1e-6, 5])
def test_rates_a_million_apart_and_more(where, fast, time):
    rates, dephasing = network_a().rates.copy(), [0.1, fast if where == "dephasing" else 0.2, 0.3]
    if where != "dephasing":
        rates[1, 0], rates[0, 1] = fast, fast * (where == "both ways")
    network = network_a().replace(rates=rates, dephasing=dephasing)
    assert_allclose(network.evolve(0, time)[0], in_many_digits(network, time), atol=1e-8, rtol=0)


def test_slow_rates_over_a_long_time():
    network = network_a().replace(rates=network_a().rates * 1e-6, dephasing=1e-6)
    assert_allclose(network.evolve(0, 1e6)[0], in_many_digits(network, 1e6), atol=1e-8, rtol=0)


def test_the_series_handles_a_million_too(monkeypatch):
    rates = network_a().rates.copy()
    rates[2, 1] = 1e6
    network = network_a().replace(rates=rates)
    monkeypatch.setattr(squaring, "cost", lambda *_: 1e13)
    expected = [in_many_digits(network, time) for time in (1e-6, 3)]
    assert_allclose(network.evolve(0, [1e-6, 3]), expected, atol=1e-8, rtol=0)


@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize("size", [2, 7, 70])
def test_no_dissipation_for_a_long_time(size, rank):
    network, state = random_network(4, size, density=1, rate=0, dephasing=0), random_state(1, size, rank)
    times = [0.3, 1e4]
    unitaries = np.array([linalg.expm(-1j * time * network.hamiltonian) for time in times])
    expected = unitaries @ state @ unitaries.conj().mT
    assert_allclose(network.evolve(state, times), expected, atol=1e-9)
    assert_allclose(network.populations(state, times), expected.diagonal(0, 1, 2).real, atol=1e-9)
    assert_allclose(network.propagate(expected[1], 1e4, adjoint=True), state, atol=1e-9)


def test_a_common_energy_changes_nothing():
    assert_allclose(network_a().replace(energies=1e12).evolve(0, 2), network_a().evolve(0, 2), atol=1e-12)


@pytest.mark.parametrize("size", [3, 40])
def test_a_disconnected_graph_keeps_each_part_to_itself(size):
    parts = [random_network(seed, size) for seed in (1, 2)]
    network = Network(
        *(linalg.block_diag(*(getattr(part, name) for part in parts), 0) for name in ("couplings", "rates")),
        [*parts[0].dephasing, *parts[1].dephasing, 0],
        energies=[*parts[0].energies, *parts[1].energies, 0],
    )
    start = np.zeros(network.size)
    start[[0, -1]] = 0.5**0.5
    (state,) = network.evolve(start, 3)
    assert_allclose(state[:size, :size], parts[0].evolve(0, 3)[0] / 2, atol=1e-10)
    assert not state[size:-1].any()
    assert state[-1, -1] == pytest.approx(0.5, abs=1e-10)


@pytest.mark.parametrize("size", [3, 16])
def test_unnormalised_branches_keep_their_weights(size):
    network, state = random_network(5, size), random_state(2, size)
    weights = np.array([0, 1e-200, 1e-12, 0.3, 1e200])
    branches = network.propagate(weights[:, None, None] * state, 2)
    expected = apply(linalg.expm(2 * by_definition(network).full()), state)
    assert not branches[0].any()
    assert_allclose(branches[1:] / weights[1:, None, None], [expected] * 4, atol=1e-9)
    assert network.propagate(np.empty((0, size, size)), 2).shape == (0, size, size)


@pytest.mark.parametrize("unit", [1e-34, 1e15])
@pytest.mark.parametrize("size", [3, 16])
def test_units_do_not_matter(size, unit):
    network, matrix = random_network(6, size), random_matrices(0, size, size)
    rescaled = Network(
        network.couplings, network.rates * unit, network.dephasing * unit, energies=network.energies, hbar=1 / unit
    )
    assert_allclose(rescaled.propagate(matrix, 2 / unit), network.propagate(matrix, 2), atol=1e-8)


def test_a_very_late_time_gives_the_steady_state():
    assert_allclose(network_a().evolve(0, 1e15)[0], network_a().steady_state(), atol=1e-10)


@pytest.mark.parametrize("time", [*np.geomspace(1e9, 1e15, 13), 1e300])
def test_a_phase_that_double_precision_cannot_hold_is_refused(time):
    with pytest.raises(QuantumError, match="too long for double precision"):
        Network(X * np.pi).evolve(0, time)


@pytest.mark.parametrize("time", np.geomspace(1e10, 1e20, 11))
def test_so_is_one_in_a_corner_that_dissipation_never_reaches(time):
    with pytest.raises(QuantumError, match="too long for double precision"):
        Network(linalg.block_diag(X * np.pi, 0), dephasing=[0, 0, 1]).evolve(0, time)


def test_a_solve_of_days_is_refused():
    with pytest.raises(QuantumError, match=r"more than a day.*steady_state"):
        random_network(0, 300).populations(0, 1e9)
