import numpy as np
import pytest
from quantum_support import network_a, random_network

from quantum_ext import (
    ConversionTask,
    Network,
    PhaseTask,
    QuantumError,
    Schedule,
    TransportTask,
    adapt,
    challenge,
    conversion_contrast,
    modulate,
    noisy_success,
    prune,
    qubit,
    regrow,
    with_sink,
)


def test_pruning_takes_the_weakest_and_states_its_budget():
    network, budget = change = prune(network_a(), 1, time=0.5)
    assert change.edges == ((1, 2),) and network.hamiltonian[1, 2] == 0 and network.couplings[1, 2] == 0.5
    assert (budget.exact, budget.generator, budget.component) == pytest.approx((0.216975, 0.25, 0.25), abs=1e-6)
    rates = prune(network_a(), 2, time=1, kind="rates")
    assert rates.edges == ((0, 2), (2, 1)) and np.argwhere(rates.network.rates).tolist() == [[1, 0]]


def test_counts_are_exact_among_ties_and_signs():
    network = Network.from_adjacency(np.eye(4) - 1)
    assert prune(network, 4, time=1).edges == ((0, 1), (0, 2), (0, 3), (1, 2))
    assert prune(prune(network, 4, time=1).network, 1, time=1).edges == ((1, 3),)
    assert prune(network, 0, time=1).budget.exact == 0
    assert prune(Network([[0, -3, 1], [-3, 0, 0], [1, 0, 0]]), 1, time=1).edges == ((0, 2),)


@pytest.mark.parametrize("kind", ["couplings", "rates"])
def test_regrowth_ranks_by_the_gain_of_a_small_step(kind):
    random, hollow = np.random.default_rng(0), 1 - np.eye(5)
    weights = random.normal(size=(5, 5)) * hollow
    whole, task = Network(weights + weights.T, weights**2 / 5, 0.1, energies=weights[0]), TransportTask(1.5)
    pruned = prune(whole, 5, time=1.5, kind=kind)

    def gain(edge):
        step = np.zeros((5, 5))
        step[edge] = 1e-5 * getattr(whole, kind)[edge]
        control = Network(rates=step) if kind == "rates" else Network(step + step.T)
        return task.success(modulate(pruned.network, control, time=1).network)

    ranked = tuple(sorted(pruned.edges, key=gain, reverse=True))
    assert regrow(pruned.network, 3, task, permitted=whole, kind=kind).edges == ranked[:3]
    assert regrow(pruned.network, 5, task, permitted=whole, kind=kind).network == whole


def test_regrowth_finds_a_bridge_whose_gradient_is_zero():
    whole = with_sink(Network.from_edges([(0, 1, 0.1), (0, 2, 0.2), (0, 3, 0.3)]), 2, 1)
    assert regrow(prune(whole, 3, time=4).network, 1, TransportTask(4)).edges == ((0, 2),)


def test_restoring_the_coupling_restores_conversion():
    task = ConversionTask(1)
    pruned = prune(qubit(omega=1, gamma=0.4), 1, time=1).network
    assert task.success(pruned) == 0.5
    assert task.contrast(regrow(pruned, 1, task).network) == pytest.approx(0.346939931)


def test_modulation_adds_a_coherent_or_a_dissipative_control():
    assert modulate(qubit(omega=1), qubit(omega=2, gamma=1), 0.5, time=1).network == qubit(omega=2, gamma=0.5)
    assert modulate(qubit(gamma=0.5), qubit(gamma=1), -0.3, time=1).budget.exact == pytest.approx(0.106100047)
    masked = prune(qubit(omega=8), 1, time=1).network
    assert modulate(masked, qubit(omega=1), time=1).network.hamiltonian[0, 1] == 0.5
    assert modulate(masked, qubit(gamma=1), time=1).network.hamiltonian[0, 1] == 0


def test_adaptation_finds_the_closed_forms_best_drive():
    omegas = np.linspace(0, 3, 3001)
    best = omegas[np.argmax([conversion_contrast(omega=omega, gamma=1.2, time=1) for omega in omegas])]
    change = adapt(qubit(gamma=0.2), ConversionTask(1), qubit(omega=1), [1, 1], limit=3)
    assert change.strengths == pytest.approx([best], abs=2e-3)
    assert change.network == qubit(omega=change.strengths[0], gamma=0.2)
    assert adapt(qubit(), ConversionTask(1), qubit(omega=1), 1, limit=0.5).strengths == (0.5,)


def test_adaptation_of_a_large_network_finds_the_same_drive():
    drive = np.pad(qubit(omega=1).couplings, (0, 60))
    large = adapt(Network(dephasing=np.full(62, 0.2)), ConversionTask(1), Network(drive), [1, 0], limit=3)
    small = adapt(qubit(gamma=0.2), ConversionTask(1), qubit(omega=1), [1, 0], limit=3)
    assert large.strengths == pytest.approx(small.strengths, abs=1e-4)


def test_adaptation_leaves_a_stationary_start_and_declines_a_harmful_control():
    assert adapt(qubit(), TransportTask(1), qubit(omega=1), 0, limit=4).strengths == pytest.approx([np.pi], abs=1e-3)
    assert adapt(qubit(gamma=0.5), PhaseTask(1), qubit(gamma=1), [0.1]).strengths == (0,)


def test_the_noise_runs_in_order_and_adaptation_is_best_under_it():
    network, task, noise = random_network(0, 3), TransportTask(2), [[3, 0, 1], [0, 0.2, 0]]
    schedule = Schedule([(1, network.replace(dephasing=network.dephasing + level)) for level in noise])
    assert noisy_success(network, task, noise) == pytest.approx(schedule.populations(0, 2)[0, -1])
    control = Network(energies=[0, 0, 1])
    found = noisy_success(adapt(network, task, control, noise).network, task, noise)
    grid = [
        noisy_success(modulate(network, control, each, time=2).network, task, noise) for each in np.linspace(-1, 1, 41)
    ]
    assert found >= max(grid) - 1e-8


def test_a_challenge_is_the_same_for_every_network():
    options = {"time": 1, "coupling_scale": 0.5, "rate_scale": 2, "dephasing": 0.1, "disorder": 0.3}
    before, after = network_a(), challenge(network_a(), **options).network
    expected = Network(before.couplings / 2, 2 * before.rates, before.dephasing + 0.1, energies=after.energies)
    assert after == expected != challenge(before, seed=1, **options).network
    np.testing.assert_array_equal(
        challenge(prune(before, 1, time=1).network, **options).network.energies, after.energies
    )


@pytest.mark.parametrize(
    ("act", "sentence"),
    [
        (lambda a: prune(a, 3, time=1), "With 2 active couplings, count must be a whole number from 0 to 2"),
        (lambda a: prune(a, 0.5, time=1), "whole number"),
        (lambda a: prune(a, 1, time=1, kind="edges"), "kind must be"),
        (lambda a: regrow(a, 1, TransportTask(1)), "With 0 permitted couplings absent"),
        (lambda a: regrow(a, 1, TransportTask(1), kind="rates"), "permitted="),
        (lambda a: modulate(a, qubit(), time=1), "Network of 3 nodes"),
        (lambda a: modulate(a, Network(dephasing=[1, 0, 0]), -1, time=1), r"dephasing\[0\] is -0.9"),
        (lambda a: adapt(a, TransportTask(1), a, [0.1, -1]), r"noise\[1\] is -1"),
        (lambda a: adapt(a, TransportTask(1), [], 1), "at least one"),
        (lambda a: challenge(a, time=1, rate_scale=[1, 2, 3]), "rate_scale must be one number"),
    ],
)
def test_errors(act, sentence):
    with pytest.raises(QuantumError, match=sentence):
        act(network_a())
