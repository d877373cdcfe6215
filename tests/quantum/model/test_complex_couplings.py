import numpy as np
import pytest
import qutip
from quantum_support import apply, by_definition, mesolve, random_matrices, random_network, random_state
from scipy import linalg

import quantum_ext as q


def with_phases(network, seed=0):
    angles = np.random.default_rng(seed).normal(size=network.couplings.shape)
    return network.replace(couplings=network.couplings * np.exp(1j * (angles - angles.T)))


@pytest.mark.parametrize(("size", "density", "noise"), [(3, 1, 0.5), (5, 1, 0), (20, 0.5, 0.1), (130, 0.01, 0.1)])
def test_evolution_matches_qutip(size, density, noise):
    network = with_phases(random_network(1, size, density=density, rate=noise, dephasing=noise, hbar=2))
    state, times = random_state(2, size), [0.3, 1]
    expected = mesolve(by_definition(network), state, times)
    np.testing.assert_allclose(network.evolve(state, times), expected, atol=1e-8)
    np.testing.assert_allclose(network.populations(state, 1)[0], expected[1].diagonal().real, atol=1e-8)
    effect = random_matrices(3, size, size)
    assert np.vdot(network.propagate(effect, 1, adjoint=True), state) == pytest.approx(np.vdot(effect, expected[1]))


@pytest.mark.parametrize("size", [3, 12])
def test_a_complex_drive_matches_qutip(size):
    base, term = random_network(1, size), with_phases(random_network(2, size, density=1, rate=0, dephasing=0))
    expected = mesolve([by_definition(base), [by_definition(term), lambda t: np.sin(t)]], random_state(0, size), [1])
    found = q.Schedule([(1, q.Drive(base, [(np.sin, term)]))]).evolve(random_state(0, size), 1)
    np.testing.assert_allclose(found, expected, atol=1e-8)


def test_the_liouvillian_the_steady_state_and_the_distance():
    network = with_phases(random_network(4, 4, density=1))
    np.testing.assert_allclose(network.liouvillian(), by_definition(network).full(), atol=1e-12)
    np.testing.assert_allclose(network.steady_state(), qutip.steadystate(by_definition(network)).full(), atol=1e-8)
    closed = network.replace(rates=None, dephasing=None)
    other = closed.replace(couplings=closed.couplings.conj())
    channels = (each.qutip_channel(0.1) for each in (closed, other))
    assert q.diamond_distance(closed, other, 0.1) == pytest.approx(q.diamond_distance(*channels), abs=1e-6)


def test_complex_dark_states_are_kept():
    phases = np.exp(1j * np.arange(4) ** 2)
    trap = q.with_sink(q.Network(np.outer(phases, phases.conj()) * (1 - np.eye(4))), 1, 1)
    late = apply(linalg.expm(by_definition(trap).full() * 2000), random_state(0, 5))
    found = trap.steady_state(random_state(0, 5))
    np.testing.assert_allclose(found[:4, :4], late[:4, :4], atol=1e-8)


def test_the_gradient_has_both_parts_and_regrowth_restores_the_phases():
    network, task = with_phases(random_network(5, 4, density=1)), q.TransportTask(1)
    slope = q.task_gradient(network, task).couplings[0, 2]
    for direction, expected in ((1, slope.real), (1j, slope.imag)):
        step = np.zeros((4, 4), complex)
        step[0, 2] = 1e-4 * direction
        up, down = (network.replace(couplings=network.couplings + sign * (step + step.conj().T)) for sign in (1, -1))
        assert (task.success(up) - task.success(down)) / 2e-4 == pytest.approx(expected, abs=1e-6)
    assert q.regrow(q.prune(network, 3, time=1).network, 3, task).network == network
