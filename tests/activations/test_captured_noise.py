"""What a CUDA graph needs from the noise, with the CPU standing in for the capture."""

import pytest
import torch

from lightning_interventions.activations import noise
from lightning_interventions.activations.noise import NoiseSource
from lightning_interventions.errors import InterventionError

LIKE = torch.zeros(4, 3)


def two_calls(source):
    return [source.draw(LIKE) for _ in range(2)]


def test_a_captured_tensor_is_refilled_with_what_an_eager_pass_would_draw(monkeypatch):
    eager, graphed = NoiseSource("relu"), NoiseSource("relu")
    with monkeypatch.context() as patch:
        patch.setattr(noise, "_replayable", lambda tensor: True)
        patch.setattr(noise, "_capturing", lambda: False)
        graphed.begin(0.0, 7, "noise", 0)
        for _ in range(3):
            two_calls(graphed)
        patch.setattr(noise, "_capturing", lambda: True)
        captured = two_calls(graphed)
    assert not any(tensor.any() for tensor in captured)
    for batch in (1, 2):
        for source in (eager, graphed):
            source.end()
            source.begin(0.5 * batch, 7, "noise", batch)
        torch.testing.assert_close(captured, two_calls(eager), rtol=0, atol=0)


def test_a_capture_with_no_warm_up_is_refused(monkeypatch):
    monkeypatch.setattr(noise, "_replayable", lambda tensor: True)
    monkeypatch.setattr(noise, "_capturing", lambda: True)
    source = NoiseSource("relu")
    source.begin(0.5, 7, "noise", 0)
    with pytest.raises(InterventionError, match="warmed up"):
        two_calls(source)
