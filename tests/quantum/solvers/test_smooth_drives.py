import math

import numpy as np
import pytest
from quantum_support import by_definition, mesolve, random_matrices, random_network, random_state

from quantum_ext import Drive, Network, Schedule
from quantum_ext.solvers.elementwise import at_once

TIMES = np.linspace(0, 4, 200)


@pytest.mark.parametrize("size", [3, 12, 20])
def test_smooth_envelopes_match_qutip_forwards_and_backwards(size):
    base, term, noise = random_network(1, size), random_network(2, size, rate=0, dephasing=0), random_network(3, size)
    terms = [(lambda t: 4 * np.exp(-(((t - 1) / 0.2) ** 2)), term), (lambda t: math.sin(3 * t) ** 2, noise)]
    schedule, state, times = Schedule([(2, Drive(base, terms))]), random_state(0, size), [0.9, 1.05, 2]
    generator = [by_definition(base), *([by_definition(network), envelope] for envelope, network in terms)]
    expected, effect = mesolve(generator, state, times), random_matrices(4, size, size)
    np.testing.assert_allclose(schedule.evolve(state, times), expected, atol=1e-9)
    assert np.vdot(schedule.propagate(effect, adjoint=True), state) == pytest.approx(np.vdot(effect, expected[-1]))


@pytest.mark.parametrize("power", [3, 7, 14])
def test_a_series_with_gaps_is_not_cut_short(power):
    drive = Drive(Network(dephasing=[0, 0]), [(lambda t: (power + 1) * t**power, Network([[0, 1], [1, 0]]))])
    assert Schedule([(1, drive)]).populations(0, 1)[0, 0] == pytest.approx(np.cos(1) ** 2, abs=1e-9)


def test_an_elementwise_formula_is_evaluated_at_once():
    found = at_once(lambda t: np.cos(t) ** 2 * (t > 1), TIMES)
    assert found.tolist() == pytest.approx([math.cos(t) ** 2 * (t > 1) for t in TIMES])


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t + np.all((t > 1) & (t < 1.1)),
        lambda t: t if t > 1 else 0,
        lambda t: t - np.max(t),
        lambda t: np.sum(t - TIMES),
        lambda t: 1.0 * ((t > 1) + (t > 2)),
        lambda t: t * isinstance(t, float),
        math.cos,
    ],
)
def test_one_that_an_array_would_change_is_not(function):
    assert at_once(function, TIMES) is None
