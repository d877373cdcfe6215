import numpy as np
import pytest
import qutip
from instrument_support import random_kraus
from quantum_support import network_a, random_network, random_state

from quantum_ext import (
    Budget,
    Drive,
    Experiment,
    Instrument,
    Interval,
    Network,
    QuantumError,
    Schedule,
    component_bound,
    diamond_distance,
    dimension_bound,
    experiment_bound,
    generator_bound,
    qubit,
    total_variation,
)
from quantum_ext.distances.diamond import choi, diamond_norm


def nudged(network, seed):
    """Some of each kind of coefficient move, by a random amount."""
    random, size = np.random.default_rng(seed), network.size

    def moves(*shape):
        return random.normal(size=shape) * (random.random(shape) < 0.4) * random.choice([0, 0.02, 0.2])

    pairs = np.triu(moves(size, size), 1)
    return network.replace(
        couplings=network.couplings + pairs + pairs.T,
        rates=np.abs(network.rates + moves(size, size) * (1 - np.eye(size))),
        dephasing=np.abs(network.dephasing + moves(size)),
        energies=network.energies + moves(size),
    )


def test_reference_values():
    budget = Budget(network_a(), network_a().replace(mask=[[0, 1, 1], [1, 0, 0], [1, 0, 0]]), 0.5)
    assert (budget.generator, budget.component) == pytest.approx((0.25, 0.25))
    assert budget.tightest == budget.exact < 0.22


@pytest.mark.parametrize("seed", range(100))
def test_the_budgets_are_in_order(seed):
    first = random_network(seed, 2 + seed % 5).replace(hbar=(1, 0.5)[seed % 2])
    budget = Budget(first, second := nudged(first, seed), time := (0.01, 0.4, 2)[seed % 3])
    assert budget.exact <= budget.generator + 1e-9
    assert budget.generator <= budget.component + 1e-12
    assert budget.component <= component_bound(first, second, time, tight=False) + 1e-12


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("seed", range(4))
def test_the_generator_bound_is_the_semidefinite_programs(seed):
    first, second = random_network(seed, 3), random_network(seed + 9, 3)
    generators = [qutip.liouvillian(each.qutip_hamiltonian(), each.qutip_jump_operators()) for each in (first, second)]
    expected = qutip.dnorm(generators[0] - generators[1], solver="CLARABEL", force_solve=True) / 200
    assert generator_bound(first, second, 0.01) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("change", ["dephasing", "energies", "rates"])
def test_untouched_nodes_do_not_change_the_generator_bound(change):
    def pair(size):
        values = np.pad([[0, 0.3], [0.1, 0]] if change == "rates" else [0.3, 0.2], (0, size - 2))
        return Network(**{change: values}), Network(dephasing=np.zeros(size))

    first, second = pair(6)
    whole = diamond_norm([choi(first.liouvillian() - second.liouvillian())], 6).upper / 2
    assert generator_bound(*pair(300), 1) == pytest.approx(whole, rel=1e-8)


def test_the_component_sums_by_hand():
    rest = Network(dephasing=[0, 0, 0], hbar=2)
    changed = Network(rates=[[0, 1, 0], [2, 0, 0], [3, 0, 0]], dephasing=[4, 8, 0], energies=[10, 10, 18], hbar=2)
    assert component_bound(rest, changed, 0.01, tight=False) == pytest.approx(0.01 * (9 + 6 + 12))
    assert component_bound(rest, changed, 0.01) == pytest.approx(0.01 * (2 + 5 + 3))
    assert component_bound(rest, changed, 1) == 1


@pytest.mark.parametrize("bound", [generator_bound, component_bound])
def test_schedules_are_integrated(bound):
    steps = Schedule([(1, qubit(omega=0.2)), (2, qubit(omega=0.1))])
    assert bound(steps, Interval(qubit(omega=0.1), 4)) == pytest.approx((0.1 + 0 + 0.1) / 2)
    ramp = Schedule([(0.5, qubit()), (1, lambda time: qubit(gamma=time))])
    assert bound(ramp, Interval(qubit(gamma=0.25), 1.5)) == pytest.approx((0.125 + 0.25**2 / 2 + 0.75**2 / 2) / 2)


def test_a_bound_does_not_step_over_a_pulse():
    pulse = Schedule([(10, lambda time: qubit(omega=100 * np.exp(-(((time - 3.21) / 0.002) ** 2))))])
    area = 100 * 0.002 * np.sqrt(np.pi)
    assert component_bound(pulse, Interval(qubit(), 10)) == pytest.approx(area / 2, rel=1e-6)


def test_a_large_budget_falls_back_to_what_it_can_compute():
    flat = Network(dephasing=np.ones(40))
    everywhere, one = (
        Budget(flat, flat.replace(dephasing=1.1), 1),
        Budget(flat, flat.replace(dephasing=[2] + [1] * 39), 1),
    )
    assert (everywhere.exact, everywhere.generator, everywhere.tightest) == (None, None, pytest.approx(0.1))
    assert (one.exact, one.generator) == (None, pytest.approx(0.25))
    with pytest.raises(QuantumError, match="use component_bound"):
        generator_bound(everywhere.before, everywhere.after, 1)


@pytest.mark.parametrize("size", [2, 4, 6])
def test_the_dimension_factor_is_needed(size):
    """These two channels differ by 4/(d+1) on every state, yet a reference tells them apart for certain."""
    trace, transpose = (
        np.outer(np.eye(size), np.eye(size)),
        np.eye(size**2)[np.arange(size**2).reshape(size, -1).T.ravel()],
    )
    symmetric, antisymmetric = (trace + transpose) / (size + 1), (trace - transpose) / (size - 1)
    exact = diamond_distance(symmetric, 0.9 * symmetric + 0.1 * antisymmetric)
    error = 0.1 * 4 / (size + 1)
    assert error / 2 < exact == pytest.approx(0.1)
    assert exact <= dimension_bound(error, size) == dimension_bound(error, size, states_only=True) / 2


@pytest.mark.parametrize("seed", range(20))
def test_the_sum_over_an_experiment_bounds_its_total_variation(seed):
    random, size = np.random.default_rng(seed), 2 + seed % 2
    networks = [random_network(seed + each, size) for each in range(2)]
    probe, joint = Instrument(random_kraus(random, size)), Instrument(random_kraus(random, 2 * size, 4, 1))

    def experiment(networks, probe):
        steps = [Interval(networks[0], 0.3), probe, lambda history: Interval(networks[history[0] == 1], 0.2), joint]
        return Experiment(random_state(seed, 2 * size), steps, reference=2)

    pair = experiment(networks, probe), experiment([nudged(each, seed) for each in networks], probe.with_erasure(0.01))
    bounds = [experiment_bound(*pair, method=method) for method in ("exact", "generator", "component")]
    assert np.diff([total_variation(*(each.probabilities() for each in pair)), *bounds]).min() > -1e-9
    assert bounds[0] < 0.6


def test_each_step_is_charged_at_its_worst_history():
    def experiment(state, gamma):
        waits = {0: None, 1: Interval(qubit(gamma=gamma), 1)}
        return Experiment(
            state, [Instrument.nodes(2), lambda history: waits[history[0]], Interval(qubit(gamma=gamma), 2)]
        )

    first, second = experiment(np.diag([1, 0]), 0), experiment(np.diag([0.9, 0.1]), 0.1)
    assert experiment_bound(first, second) == pytest.approx(0.1 + (1 - np.exp(-0.1)) / 2 + (1 - np.exp(-0.2)) / 2)
    with pytest.raises(QuantumError, match="must agree"):
        experiment_bound(first, Experiment(np.eye(2) / 2, []))


@pytest.mark.parametrize("width", [1e-6, 1e-12, 1e-15])
@pytest.mark.parametrize("is_ramp", [False, True])
def test_a_short_pulse_after_a_long_wait_counts_in_full(width, is_ramp):
    idle, flip = qubit(), qubit(omega=0.1 / width)
    pulse = Drive(idle, [(lambda time: 2 * time / width, flip)]) if is_ramp else flip
    pair = Schedule([(1000, idle), (width, pulse), (1, idle)]), Interval(idle, 1001)
    assert diamond_distance(*pair) == pytest.approx(np.sin(0.05), abs=1e-8)
    assert [generator_bound(*pair), component_bound(*pair)] == pytest.approx([0.05, 0.05], abs=1e-9)


def test_durations_that_differ_by_rounding_need_no_diamond_norm():
    network = random_network(0, 40)
    assert generator_bound(Schedule([(0.1, network), (0.2, network)]), Interval(network, 0.3)) < 1e-12


def test_the_distance_of_closed_networks_keeps_its_digits_or_is_refused():
    first, second = (qubit(omega=omega).replace(energies=1e13) for omega in (1, 1.002))
    assert diamond_distance(first, second, 1) == pytest.approx(np.sin(0.001), abs=1e-12)
    with pytest.raises(QuantumError, match="radians"):
        diamond_distance(first, second, 1e12)
