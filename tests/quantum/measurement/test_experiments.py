from collections import Counter
from itertools import product

import numpy as np
import pytest
import qutip
from instrument_support import random_kraus, random_transitions
from quantum_support import random_network, random_state
from scipy import linalg, stats

from quantum_ext import (
    Experiment,
    Instrument,
    Interval,
    QuantumError,
    Schedule,
    least_error_sum,
    qubit,
    total_variation,
    trace_distance,
)
from quantum_ext.measurement import experiment


@pytest.mark.parametrize("seed", range(30))
def test_on_the_markov_boundary_every_history_is_the_classical_chains(seed):
    random, size = np.random.default_rng(seed), 2 + seed % 5
    network = random_network(seed, size).replace(couplings=None, energies=random.normal(size=size))
    state, times = random_state(seed, size), random.random(3)
    choices = [random_transitions(random, size, 3) for _ in range(3)]

    def choose(history):
        return choices[sum(history) % 3]

    steps = [step for time in times for step in (Interval(network, time), lambda h: Instrument.classical(choose(h)))]
    found = Experiment(state, steps).probabilities()
    chain = network.classical_chain().histories(state.diagonal().real, [(time, choose) for time in times])
    assert found == pytest.approx(chain, abs=1e-12)
    generator = network.rates - np.diag(network.rates.sum(0))
    for history in product(range(3), repeat=3):
        populations = state.diagonal().real
        for place, time in enumerate(times):
            populations = choose(history[:place])[history[place]] @ linalg.expm(time * generator) @ populations
        assert found[history] == pytest.approx(populations.sum(), abs=1e-10)


@pytest.mark.parametrize("seed", range(4))
def test_an_adaptive_experiment_with_a_reference_agrees_with_mesolve(seed):
    random, state = np.random.default_rng(seed), random_state(seed, 6)
    networks = [random_network(seed + each, 3) for each in range(2)]
    probe, joint = random_kraus(random, 3), random_kraus(random, 6)
    steps = [Instrument(probe), lambda history: Interval(networks[history[0]], 0.7), Instrument(joint)]
    ours = Experiment(state, steps, reference=2)
    residuals, probabilities = ours.residual_states(), ours.probabilities()

    def widened(operator):
        return qutip.Qobj(np.kron(qutip.Qobj(operator).full(), np.eye(2)))

    for first, second in product(probe, joint):
        branch = sum(widened(each) * qutip.Qobj(state) * widened(each).dag() for each in probe[first])
        jumps = list(map(widened, networks[first].qutip_jump_operators()))
        options = {"normalize_output": False, "atol": 1e-12, "rtol": 1e-11}
        solved = qutip.mesolve(widened(networks[first].qutip_hamiltonian()), branch, [0, 0.7], jumps, options=options)
        expected = sum(each @ solved.final_state.full() @ each.conj().T for each in joint[second])
        np.testing.assert_allclose(residuals[first, second], expected, atol=1e-9)
        assert probabilities[first, second] == pytest.approx(expected.trace().real, abs=1e-9)


@pytest.mark.parametrize("reference", [1, 2])
def test_histories_share_a_state_only_where_a_branch_forgets(reference):
    network, state, plus = random_network(2, 3), random_state(0, 3 * reference), np.full((3, 3), 1 / 3)
    instruments = [
        Instrument(random_kraus(np.random.default_rng(0), 3)),
        Instrument.measuring({"plus": plus, "rest": np.eye(3) - plus}).with_erasure(0.2),
        Instrument.nodes(3).with_failure(0.3),
    ]
    steps = [step for each in instruments for step in (Interval(network, 1), lambda history, each=each: each)]
    found = Experiment(state, steps, reference=reference).residual_states()
    assert len(found) == 2 * 3 * 4
    for history, residual in found.items():
        channel = np.eye(9)
        for record, instrument in zip(history, instruments, strict=True):
            channel = instrument.superoperators()[record] @ network.channel(1) @ channel
        expected = np.einsum("lkji,iajb->kalb", channel.reshape(3, 3, 3, 3), state.reshape((3, reference) * 2))
        np.testing.assert_allclose(residual, expected.reshape(residual.shape), atol=1e-10)


def test_the_reference_is_untouched():
    state = random_state(0, 6)
    steps = [Schedule([(1, random_network(0, 3))]), Instrument.nodes(3).with_erasure(0.3).with_failure(0.2)]
    after = sum(Experiment(state, steps, reference=2).residual_states().values())
    np.testing.assert_allclose(*(np.einsum("iaib->ab", each.reshape(3, 2, 3, 2)) for each in (after, state)))


def test_feedback_resets_a_qubit_and_impossible_histories_are_left_out():
    flip, read = Instrument.gate(qutip.sigmax()), Instrument.nodes(2)
    steps = [Interval(qubit(omega=1), np.pi / 3), read, lambda history: flip if history[-1] else None, read]
    assert Experiment(0, steps).probabilities() == pytest.approx({(0, 0): 0.75, (1, 0): 0.25})


def test_histories_may_end_at_different_lengths():
    def until_found(history):
        return None if 1 in history else Instrument.classical({0: np.eye(2) / 2, 1: np.eye(2) / 2})

    found = Experiment(0, [until_found] * 3, size=2).probabilities()
    assert found == {(1,): 0.5, (0, 1): 0.25, (0, 0, 1): 0.125, (0, 0, 0): 0.125}


def test_samples_follow_the_law_and_the_seed():
    probed = Experiment(0, [Interval(random_network(1, 3), 1), Instrument.nodes(3).with_erasure(0.2)] * 2)
    law, sample = probed.probabilities(), probed.sample(20_000, seed=1)
    assert sample == probed.sample(20_000, seed=1) != probed.sample(20_000, seed=2)
    for counts in (Counter(sample[:5000]), probed.counts(10**9, seed=0)):
        total = sum(counts.values())
        assert stats.chisquare([counts.get(each, 0) for each in law], [total * p for p in law.values()]).pvalue > 1e-3


def test_an_experiment_too_long_to_list_can_be_sampled(monkeypatch):
    monkeypatch.setattr(experiment, "MAX_HISTORIES", 1000)
    long = Experiment(0, [Interval(qubit(omega=1), np.pi / 3), Instrument.nodes(2)] * 1500)
    with pytest.raises(QuantumError, match="more than 1,000 histories: sample it"):
        long.probabilities()
    assert np.abs(np.diff(long.sample(20, seed=0))).mean() == pytest.approx(0.25, abs=0.01)


def test_no_test_beats_the_error_bound_and_one_attains_it():
    steps = [[Interval(qubit(omega=omega, gamma=0.3), 1), Instrument.nodes(2)] * 3 for omega in (1, 2)]
    laws = [Experiment(0, each).probabilities() for each in steps]
    null, other = (np.array([law[history] for history in laws[0]]) for law in laws)
    error_sums = [rejects @ null + (1 - rejects) @ other for rejects in np.array(list(product((0, 1), repeat=8)))]
    assert least_error_sum(*laws) == pytest.approx(min(error_sums))
    assert total_variation({"a": 0.5, "b": 0.5}, {"b": 0.25, "c": 0.75}) == 0.75


def test_trace_distance_agrees_with_qutip():
    pair = random_state(0, 4), random_state(1, 4)
    assert trace_distance(*pair) == pytest.approx(qutip.tracedist(*map(qutip.Qobj, pair)))


@pytest.mark.parametrize(
    ("act", "sentence"),
    [
        (lambda: Experiment(np.eye(2), []), "trace is 2"),
        (lambda: Experiment(np.eye(3) / 3, [], reference=2), "no multiple"),
        (lambda: Experiment(np.eye(3) / 3, [Instrument.nodes(2)]), r"steps\[0\] acts on 2 levels"),
        (lambda: Experiment(np.eye(2) / 2, [qubit()]), r"steps\[0\] is a Network, not an Interval"),
        (lambda: Experiment(0, [Instrument.nodes(2), lambda history: 3]).probabilities(), r"after \(0,\), is a int"),
        (lambda: Experiment(0, [lambda history: None]), "size="),
        (lambda: Experiment(1, [Instrument.nodes(2)], reference=2), "reference's state open"),
        (lambda: Interval(qubit(), -1), "time is -1"),
        (lambda: Experiment(0, [Instrument.nodes(2)]).sample(0, seed=0), "shots must be"),
        (lambda: Experiment(0, [Instrument.nodes(2)]).sample(10**14, seed=0), "use counts"),
        (lambda: total_variation({0: 0.5}, {0: 1}), "sum to 0.5"),
        (lambda: total_variation({0: 1}, {0: np.nan}), r"second\[0\] is nan"),
    ],
)
def test_errors(act, sentence):
    with pytest.raises(QuantumError, match=sentence):
        act()
