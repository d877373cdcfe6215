"""Makes and measures one candidate, in whichever process it is given to. It writes no file."""

import io
import warnings
from dataclasses import asdict, dataclass
from typing import Any

import torch

from lightning_interventions.activations.hook_points import find_hook_points
from lightning_interventions.activations.modulation import modulate, modulations
from lightning_interventions.checkpoints.restore import restore, save_model
from lightning_interventions.errors import InterventionError
from lightning_interventions.evidence.budgets import budget
from lightning_interventions.evidence.measuring import accuracy, labelled
from lightning_interventions.experiments.common.checks import Config, as_list
from lightning_interventions.experiments.common.provenance import source_revision
from lightning_interventions.layers.names import as_patterns
from lightning_interventions.reproducibility.determinism import deterministic_kernels
from lightning_interventions.reproducibility.digest import digest
from lightning_interventions.reproducibility.precision import strict_fp32
from lightning_interventions.sparsity.targets import targets
from lightning_interventions.sparsity.updates import to_sparsity
from lightning_interventions.strategy.devices.hardware import Hardware
from lightning_interventions.strategy.resume.checkpoint_io import AtomicCheckpointIO

from .candidates import BASELINE, Candidate, baseline
from .config import check_scoring_batches
from .evaluation import evaluate, prune
from .isolation import seeded
from .store import Store
from .tasks import Task
from .training import TrainingCost, refresh_statistics, train


@dataclass(frozen=True)
class CandidateRunner:
    task: Task
    config: Config
    hardware: Hardware
    store: Store
    threads: int = 1
    shows_bar: bool = False

    def run(self, candidate: Candidate) -> tuple[dict[str, Any], bytes | None]:
        """The candidate's record, and its checkpoint if that is not stored yet."""
        with strict_fp32(self.threads), deterministic_kernels(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*does not have many workers|.*validation_step.*val_dataloader")
            is_stored = self.store.checkpoint(candidate).exists()
            checkpoint = self._stored(candidate) if is_stored else self._trained(candidate)
            record = dict(checkpoint["candidate"])
            if not record["diverged"]:
                record |= evaluate(
                    lambda: self._model(candidate.seed, checkpoint), self.task, candidate.seed, self.config
                )
        if is_stored:
            return record, None
        torch.save(checkpoint, content := io.BytesIO())
        return record, content.getvalue()

    def survey(self) -> dict[str, Any]:
        """Identify the model and the data, and refuse now what would fail only after the baseline's training."""
        config, model = self.config, self._model(0)
        if modulations(model):
            raise InterventionError("The model is already modulated: fold or remove that before a study.")
        targets(model, *(as_patterns(key, config[key]) for key in ("include", "exclude")))
        find_hook_points(model, as_patterns("sites", config["sites"]))
        for activation in as_list(config["modulation"]["activation"]) if config["modulation"] else ():
            modulate(self._model(0), activation=activation, sites=config["sites"])
        sizes: dict[str, list[int]] = {"train": [], "held_out": []}
        prints = [digest(t for t in model.state_dict().values() if isinstance(t, torch.Tensor))]
        with seeded(0, "data", "survey"):
            for name, batches in (("train", self.task.batches(0, "survey")), ("held_out", self.task.held_out(0))):
                for batch in labelled(batches):
                    sizes[name].append(len(batch[1]))
                    prints.append(digest(batch))
            xi = max(config["stress"][name]["xi"] for name in ("combined", "extreme"))
            accuracy(model, [batch], xi=xi)
        check_scoring_batches(config, len(sizes["train"]))
        examples = {name: sum(each) for name, each in sizes.items()}
        name = type(getattr(model, "network", model) if config["data"]["name"] != "own" else model).__name__
        prints += [repr(model), *self.task.recipe(model)]
        return {"model": name, "examples": examples, "prints": prints, "source": source_revision([model])}

    def _trained(self, candidate: Candidate) -> dict[str, Any]:
        start = None if candidate.family == BASELINE else self._stored(baseline(self.config, candidate.seed))
        model, spent = self._model(candidate.seed, start), TrainingCost()
        if candidate.setting["epochs"]:
            spent = train(model, candidate, self.task, self.config, self.hardware, self.shows_bar)
        else:
            prune(model, to_sparsity(candidate.setting["sparsity"]), self.config)
        if candidate.family == BASELINE:
            refresh_statistics(model, candidate.seed, self.task, self.hardware.device)
        checkpoint: dict[str, Any] = {"state_dict": model.cpu().state_dict()}
        save_model(model, checkpoint, in_force=False)
        record: dict[str, Any] = {"diverged": not all(each.isfinite().all() for each in model.parameters())}
        record["cost"] = asdict(spent.cost)
        if not record["diverged"]:
            # The baseline is where every budget starts, so its own training is no part of one.
            spent: dict[str, Any] = {"noise": spent.noise, "cost": spent.cost} if start else {}
            record["budget"] = asdict(budget(start or checkpoint, checkpoint, **spent))
            record["zero_score_births"] = spent.zero_score_births
            record["weights_sha256"] = digest(model.parameters())
        return checkpoint | {"candidate": record}

    def _stored(self, candidate: Candidate) -> dict[str, Any]:
        return AtomicCheckpointIO().load_checkpoint(self.store.checkpoint(candidate), weights_only=True)

    def _model(self, seed: int, checkpoint: dict[str, Any] | None = None) -> Any:
        with seeded(seed, "init"):
            model = self.task.model(seed, self.hardware.device)
        return (model if checkpoint is None else restore(model, checkpoint)).to(self.hardware.device)
