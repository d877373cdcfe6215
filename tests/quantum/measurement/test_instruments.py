import numpy as np
import pytest
import qutip
from instrument_support import random_kraus, random_transitions
from quantum_support import random_state
from scipy import sparse

from quantum_ext import Instrument, QuantumError

PLUS, UP, DOWN = np.full((2, 2), 0.5), np.diag([1.0, 0]), np.diag([0, 1.0])


def test_branches_act_as_in_qutip():
    kraus, state = random_kraus(np.random.default_rng(0), 3), random_state(0, 3)
    instrument = Instrument({record: list(map(qutip.Qobj, each)) for record, each in kraus.items()})
    for record, each in kraus.items():
        expected = qutip.kraus_to_super(list(map(qutip.Qobj, each)))
        assert instrument.qutip_superoperators()[record] == expected
        np.testing.assert_allclose(instrument.apply(state)[record], expected(qutip.Qobj(state)).full(), atol=1e-14)
        assert np.trace(instrument.effects()[record] @ state) == pytest.approx(expected(qutip.Qobj(state)).tr())


def test_a_classical_instrument_moves_populations():
    matrices, state = random_transitions(np.random.default_rng(0), 3), random_state(0, 3)
    instrument = Instrument.classical({record: sparse.csr_array(each) for record, each in matrices.items()})
    for record, matrix in matrices.items():
        expected = np.diag(matrix @ state.diagonal())
        np.testing.assert_allclose(instrument.apply(state)[record], expected)
        np.testing.assert_allclose(instrument.superoperators()[record] @ state.T.ravel(), expected.ravel())


def test_failure_keeps_the_state_and_erasure_loses_it():
    residuals = Instrument.nodes(2).with_failure(0.2).with_erasure(0.5).apply(PLUS)
    expected = {0: 0.2 * UP, 1: 0.2 * DOWN, "failure": 0.1 * PLUS, "erasure": 0.25 * np.eye(2)}
    assert list(residuals) == list(expected)
    np.testing.assert_allclose(list(residuals.values()), list(expected.values()))


def test_failure_completes_branches_that_fall_short():
    instrument = Instrument.measuring({"click": 0.36 * UP}, failure="none")
    np.testing.assert_allclose(instrument.apply(PLUS)["none"], np.outer([0.8, 1], [0.8, 1]) / 2)


def test_a_gate_that_can_fail_keeps_a_record():
    assert Instrument.gate(qutip.sigmax()).records == (None,)
    assert Instrument.gate(qutip.sigmax()).with_failure(0.1).records == ("done", "failure")


@pytest.mark.parametrize(
    ("build", "sentence"),
    [
        (lambda: Instrument({0: UP}), r"not complete.*sum\[1, 1\] is 0;.*failure="),
        (lambda: Instrument.gate(2 * np.eye(2)), r"sum\[0, 0\] is 4"),
        (lambda: Instrument({0: 2 * UP}, failure="x"), "eigenvalue -3"),
        (lambda: Instrument({0: UP, "b": np.eye(3)}), "Branch 'b' acts on 3 levels"),
        (lambda: Instrument({"a": [[np.nan, 0], [0, 1]]}), r"branches\['a'\]\[0, 0\] is nan"),
        (lambda: Instrument({0: [1, 0]}), "square matrix"),
        (lambda: Instrument([UP, DOWN]), "must be a dict"),
        (lambda: Instrument({None: UP, 1: DOWN}), "only branch"),
        (lambda: Instrument({0: qutip.to_super(qutip.sigmax())}), "to_kraus"),
        (lambda: Instrument.measuring({0: UP - DOWN, 1: 2 * DOWN}), r"effects\[0\] has the eigenvalue -1"),
        (lambda: Instrument.classical({0: [[2, 0], [-1, 1]]}), r"matrices\[0\]\[1, 0\] is -1"),
        (lambda: Instrument.nodes(2).with_erasure(1.5), "from 0 to 1"),
        (lambda: Instrument.nodes(2).with_failure(0.1, record=1), "already has the record 1"),
        (lambda: Instrument.nodes(300).superoperators(), "GiB"),
    ],
)
def test_errors(build, sentence):
    with pytest.raises(QuantumError, match=sentence):
        build()
