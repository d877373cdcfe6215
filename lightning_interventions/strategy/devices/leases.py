"""Gives each process on a host GPUs of its own."""

import tempfile
from pathlib import Path

from lightning_interventions.locks import allocate

from .nvml import Gpu, is_busy

# Not the temp folder where there is a choice: schedulers give each job its own, and every job must see these locks.
LEASE_FOLDER = Path("/dev/shm" if Path("/dev/shm").is_dir() else tempfile.gettempdir())
POLL_SECONDS = 1.0


def lease(gpus: list[Gpu], count: int) -> list[Gpu]:
    """`count` of `gpus` that no other process uses. Waits until that many are free at once."""
    return allocate(
        {gpu: LEASE_FOLDER / f"lightning-interventions-{gpu.uuid}.lock" for gpu in gpus},
        count,
        is_free=lambda gpu: not is_busy(gpu),
        waiting=f"Waiting for a free GPU: {' and '.join(str(gpu.index) for gpu in gpus)} in use.",
        poll_seconds=POLL_SECONDS,
    )
