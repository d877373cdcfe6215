"""Refuses what cannot fit, before anything is allocated."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from .errors import QuantumError

# Asking the system costs more than a small solve, and any machine has this much.
SURELY_FREE = 2**26
MEMBERSHIP, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def fits(needed: float) -> bool:
    return needed <= SURELY_FREE or needed <= _free()


def require(needed: float, what: str, alternative: str) -> None:
    """Raise unless `needed` bytes are free."""
    if not fits(needed):
        free = _free()
        raise QuantumError(
            f"{what} needs {needed / 2**30:,.1f} GiB, but {free / 2**30:,.1f} GiB is free; {alternative}."
        )


def _free() -> int:
    held = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(max(limit - held, 0) for limit in _group_limits())])


def _group_limits() -> Iterator[int]:
    """Those of a container or a cluster's job, which psutil does not see, in either version of Linux's cgroups."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controller, group = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            own = Path(group.lstrip("/"))
            for file in (GROUPS / controller / folder / name for folder in (own, *own.parents)):
                if os.access(file, os.R_OK) and (limit := file.read_text().strip()) != "max":
                    yield int(limit)
