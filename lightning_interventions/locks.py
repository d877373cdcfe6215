"""Shares things, such as GPUs or a sweep's worker slots, among the processes of a host."""

import os
import random
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from .console import logger

Thing = TypeVar("Thing")

# Never released, since CUDA cannot leave a GPU while its process lives. The system frees them when it ends.
_held: dict[tuple[int, Path], FileLock] = {}


def allocate(
    lock_files: Mapping[Thing, Path],
    count: int = 1,
    *,
    is_free: Callable[[Thing], bool] = lambda _: True,
    waiting: str | None = None,
    poll_seconds: float = 0.25,
) -> list[Thing]:
    """Wait until `count` of the things are free at once, and keep them until this process ends.

    Args:
        lock_files: Each thing's lock file, in order of preference. Those that this process has already come first.
        count: How many to take.
        is_free: Asked once a thing is locked, to notice users that take no lock.
        waiting: Logged once, if there is a wait.
        poll_seconds: The mean time between attempts.
    """
    process = os.getpid()
    mine = [thing for thing, file in lock_files.items() if (process, file) in _held]
    while True:
        taken: dict[Thing, FileLock] = {}
        for thing, file in lock_files.items():
            if len(mine) + len(taken) < count and thing not in mine and (lock := _try_lock(file)):
                if is_free(thing):
                    taken[thing] = lock
                else:
                    lock.release()
        if len(mine) + len(taken) >= count:
            _held.update({(process, lock_files[thing]): lock for thing, lock in taken.items()})
            return [*mine, *taken][:count]
        for lock in taken.values():  # holding part of a request could deadlock two jobs
            lock.release()
        if waiting:
            logger.info(waiting)
            waiting = None
        time.sleep(poll_seconds * random.SystemRandom().uniform(0.5, 1.5))


def _try_lock(file: Path) -> FileLock | None:
    lock = FileLock(file, mode=0o666, thread_local=False)  # the host's other users take it too
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    return lock
