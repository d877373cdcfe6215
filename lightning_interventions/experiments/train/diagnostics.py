"""Takes a rule's diagnostics as training goes."""

from typing import Any

import numpy as np
from pytorch_lightning import Callback, Trainer
from typing_extensions import override

from lightning_interventions.data.base import TrainingData
from lightning_interventions.rules.base import Backpropagation, rule_of
from lightning_interventions.rules.diagnostics import (
    alignment,
    audit_invariants,
    feedback_cosine,
    layer_alignments,
    layer_feedback_cosines,
)
from lightning_interventions.rules.dynamic import DynamicInnovation

from .config import DiagnosticsConfig
from .graphed_audit import GraphedAudit
from .metrics_file import log_row


class RuleDiagnostics(Callback):
    def __init__(self, config: DiagnosticsConfig, datamodule: TrainingData) -> None:
        self.config = config
        self.datamodule = datamodule
        self.found: dict[str, Any] = {}
        """The record's `diagnostics`."""
        self._graphed_audit: GraphedAudit | None = None

    def audit(self, pl_module: Any, batch: Any) -> dict[str, float]:
        images, labels = pl_module.to_memory_format(batch)
        if not (pl_module.path.cuda_graph and pl_module.has_plain_steps and len(labels) == self.datamodule.batch_size):
            return audit_invariants(pl_module.network, images, labels)
        self._graphed_audit = self._graphed_audit or GraphedAudit(pl_module.network, images, labels)
        return self._graphed_audit(images, labels)

    def measure_alignment(self, pl_module: Any) -> float:
        probe = self.datamodule.probe_batches(self.config.alignment_images, pl_module.device)
        batches = [pl_module.to_memory_format(batch) for batch in probe]
        return alignment(pl_module.network, batches, layers=max(len(rule_of(pl_module.network).parts.layers) // 3, 1))

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        step, is_last = _step(trainer, batch_idx)
        is_due = step == 1 or step % self.config.audit_every == 0 or is_last
        if is_due and isinstance(rule_of(pl_module.network), DynamicInnovation):
            invariants = self.audit(pl_module, batch)
            for name, value in invariants.items():  # np.maximum keeps a NaN, where max() may drop it
                self.found[name] = float(np.maximum(value, self.found.get(name, 0.0)))
            self.found["audited_steps"] = self.found.get("audited_steps", 0) + 1
            log_row(trainer, "diagnostics", invariants)

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        step, is_last = _step(trainer, batch_idx)
        if step % self.config.alignment_every == 0 or is_last:
            self._note(trainer, "alignment", self.measure_alignment(pl_module), step=step)
        if trainer.is_last_batch and (cosine := feedback_cosine(pl_module.network)) is not None:
            self._note(trainer, "feedback_cosine", cosine, epoch=trainer.current_epoch + 1)
        if _is_point(step, (trainer.max_epochs or 0) * int(trainer.num_training_batches), self.config.points):
            self._note_layers(pl_module, step)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        step = trainer.current_epoch * int(trainer.num_training_batches)
        if trainer.current_epoch != trainer.max_epochs and step:  # it has stopped early
            self.found["alignment"] = self.measure_alignment(pl_module)
            if step % self.config.alignment_every:
                self.found.setdefault("alignment_history", []).append({"step": step, "value": self.found["alignment"]})
            if self.config.points:
                self._note_layers(pl_module, step)

    @override
    def state_dict(self) -> dict[str, Any]:
        return self.found

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.found = state_dict

    def _note_layers(self, pl_module: Any, step: int) -> None:
        """On one batch, so that all the points together cost about as much as forty steps."""
        network = pl_module.network
        if type(rule_of(network)) is Backpropagation:  # it is aligned by definition
            return
        images = min(self.config.alignment_images, self.datamodule.batch_size)
        batches = list(map(pl_module.to_memory_format, self.datamodule.probe_batches(images, pl_module.device)))
        cosines = layer_feedback_cosines(network)
        point = {
            "step": step,
            "alignment": layer_alignments(network, batches),
            "feedback_angle": {
                name: float(np.degrees(np.arccos(np.clip(each, -1, 1)))) for name, each in cosines.items()
            },
        }
        self.found["layer_history"] = [
            *(each for each in self.found.get("layer_history", ()) if each["step"] < step),
            point,
        ]

    def _note(self, trainer: Trainer, name: str, value: float, **when: int) -> None:
        self.found[name] = value
        self.found.setdefault(f"{name}_history", []).append(when | {"value": value})
        log_row(trainer, "diagnostics", {name: value})


def _is_point(step: int, steps: int, points: int) -> bool:
    """Whether `step` is one of `points` that are spread evenly from the first step to the last."""
    if points < 2 or step == 1:
        return points > 1 or (points == 1 and step == steps)
    return (step - 1) * (points - 1) // (steps - 1) > (step - 2) * (points - 1) // (steps - 1)


def _step(trainer: Trainer, batch_idx: int) -> tuple[int, bool]:
    """The batch's number in the whole run, from 1, and whether it is the last."""
    step = trainer.current_epoch * int(trainer.num_training_batches) + batch_idx + 1
    return step, step == (trainer.max_epochs or 0) * trainer.num_training_batches
