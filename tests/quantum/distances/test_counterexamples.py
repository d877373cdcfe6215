import numpy as np
import pytest
import qutip

from quantum_ext import (
    Experiment,
    Instrument,
    Network,
    PhaseTask,
    QuantumError,
    diamond_distance,
    qubit,
    total_variation,
    trace_distance,
)


def normalised_relu(amplitudes):
    return (kept := np.maximum(amplitudes, 0)) / np.linalg.norm(kept)


def test_normalised_relu_is_no_channel():
    minus, plus = np.array([1, -1]) / np.sqrt(2), np.array([1, 1]) / np.sqrt(2)
    assert trace_distance(minus, -minus) == 0
    assert trace_distance(normalised_relu(minus), normalised_relu(-minus)) == 1
    # With either sign, the linear map that has its values on the real states is refused.
    states = np.array([[1, 0], [0, 1], plus, minus])
    before, after = (
        np.array([np.outer(v, v).ravel() for v in each]).T for each in (states, map(normalised_relu, states))
    )
    with pytest.raises(QuantumError, match="no channel"):
        diamond_distance(after @ np.linalg.pinv(before), np.eye(4))
    assert not np.allclose(after @ np.linalg.pinv(before) @ before, after)


def test_equal_effects_can_leave_different_states():
    read = Instrument.nodes(2)
    flipped = Instrument({node: qutip.sigmax() * qutip.fock_dm(2, node) for node in range(2)})
    np.testing.assert_array_equal(list(read.effects().values()), list(flipped.effects().values()))

    def gap(*later):
        return total_variation(*(Experiment([0.6, 0.8], [each, *later]).probabilities() for each in (read, flipped)))

    assert (gap(), gap(read), diamond_distance(read, flipped)) == pytest.approx((0, 1, 1))


@pytest.mark.parametrize("theta", [0.01, 0.3, 0.8, 1.5])
def test_equal_distances_can_have_different_successes(theta):
    about_x, about_z = qubit(omega=2), Network(energies=[1, -1])
    for network, pauli in ((about_x, qutip.sigmax()), (about_z, qutip.sigmaz())):
        assert diamond_distance(network, qubit(), theta) == pytest.approx(np.sin(theta), abs=1e-12)
        assert diamond_distance((-1j * theta * pauli).expm(), qutip.qeye(2)) == pytest.approx(np.sin(theta), abs=1e-9)
    assert PhaseTask(theta).success(about_x) == pytest.approx(1)
    assert PhaseTask(theta).success(about_z) == pytest.approx(np.cos(theta) ** 2)
