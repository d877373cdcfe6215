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

from .candidates import BASELINE, Candidate
from .runner import CandidateRunner


@dataclass
class CandidateQueue:
    runner: CandidateRunner
    workers: int
    records: dict[Candidate, dict[str, Any]] = field(default_factory=dict)

    def complete(self, candidates: Iterable[Candidate], stage: str) -> None:
        """Afterwards `records` has each of `candidates`."""
        store, wanted = self.runner.store, [each for each in dict.fromkeys(candidates) if each not in self.records]
        self.records |= {candidate: record for candidate in wanted if (record := store.read(candidate)) is not None}
        pending = [candidate for candidate in wanted if candidate not in self.records]
        if kept := len(wanted) - len(pending):
            self._say(f"{stage}: {kept} of {len(wanted)} already finished")
        if self.workers > 1:  # the longest first, so that no worker ends alone with one
            pending.sort(
                key=lambda candidate: -candidate.setting["epochs"] * (1 + 10 * candidate.setting.get("fraction", 0))
            )
        started, alone = time.monotonic(), len(pending) == 1
        # The other candidates wait for a lone baseline, and meanwhile their workers can import torch.
        warming = _pool(self.workers)([delayed(int)()]) if alone and pending[0].family == BASELINE else ()
        pool = _pool(1 if alone else self.workers)
        jobs = pool(delayed(_run)(self.runner, candidate) for candidate in pending) if pending else ()
        for number, (candidate, record, checkpoint) in enumerate(jobs, start=kept + 1):
            if record["diverged"] and candidate.family == BASELINE:
                raise InterventionError(f"The baseline of seed {candidate.seed} has diverged: lower lr.")
            self.records[candidate] = store.write(candidate, record, checkpoint)
            progress = f"{stage} {number}/{len(wanted)}, {duration(time.monotonic() - started)}"
            self._say(f"[{progress}] seed {candidate.seed}, {candidate.label}: {self._outcome(record)}")
        list(warming)

    def _outcome(self, record: dict[str, Any]) -> str:
        if record["diverged"]:
            return "diverged"
        moved = record["budget"][self.runner.config["match_on"]]
        return f"displacement {moved:.3g}, combined {record['acute']['combined']:.3f}"

    def _say(self, message: str) -> None:
        if self.runner.config["progress_bar"]:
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


def _run(runner: CandidateRunner, candidate: Candidate) -> tuple[Candidate, dict[str, Any], bytes | None]:
    return candidate, *runner.run(candidate)


def _start_worker(parent: int) -> None:
    """The main process answers Ctrl-C, and a worker does not outlive it."""
    quiet_lightning()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_with(parent)
