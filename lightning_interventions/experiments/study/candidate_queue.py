"""Runs the candidates that are not finished yet, several at a time, and stores each as it ends."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from lightning_interventions.console import duration, logger
from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.parallel import run_in_parallel, warm_up

from .candidates import Candidate, baseline
from .results import BASELINE, Record
from .runner import CandidateRunner, Job
from .store import Store


@dataclass
class CandidateQueue:
    runner: CandidateRunner
    store: Store
    workers: int
    records: dict[Candidate, Record] = field(default_factory=dict)

    def complete(self, candidates: Iterable[Candidate], stage: str) -> None:
        """Afterwards `records` has each of `candidates`."""
        store, wanted = self.store, [each for each in dict.fromkeys(candidates) if each not in self.records]
        self.records |= {each: record for each in wanted if (record := store.read(each)) is not None}
        pending = [each for each in wanted if each not in self.records]
        if kept := len(wanted) - len(pending):
            self._report(f"{stage}: {kept} of {len(wanted)} already finished")
        if self.workers > 1:  # the longest first, so that no worker ends alone with one
            pending.sort(key=lambda each: -each.epochs * (1 + 10 * each.setting.get("fraction", 0)))
        jobs = [
            Job(each, store.checkpoint(each), store.checkpoint(baseline(store.config, each.seed))) for each in pending
        ]

        started, is_alone = time.monotonic(), len(pending) == 1
        # The other candidates wait for a lone baseline, and meanwhile their workers can import torch.
        warming = warm_up(self.workers if is_alone and pending[0].family == BASELINE else 1, _import_runner)
        finished = run_in_parallel(self.runner.run, jobs, 1 if is_alone else self.workers)
        for number, ((candidate, *_), (record, checkpoint)) in enumerate(finished, start=kept + 1):
            if record["diverged"] and candidate.family == BASELINE:
                raise InterventionError(f"The baseline of seed {candidate.seed} has diverged: lower lr.")
            self.records[candidate] = store.write(candidate, record, checkpoint)
            progress = f"{stage} {number}/{len(wanted)}, {duration(time.monotonic() - started)}"
            self._report(f"[{progress}] seed {candidate.seed}, {candidate.label}: {self._outcome(candidate)}")
        list(warming)

    def displacement(self, candidate: Candidate) -> float | None:
        """None if it has diverged."""
        record = self.records[candidate]
        return None if record["diverged"] else record["budget"][self.store.config.match_on]

    def _outcome(self, candidate: Candidate) -> str:
        if (moved := self.displacement(candidate)) is None:
            return "diverged"
        return f"displacement {moved:.3g}, combined {self.records[candidate]['acute']['combined']:.3f}"

    def _report(self, message: str) -> None:
        if self.store.config.progress_bar:
            logger.info(message)


def _import_runner() -> None:
    """A worker imports this module, and so torch, to unpickle the function."""
