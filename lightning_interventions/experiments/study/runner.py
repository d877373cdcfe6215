"""Trains and measures one candidate, in whichever process it is given to. It writes no file."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from lightning_interventions.checkpoints.model_state import save_model
from lightning_interventions.checkpoints.restore import restore
from lightning_interventions.evidence.budgets import budget
from lightning_interventions.experiments.common.stored import reading
from lightning_interventions.reproducibility.digest import digest
from lightning_interventions.sparsity.updates import to_sparsity
from lightning_interventions.strategy.devices.hardware import Hardware

from .candidate_file import CandidateFile
from .candidates import Candidate
from .config import StudyConfig
from .evaluation import evaluate, prune
from .isolation import exact_and_quiet
from .results import BASELINE, Record
from .tasks import Task
from .training import TrainingCost, refresh_statistics, train


class Job(NamedTuple):
    candidate: Candidate
    file: CandidateFile
    baseline: CandidateFile


@dataclass(frozen=True)
class CandidateRunner:
    task: Task
    config: StudyConfig
    hardware: Hardware
    threads: int
    progress_bar: bool

    def run(self, job: Job) -> tuple[Record, bytes | None]:
        """The candidate's record, and its checkpoint if that is not stored yet."""
        seed, is_stored = job.candidate.seed, job.file.path.exists()
        with exact_and_quiet(self.threads, self.hardware.device):
            checkpoint = self._loaded(job.file, seed) if is_stored else self._trained(job)
            record = dict(checkpoint["candidate"])
            if not record["diverged"]:
                record |= evaluate(lambda: self._model(seed, checkpoint), self.task, seed, self.config)
        return record, None if is_stored else job.file.encode(checkpoint)

    def _trained(self, job: Job) -> dict[str, Any]:
        candidate = job.candidate
        start = None if candidate.family == BASELINE else self._loaded(job.baseline, candidate.seed)
        model, spent = self._model(candidate.seed, start), TrainingCost()
        if candidate.epochs:
            spent = train(model, candidate, self.task, self.config, self.hardware, self.progress_bar)
        else:
            prune(model, to_sparsity(self.config.sparsity), self.config)
        if candidate.family == BASELINE:
            refresh_statistics(model, candidate.seed, self.task, self.hardware.device)
        checkpoint: dict[str, Any] = {"state_dict": model.cpu().state_dict()}
        save_model(model, checkpoint, in_force=False)
        record: Record = {"diverged": not all(each.isfinite().all() for each in model.parameters())}
        record["cost"] = asdict(spent.cost)
        if not record["diverged"]:
            # The baseline is where every budget starts, so its own training is no part of one.
            training: dict[str, Any] = {"noise": spent.noise, "cost": spent.cost} if start else {}
            record["budget"] = asdict(budget(start or model, model, **training))
            record["zero_score_births"] = spent.grown_with_zero_score
            record["weights_sha256"] = digest(model.parameters())
        return checkpoint | {"candidate": record}

    def _loaded(self, file: CandidateFile, seed: int) -> dict[str, Any]:
        checkpoint = file.load()
        if file.may_lack_checksum:
            with reading(file.path):
                stored = checkpoint["candidate"].get("weights_sha256")
                if stored and stored != digest(self._model(seed, checkpoint).parameters()):
                    raise file.not_as_stored()
        return checkpoint

    def _model(self, seed: int, checkpoint: dict[str, Any] | None) -> Any:
        model = self.task.seeded_model(seed, self.hardware.device)
        return model if checkpoint is None else restore(model, checkpoint)
