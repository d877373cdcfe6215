"""Shares a host between the parallel jobs of a sweep: a GPU each, or a part of the cores."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from lightning_interventions.experiments.common.orphans import end_with
from lightning_interventions.locks import allocate
from lightning_interventions.strategy.devices.nvml import allowed_gpus, visible_names

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class WorkerSlots:
    visible_gpus: tuple[str | None, ...]
    """Each slot's CUDA_VISIBLE_DEVICES."""
    threads: int
    lock_folder: Path
    sweep_process: int

    def __len__(self) -> int:
        return len(self.visible_gpus)

    def take(self) -> None:
        """Wait for a slot, and set this process up for it. Call it before torch is imported."""
        _take_once(self)


@cache  # a process can never change its GPU
def _take_once(slots: WorkerSlots) -> None:
    end_with(slots.sweep_process)
    (slot,) = allocate({slot: slots.lock_folder / f"slot-{slot}" for slot in range(len(slots))})
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(slots.threads)))
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # submitit's local executor hides every GPU
    if (visible := slots.visible_gpus[slot]) is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible


def share_host(configs: Sequence[Any], wanted: int | None, lock_folder: Path) -> WorkerSlots:
    """`wanted` slots, or by default one for each GPU or else each core; never more than a policy has GPUs."""
    from joblib import cpu_count  # it knows of affinity and of a container's quota

    cores, inherited = cpu_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    hardware = getattr(configs[0], "hardware", None)
    visible: list[str | None]
    if hardware and (policy := hardware.device_policy()):  # each job locks its own GPU
        visible = [inherited] * len(allowed_gpus(policy))
    elif hardware and hardware.kind != "cpu" and (names := visible_names()):
        visible = list(islice(cycle(names), min(wanted or len(names), len(configs))))
    else:
        most_threads = max(getattr(config, "threads", None) or 1 for config in configs)
        visible = [inherited] * min(wanted or max(cores // most_threads, 1), len(configs))
    visible = visible[:wanted][: len(configs)]
    limit = os.environ.get("OMP_NUM_THREADS", "")
    threads = min(cores // len(visible), int(limit) if limit.isdigit() else cores)
    return WorkerSlots(tuple(visible), max(threads, 1), lock_folder, os.getpid())
