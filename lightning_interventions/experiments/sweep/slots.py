"""Shares a host between the parallel jobs of a sweep: a card each, or a part of the cores."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

from filelock import FileLock, Timeout

from lightning_interventions.experiments.common.checks import Config
from lightning_interventions.experiments.common.hardware import HardwareConfig
from lightning_interventions.experiments.common.orphans import end_with
from lightning_interventions.strategy.devices.nvml import allowed_gpus, visible_names

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
POLL_SECONDS = 0.25

# Kept until the process ends, since it can never change its card.
_taken: dict[Path, FileLock] = {}


@dataclass(frozen=True)
class WorkerSlots:
    visibilities: list[str | None]
    """Each seat's CUDA_VISIBLE_DEVICES."""
    threads: int
    folder: Path
    sweep_process: int

    def take(self) -> None:
        """Wait for a seat, and set this process up for it. Call it before torch is imported."""
        if self.folder in _taken:
            return
        end_with(self.sweep_process)
        visibility = self.visibilities[self._wait()]
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(self.threads)))
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # submitit's local executor hides every card
        if visibility is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = visibility

    def _wait(self) -> int:
        while True:
            for seat in range(len(self.visibilities)):
                with suppress(Timeout):
                    lock = FileLock(self.folder / f".seat-{seat}", thread_local=False)
                    lock.acquire(blocking=False)
                    _taken[self.folder] = lock
                    return seat
            time.sleep(POLL_SECONDS)


def share_host(configs: list[Config], wanted: int | None, folder: Path) -> WorkerSlots:
    """`wanted` seats, or by default one for each card or else each core; never more than a policy has cards."""
    from joblib import cpu_count  # it knows of affinity and of a container's quota

    cores, inherited = cpu_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    hardware = configs[0].get("hardware", {"kind": "cpu", "devices": 1})
    visibilities: list[str | None]
    if policy := HardwareConfig.parse(hardware).device_policy():  # each job leases its own card
        visibilities = [inherited] * len(allowed_gpus(policy))
    elif hardware["kind"] != "cpu" and (names := visible_names()):
        visibilities = list(islice(cycle(names), wanted or len(names)))
    else:
        most_threads = max(config.get("threads") or 1 for config in configs)
        visibilities = [inherited] * (wanted or max(cores // most_threads, 1))
    visibilities = visibilities[:wanted][: len(configs)]
    limit = os.environ.get("OMP_NUM_THREADS", "")
    threads = min(cores // len(visibilities), int(limit) if limit.isdigit() else cores)
    return WorkerSlots(visibilities, max(threads, 1), folder, os.getpid())
