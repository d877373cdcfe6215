import numpy as np
import pytest
import qutip
from quantum_support import random_network, random_state

from quantum_ext import (
    Calibration,
    ConversionTask,
    EffectTask,
    Experiment,
    Instrument,
    Interval,
    Network,
    PhaseTask,
    QuantumError,
    Schedule,
    TransportTask,
    conversion_contrast,
    phase_success,
    qubit,
    task_gradient,
    with_sink,
)


@pytest.mark.parametrize(
    ("gamma", "time", "contrast"),
    [(0.4, 1, 0.346939931), (0.4, 4, -0.160866850), (2, 1, 0.183939721), (3, 1, 0.136304469)],
)
def test_conversion_reference_values(gamma, time, contrast):
    assert conversion_contrast(omega=1, gamma=gamma, time=time) == pytest.approx(contrast, abs=1e-9)
    assert ConversionTask(time).contrast(qubit(omega=1, gamma=gamma)) == pytest.approx(contrast, abs=1e-9)


def test_other_reference_values():
    assert PhaseTask(1).success(qubit(gamma=0.5)) == pytest.approx(0.803265330, abs=1e-9)
    assert PhaseTask(0.3).success(Network(energies=[1, -1])) == pytest.approx(0.912667807, abs=1e-9)
    assert Calibration(0.01, 0.01, 0.01, 0.05).bound(2000) == pytest.approx(0.102946941, abs=1e-9)


@pytest.mark.parametrize("omega", [0, 1, -1, 30])
@pytest.mark.parametrize("gamma", [0, 0.4, 2 - 1e-12, 2, 2 + 1e-12, 2.001, 60, 1e5])
def test_the_closed_forms_agree_with_the_solver(omega, gamma):
    network, times = qubit(omega=omega, gamma=gamma), [0, 1e-6, 0.3, 4, 100]
    contrasts = [conversion_contrast(omega=omega, gamma=gamma, time=time) for time in times]
    successes = [phase_success(gamma=gamma, time=time) for time in times]
    np.testing.assert_allclose(ConversionTask(1).curve(network, times) - 0.5, contrasts, atol=1e-9)
    np.testing.assert_allclose(PhaseTask(1).curve(network, times), successes, atol=1e-9)


@pytest.mark.parametrize(
    ("kind", "phase", "basis"), [(PhaseTask, 1, [[1, 1], [1, -1]]), (ConversionTask, 1j, np.eye(2))]
)
def test_a_classification_is_its_experiment(kind, phase, basis):
    network, nodes = random_network(3, 4), np.eye(4)[[3, 1]]
    effects = {label: np.outer(v := row @ nodes, v) / (v @ v) for label, row in enumerate(basis)}
    steps = [Interval(network, 0.8), Instrument.measuring(effects, failure="elsewhere")]

    def answers(label, state):
        law = Experiment(state, steps).probabilities()
        return law[label,] + law["elsewhere",] / 2

    states = [np.array([1, sign * phase]) @ nodes / np.sqrt(2) for sign in (1, -1)]
    task, arms = kind(0.8, (3, 1)), (answers(0, states[0]), answers(0, nodes.T @ nodes / 2))
    assert task.success(network) == pytest.approx((answers(0, states[0]) + answers(1, states[1])) / 2)
    assert task.arms(network) == pytest.approx(arms)
    assert task.contrast(network) == pytest.approx(arms[0] - arms[1])


def test_transport_is_what_flows_into_the_sink():
    network, times = random_network(0, 4), np.linspace(0, 3, 601)
    drained = with_sink(network, 2, 0.7)
    solved = qutip.mesolve(
        drained.qutip_hamiltonian(),
        qutip.fock_dm(5, 1),
        times,
        drained.qutip_jump_operators(),
        e_ops=qutip.fock_dm(5, 2),
    )
    assert TransportTask(3, source=1).success(drained) == pytest.approx(
        0.7 * np.trapezoid(solved.expect[0], times), abs=1e-5
    )
    assert TransportTask(3).success(with_sink(qubit(), 0, 0.7)) == pytest.approx(1 - np.exp(-2.1))


def test_a_curve_in_several_parts_is_the_populations():
    network, times = Network.from_adjacency(np.eye(64, k=1), dephasing=0.1), np.linspace(0, 4, 1500)
    for dynamics in (network, Schedule([(1, network.replace(dephasing=1)), (3, network)])):
        curve = EffectTask(4, 0, np.diag(np.eye(64)[3])).curve(dynamics, times)
        np.testing.assert_allclose(curve, dynamics.populations(0, times)[:, 3], atol=1e-9)


@pytest.mark.parametrize(("seed", "time", "stiffness"), [(0, 1, 1), (1, 25, 1), (2, 2, 1e6), (3, 0, 1)])
def test_the_gradient_is_the_slope_of_the_success(seed, time, stiffness):
    random, hollow = np.random.default_rng(seed), 1 - np.eye(4)
    network = random_network(seed, 4).replace(
        mask=None, rates=0.05 * hollow, dephasing=[0.1, 0.1, 0.1, stiffness], hbar=0.7
    )
    task = EffectTask(time, random_state(seed, 4), random_state(seed + 1, 4))
    gradient, pairs = task_gradient(network, task), random.normal(size=(4, 4)) * hollow
    assert gradient.success == pytest.approx(task.success(network), abs=1e-9)
    directions = {"couplings": pairs + pairs.T, "rates": pairs, "dephasing": pairs.sum(0), "energies": pairs.sum(1)}
    for name, direction in directions.items():
        up, down = (
            task.success(network.replace(**{name: getattr(network, name) + h * direction})) for h in (2e-4, -2e-4)
        )
        slope = np.vdot(getattr(gradient, name), direction) / (2 if name == "couplings" else 1)
        assert slope == pytest.approx((up - down) / 4e-4, rel=2e-4, abs=1e-6)


def test_the_calibrated_test_keeps_its_error_rate_with_the_worst_apparatus():
    """Every allowance is spent on faking a contrast, about the chance of 1/2 at which shots vary most."""
    calibration, random = Calibration(0.01, 0.02, 0.01, delta=0.05), np.random.default_rng(0)
    for shots in (20, 300, 5000):
        arms = random.binomial(shots, [0.54, 0.46], (4000, 2))
        observed = (arms[:, 0] - arms[:, 1]) / shots
        assert np.mean([calibration.rejects(each, shots) for each in observed]) <= 0.05
    assert np.mean([Calibration().rejects(each, 5000) for each in observed]) > 0.9


def test_the_markov_boundary_is_rarely_rejected_and_conversion_nearly_always():
    calibration, task = Calibration(delta=0.1), ConversionTask(4)
    shots = calibration.shots_needed(task.contrast(coupled := qubit(omega=1, gamma=0.4)))
    for seed in range(4):
        boundary = random_network(seed, 3).replace(couplings=None)
        assert np.mean([calibration.simulate(task, boundary, shots, seed=each).rejects for each in range(100)]) <= 0.1
    assert np.mean([calibration.simulate(task, coupled, shots, seed=each).rejects for each in range(300)]) >= 0.9


@pytest.mark.parametrize("contrast", [0.1201, 0.2, -0.35, 0.5])
def test_the_shots_needed_are_the_fewest(contrast):
    calibration = Calibration(0.01, 0.01, 0.01)
    shots = calibration.shots_needed(contrast)
    assert 2 * calibration.bound(shots) < abs(contrast) <= 2 * calibration.bound(shots - 1)
    assert calibration.shots_needed(0.12) is None


@pytest.mark.parametrize(
    ("act", "sentence"),
    [
        (lambda: PhaseTask(np.nan), "time is nan"),
        (lambda: PhaseTask(1, (0, 2)).success(qubit()), r"nodes\[1\] is 2"),
        (lambda: PhaseTask(1, (1, 1)).success(qubit()), "two different nodes"),
        (lambda: TransportTask(1, 0, 5).success(qubit()), "sink is 5"),
        (lambda: EffectTask(1, 0, 2 * np.eye(2)).success(qubit()), "eigenvalue 2"),
        (lambda: qubit(gamma=-1), "gamma is -1"),
        (lambda: Calibration(delta=0), "delta"),
        (lambda: Calibration(channel=-0.1), "channel must be from 0 to 1"),
        (lambda: Calibration().simulate(TransportTask(1), qubit(), 10, seed=0), "has a contrast"),
    ],
)
def test_errors(act, sentence):
    with pytest.raises(QuantumError, match=sentence):
        act()
