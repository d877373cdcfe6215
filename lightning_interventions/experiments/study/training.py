"""One phase of the study: a new Trainer, a fresh optimizer, and the family's callback."""

import sys
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from typing_extensions import override

from lightning_interventions._compat.namespaces import lightning_part
from lightning_interventions.callbacks import Modulation, NoiseSchedule, Pruning, Regrowth
from lightning_interventions.errors import InterventionError
from lightning_interventions.evidence.budgets import Cost
from lightning_interventions.evidence.measuring import labelled
from lightning_interventions.experiments.common.trainer import build_trainer
from lightning_interventions.experiments.study.packed.learner import PackedLearner
from lightning_interventions.layers.frozen import untrained_parts
from lightning_interventions.layers.kinds import BatchNorm
from lightning_interventions.reproducibility.streams import seeded
from lightning_interventions.sparsity.masks import masks
from lightning_interventions.strategy.devices.hardware import Hardware

from .candidates import Candidate
from .config import StudyConfig
from .isolation import stopping_at_once
from .results import BASELINE
from .tasks import Task


@dataclass
class TrainingCost:
    """What a phase's training did, which the weights cannot tell."""

    cost: Cost = field(default_factory=Cost)
    noise: list[float] = field(default_factory=list)
    grown_with_zero_score: int = 0


def train(
    model: Any, candidate: Candidate, task: Task, config: StudyConfig, hardware: Hardware, progress_bar: bool
) -> TrainingCost:
    purpose = "baseline" if candidate.family == BASELINE else "branch"  # so all candidates meet the same batches
    intervention = _intervention(model, candidate, task, config)
    counter = StepCounter(intervention)
    callbacks = [intervention, counter, *([] if candidate.lr is None else [FixedLearningRate(candidate.lr)])]
    trainer = build_trainer(
        model, hardware, epochs=candidate.epochs, callbacks=callbacks, progress_bar=progress_bar, limit_val_batches=0
    )
    batches = task.batches(candidate.seed, purpose)
    with seeded(candidate.seed, "data", purpose), stopping_at_once():
        try:
            trainer.fit(model, model.by_epoch(batches) if isinstance(model, PackedLearner) else batches)
        except (lightning_part(model, "utilities.exceptions").MisconfigurationException, RuntimeError) as error:
            if "conditioned on metric" not in str(error):
                raise
            raise InterventionError(
                "The model's scheduler or callback waits for a metric that training does not log, and a study runs "
                "no validation: remove it, or for a scheduler monitor a training metric or pass a trained model "
                "with epochs=0."
            ) from error
    if trainer.should_stop:  # a baseline would not have been pruned yet
        raise InterventionError(
            f"The model stopped the training of {candidate.label} early, and a study's phases have fixed lengths: "
            "remove its early stopping."
        )
    events = getattr(intervention, "history", [])
    execution = model.execution if isinstance(model, PackedLearner) else "dense"
    cost = Cost(len(counter.noise), counter.examples, sum(event["scoring_batches"] for event in events), execution)
    return TrainingCost(cost, counter.noise, sum(event["zero_score_births"] for event in events))


def refresh_statistics(model: Any, seed: int, task: Task, device: torch.device) -> None:
    """Pruning makes BatchNorm's statistics stale. Any training repairs them, and would get the credit for it."""
    norms = [each for each in model.modules() if isinstance(each, BatchNorm) and each.training]
    if not norms:
        return
    model.to(device).eval()
    before = [deepcopy(norm.state_dict()) for norm in norms]
    for norm in norms:
        norm.train().reset_running_stats()
        norm.momentum = None  # the mean over all batches
    with seeded(seed, "data", "statistics"), torch.no_grad():
        for inputs, _ in labelled(task.batches(seed, "statistics")):
            model(inputs.to(device))
    for norm, state in zip(norms, before, strict=True):
        if norm.num_batches_tracked == 0:  # `forward` does not call it, as with a teacher's
            norm.load_state_dict(state)


def _intervention(model: Any, candidate: Candidate, task: Task, config: StudyConfig) -> Any:
    setting, covered = candidate.setting, {"include": config.include, "exclude": config.exclude}
    if candidate.family == BASELINE:
        return Pruning(config.sparsity, at="100%", allocation=config.allocation, **covered)
    # A frozen part that the baseline left dense is a teacher, and one that it pruned is a backbone.
    frozen = untrained_parts(model)
    teachers = [part for part in frozen if not masks(model.get_submodule(part))] if frozen else None
    if candidate.family == "noise":
        return NoiseSchedule(
            setting["start"], setting["end"], sites=config.sites, exclude=teachers, seed=candidate.seed
        )
    if candidate.family == "modulation":
        return Modulation(setting["damping"], setting["activation"], sites=config.sites, exclude=teachers)
    return Regrowth(
        setting["fraction"],
        score="gradient" if candidate.family == "regrowth" else "signed",
        std=setting.get("std"),
        step_size=setting.get("step_size"),
        window=setting["scoring_batches"],
        batches=task.batches(candidate.seed, "scoring"),
        loss=task.loss,
        seed=candidate.seed,
        **covered,
    )


class StepCounter(Callback):
    """Counts what the phase really did."""

    def __init__(self, intervention: Any) -> None:
        self.intervention = intervention
        self.noise: list[float] = []
        """Sigma at each optimizer step."""
        self.examples = 0

    @override
    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        for optimizer in trainer.optimizers:
            optimizer.register_step_post_hook(lambda *_: self.noise.append(getattr(self.intervention, "sigma", 0.0)))

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self.examples += len(batch[1])


class FixedLearningRate(Callback):
    """Holds the fastest parameter group at `lr`, and the others in their proportion to it."""

    def __init__(self, lr: float) -> None:
        self.lr = lr
        self._groups: list[tuple[dict[str, Any], float]] = []

    @override
    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        for scheduler in trainer.lr_scheduler_configs:
            scheduler.frequency = sys.maxsize  # never due: it may end before the phase does, or need validation
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        own = [float(group.get("initial_lr", group["lr"])) for group in groups]
        self._groups = [(group, self.lr * (lr / max(own))) for group, lr in zip(groups, own, strict=True)]

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        for group, lr in self._groups:
            group["lr"] = lr
