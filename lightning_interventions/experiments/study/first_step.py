"""What a user's module does at the start of training, which shows a learning rate or a loss wherever it is defined."""

import math
import warnings
from contextlib import suppress
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.utilities import move_data_to_device
from typing_extensions import override

from lightning_interventions.experiments.common.identity import changes
from lightning_interventions.experiments.common.trainer import build_trainer
from lightning_interventions.reproducibility.streams import seeded
from lightning_interventions.strategy.devices.hardware import Hardware

from .config import StudyConfig
from .evaluation import pruned_parameters
from .isolation import exact_and_quiet, stopping_at_once
from .results import Record
from .tasks import Task

TOLERANCE = 1e-6
TOLERANCE_ON_OTHER_HARDWARE = 1e-3


def first_step(task: Task, config: StudyConfig, hardware: Hardware) -> Record:
    """The optimizers' `settings`, and the `outcomes` of one batch, on copies of the model. No optimizer steps."""
    with exact_and_quiet(1, hardware.device):
        first, second = (_observed(task, config, hardware) for _ in range(2))
    # An outcome that does not repeat, since the module has a generator of its own, would never match again.
    outcomes = {
        key: value for key, value in first.outcomes.items() if _is_close(second.outcomes.get(key), value, TOLERANCE)
    }
    return {"settings": first.settings, "outcomes": outcomes}


def _observed(task: Task, config: StudyConfig, hardware: Hardware) -> "_Observer":
    model, observer = task.seeded_model(0, hardware.device), _Observer()
    trainer = build_trainer(model, hardware, epochs=max(config.epochs, 1), callbacks=[observer], limit_val_batches=0)
    with seeded(0, "data", "first step"), stopping_at_once():
        with suppress(_Seen):
            trainer.fit(model, task.batches(0, "first step"))
        pruned_parameters(model, config, trainer.optimizers)  # only now can it tell a child that no optimizer trains
        if task.user_loss is not None:
            model.to(hardware.device).zero_grad()
            (loss := task.user_loss(model, move_data_to_device(observer.batch, hardware.device))).backward()
            observer.outcomes |= {"the value of `loss`": loss.item(), "the gradient of `loss`": _gradient_norm(model)}
    return observer


def first_step_changes(earlier: Record, now: Record) -> list[str]:
    """A phrase for each difference between two manifests. A setting that only one release of torch has is skipped."""
    before, after = earlier["first_step"], now["first_step"]
    if not (before and after):
        return []
    machines = [(each["hardware"]["processor"], each["hardware"]["cards"], each["versions"]) for each in (earlier, now)]
    tolerance = TOLERANCE if machines[0] == machines[1] else TOLERANCE_ON_OTHER_HARDWARE
    differing = [
        (kind, key)
        for kind, allowed in (("settings", 1e-12), ("outcomes", tolerance))
        for key in before[kind].keys() & after[kind].keys()
        if not _is_close(before[kind][key], after[kind][key], allowed)
    ]
    return changes(*({key: each[kind][key] for kind, key in differing} for each in (before, after)))


def _is_close(stored: Any, found: Any, tolerance: float) -> bool:
    if isinstance(found, float):  # JSON stores null for what is not finite
        return not math.isfinite(found) if stored is None else math.isclose(stored, found, rel_tol=tolerance)
    return stored == found


class _Seen(Exception):
    """Ends the fit before a weight changes, and before the module's hooks for the end of training."""


class _Observer(Callback):
    def __init__(self) -> None:
        self.settings: Record = {}
        self.outcomes: Record = {}
        self.batch: Any = None

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self.batch = batch

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: Any, loss: torch.Tensor) -> None:
        self.outcomes["the first loss"] = loss.item()

    @override
    def on_after_backward(self, trainer: Trainer, pl_module: Any) -> None:
        self.outcomes["the first gradient's norm"] = _gradient_norm(pl_module)
        self._finish(trainer)

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._finish(trainer)

    def _finish(self, trainer: Trainer) -> None:
        optimizers, schedulers = trainer.optimizers, trainer.lr_scheduler_configs
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        kinds = [type(each).__name__ for each in (*optimizers, *(config.scheduler for config in schedulers))]
        sizes = [sum(parameter.numel() for parameter in group["params"]) for group in groups]
        self.settings = {"the optimization": " and ".join(kinds), "the size of each parameter group": sizes}
        for number, group in enumerate(groups):
            self.settings |= _numbers(f"parameter group {number}'s", group)
        for number, config in enumerate(schedulers):
            self.settings |= _numbers(f"scheduler {number}'s", config.scheduler.state_dict())
            self.settings[f"scheduler {number}'s interval"] = f"{config.frequency} {config.interval}"
            updates = trainer.estimated_stepping_batches if config.interval == "step" else trainer.max_epochs
            if not config.reduce_on_plateau and updates and 0 < updates < math.inf:
                self.settings[f"the sum of scheduler {number}'s learning rates"] = _sum_of_rates(
                    config.scheduler, updates
                )
        raise _Seen


def _numbers(owner: str, values: Record) -> Record:
    """Switches and numbers, alone or in a tuple such as Adam's betas. Text might be a credential."""
    found = {}
    for key, value in values.items():
        for index, item in enumerate(value) if isinstance(value, tuple | list) else [(None, value)]:
            item = item.item() if torch.is_tensor(item) and item.ndim == 0 and key != "params" else item
            if isinstance(item, int | float):
                found[f"{owner} {key}" + f"[{index}]" * (index is not None)] = item
    return found


def _sum_of_rates(scheduler: Any, updates: float) -> float:
    total = 0.0
    with warnings.catch_warnings(action="ignore"), suppress(ValueError, TypeError):  # it ends early, or takes arguments
        for _ in range(int(updates)):
            total += sum(float(group["lr"]) for group in scheduler.optimizer.param_groups)
            scheduler.step()
    return total


def _gradient_norm(model: Any) -> float:
    gradients = (each.grad.to_dense() for each in model.parameters() if each.grad is not None)
    return math.hypot(*(torch.linalg.vector_norm(each.abs().double()).item() for each in gradients))
