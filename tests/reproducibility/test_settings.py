"""Each block changes torch's and the process's settings while it runs, and no longer."""

import multiprocessing
import os
from functools import partial
from operator import attrgetter

import pytest
import torch

from lightning_interventions.reproducibility.determinism import deterministic_kernels
from lightning_interventions.reproducibility.precision import strict_fp32

backends = torch.backends
OPERATIONS = ["cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv"]
CHOICES = {
    "defaults": lambda: None,
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "matmul in TF32": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "cuDNN strict": lambda: setattr(backends.cudnn, "allow_tf32", False),
}
HAS_OPERATION_SWITCHES = hasattr(backends, "fp32_precision")
if HAS_OPERATION_SWITCHES:
    CHOICES["every backend in TF32"] = lambda: setattr(backends, "fp32_precision", "tf32")
    CHOICES["strict convolutions"] = lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee")


def precisions():
    readers = [torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32]
    readers += [partial(attrgetter(f"{name}.fp32_precision"), backends) for name in OPERATIONS * HAS_OPERATION_SWITCHES]
    found = []
    for read in readers:
        try:
            found.append(read())
        except RuntimeError:  # torch's answer to a mix of its old and new switches
            found.append(None)
    return found


def check_precision(choice):
    CHOICES[choice]()
    before = precisions(), torch.get_num_threads()
    with pytest.raises(ZeroDivisionError), strict_fp32(threads=2):
        during = precisions(), torch.get_num_threads()
        raise ZeroDivisionError
    assert set(during[0]) <= {"highest", False, "ieee", "none", None}
    assert during[1] == 2
    assert (precisions(), torch.get_num_threads()) == before


@pytest.mark.parametrize("choice", CHOICES)
def test_strict_fp32_gives_back_the_users_precision_and_threads(choice):
    # In a fork, since torch has no call that brings back its defaults.
    (process := multiprocessing.get_context("fork").Process(target=check_precision, args=(choice,))).start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("workspace", [None, ":16:8"])
def test_deterministic_kernels_give_back_the_users_settings(monkeypatch, workspace):
    def settings():
        mode = torch.get_deterministic_debug_mode()
        return mode, backends.cudnn.benchmark, os.environ.get("CUBLAS_WORKSPACE_CONFIG")

    monkeypatch.setattr(backends.cudnn, "benchmark", True)
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    if workspace:
        monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", workspace)
    with deterministic_kernels():
        assert settings() == (1, False, workspace or ":4096:8")
    assert settings() == (0, True, workspace)
