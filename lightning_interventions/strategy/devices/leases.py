"""Gives each process on a host cards of its own."""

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

# Never released: CUDA cannot leave a card while its process lives. The system frees them when it ends.
_held: dict[tuple[int, Gpu], FileLock] = {}


def lease(cards: list[Gpu], count: int) -> list[Gpu]:
    """`count` of `cards` that no other process uses. Waits until that many are free at once."""
    announced = False
    while True:
        mine = [card for card in cards if (os.getpid(), card) in _held]
        taken: dict[tuple[int, Gpu], FileLock] = {}
        for card in cards:
            if len(mine) + len(taken) < count and card not in mine and (lock := _try_lock(card)):
                taken[os.getpid(), card] = lock
        if len(mine) + len(taken) >= count:
            _held.update(taken)
            return [*mine, *(card for _, card in taken)][:count]
        for lock in taken.values():  # holding part of a request could deadlock two jobs
            lock.release()
        if not announced:
            logger.info(f"Waiting for a free card: GPU {' and '.join(str(card.index) for card in cards)} in use.")
            announced = True
        time.sleep(POLL_SECONDS * random.SystemRandom().uniform(0.5, 1.5))


def _try_lock(card: Gpu) -> FileLock | None:
    lock = FileLock(LEASE_FOLDER / f"lightning-interventions-{card.uuid}.lock", mode=0o666, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    if is_busy(card):
        lock.release()
        return None
    return lock
