import os

# Tests run on the CPU on every host, and so do the processes that they start.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch
from torchvision.datasets import CIFAR10

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _no_real_download(monkeypatch):
    monkeypatch.setattr(CIFAR10, "url", "unreachable:")


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    """Lightning and the device policy write variables such as LOCAL_RANK, which must not reach the next test."""
    before = dict(os.environ)
    monkeypatch.setattr("lightning_interventions.redaction._known", set())
    yield
    monkeypatch.undo()
    os.environ.clear()
    os.environ.update(before)
