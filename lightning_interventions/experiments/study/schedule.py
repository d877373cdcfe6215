"""Runs the candidates that are not finished yet, several at a time, and files each as it ends."""

import os
import signal
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from joblib import Parallel, delayed

from lightning_interventions.console import duration, logger, quiet_lightning
from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.orphans import end_with

from .branches import BASELINE, Branch
from .laboratory import Laboratory


@dataclass
class Schedule:
    laboratory: Laboratory
    workers: int
    records: dict[Branch, dict[str, Any]] = field(default_factory=dict)

    def complete(self, branches: Iterable[Branch], stage: str) -> None:
        """Afterwards `records` has each of `branches`."""
        store, wanted = self.laboratory.store, [each for each in dict.fromkeys(branches) if each not in self.records]
        self.records |= {branch: record for branch in wanted if (record := store.read(branch)) is not None}
        pending = [branch for branch in wanted if branch not in self.records]
        if kept := len(wanted) - len(pending):
            self._say(f"{stage}: {kept} of {len(wanted)} already finished")
        if self.workers > 1:  # the longest first, so that no worker ends alone with one
            pending.sort(key=lambda branch: -branch.setting["epochs"] * (1 + 10 * branch.setting.get("fraction", 0)))
        started, alone = time.monotonic(), len(pending) == 1
        # The other candidates wait for a lone baseline, and meanwhile their workers can import torch.
        warming = _pool(self.workers)([delayed(int)()]) if alone and pending[0].family == BASELINE else ()
        pool = _pool(1 if alone else self.workers)
        jobs = pool(delayed(_run)(self.laboratory, branch) for branch in pending) if pending else ()
        for number, (branch, record, checkpoint) in enumerate(jobs, start=kept + 1):
            if record["diverged"] and branch.family == BASELINE:
                raise InterventionError(f"The baseline of seed {branch.seed} has diverged: lower lr.")
            self.records[branch] = store.write(branch, record, checkpoint)
            progress = f"{stage} {number}/{len(wanted)}, {duration(time.monotonic() - started)}"
            self._say(f"[{progress}] seed {branch.seed}, {branch.label}: {self._outcome(record)}")
        list(warming)

    def _outcome(self, record: dict[str, Any]) -> str:
        if record["diverged"]:
            return "diverged"
        moved = record["budget"][self.laboratory.config["match_on"]]
        return f"displacement {moved:.3g}, combined {record['acute']['combined']:.3f}"

    def _say(self, message: str) -> None:
        if self.laboratory.config["progress_bar"]:
            logger.info(message)


def _pool(workers: int) -> Parallel:
    """Pools of one size share their processes."""
    return Parallel(
        workers,
        backend="loky",
        return_as="generator_unordered",
        batch_size=1,
        max_nbytes=None,
        initializer=_start_worker,
        initargs=(os.getpid(),),
    )


def _run(laboratory: Laboratory, branch: Branch) -> tuple[Branch, dict[str, Any], bytes | None]:
    return branch, *laboratory.run(branch)


def _start_worker(parent: int) -> None:
    """The main process answers Ctrl-C, and a worker does not outlive it."""
    quiet_lightning()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_with(parent)
