"""Gives each process on a host GPUs of its own."""

import os
import random
import time
from pathlib import Path

from filelock import FileLock, Timeout

from lightning_interventions.console import logger

from .nvml import Gpu, is_busy

# Not the temp folder: schedulers give each job its own, and every job on the host must see these.
LEASE_FOLDER = Path("/dev/shm")
POLL_SECONDS = 1.0

# Never released: CUDA cannot leave a GPU while its process lives. The system frees them when it ends.
_held: dict[tuple[int, Gpu], FileLock] = {}


def lease(gpus: list[Gpu], count: int) -> list[Gpu]:
    """`count` of `gpus` that no other process uses. Waits until that many are free at once."""
    announced = False
    while True:
        mine = [gpu for gpu in gpus if (os.getpid(), gpu) in _held]
        taken: dict[tuple[int, Gpu], FileLock] = {}
        for gpu in gpus:
            if len(mine) + len(taken) < count and gpu not in mine and (lock := _try_lock(gpu)):
                taken[os.getpid(), gpu] = lock
        if len(mine) + len(taken) >= count:
            _held.update(taken)
            return [*mine, *(gpu for _, gpu in taken)][:count]
        for lock in taken.values():  # holding part of a request could deadlock two jobs
            lock.release()
        if not announced:
            logger.info(f"Waiting for a free GPU: {' and '.join(str(gpu.index) for gpu in gpus)} in use.")
            announced = True
        time.sleep(POLL_SECONDS * random.SystemRandom().uniform(0.5, 1.5))


def _try_lock(gpu: Gpu) -> FileLock | None:
    lock = FileLock(LEASE_FOLDER / f"lightning-interventions-{gpu.uuid}.lock", mode=0o666, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    if is_busy(gpu):
        lock.release()
        return None
    return lock
