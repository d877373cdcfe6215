"""Each test here runs twice: on the stand-in GPU, and under `pytest -m gpu` on a real one."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import pytest
import torch


class Gpu(NamedTuple):
    device: torch.device
    capability: tuple[int, int]
    hardware: str
    """The choice of `hardware=` that takes it."""
    in_use: Any
    """Gives the context in which it exists."""


@pytest.fixture(scope="session", params=["stand_in", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    # These import Triton, which must wait for `pytest_configure`.
    from stand_in_gpu import A100, GPU, stand_in_with_a_gpus_path

    from lightning_interventions.strategy import claim_hardware

    if request.param == "stand_in":
        return Gpu(GPU, A100, "cpu", stand_in_with_a_gpus_path)
    if not (hardware := claim_hardware("any")).gpus:
        pytest.skip("needs a GPU, and `-m gpu`")
    return Gpu(hardware.device, torch.cuda.get_device_capability(), "any", nullcontext)
