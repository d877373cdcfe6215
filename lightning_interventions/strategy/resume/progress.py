"""Where a fit stands, exactly enough to go on from there.

Lightning may save in the middle of its loop's body, and on resume it guesses what is left to do. Here the
checkpoint says: it names the `stage` to run next, and holds the random state at that point. The stage is "epoch",
"batch", "validation", or a finishing hook that some callbacks have yet to run.
"""

from contextlib import ExitStack
from typing import Any

from lightning_interventions._compat.loops import Loops
from lightning_interventions._compat.namespaces import callbacks_of
from lightning_interventions._compat.running_metrics import (
    require_running_metrics,
    restore_running_metrics,
    running_metrics,
)

from .fingerprints import is_plain
from .finishing_hooks import FINISHING_HOOKS, MODULE, FinishingHooks
from .hook_settings import HookSettings
from .training_loaders import TrainingLoaders
from .validation_loaders import ValidationLoaders


class Progress:
    """One rank's view of one fit."""

    def __init__(self, trainer: Any, loops: Loops, cleanup: ExitStack) -> None:
        require_running_metrics(trainer)
        self._trainer, self._loops = trainer, loops
        self.training = TrainingLoaders(trainer, loops, cleanup)
        self.validation = ValidationLoaders(trainer, loops)
        self.hooks = FinishingHooks(loops, on_failure=self._mark_failed_hook)
        self.settings = HookSettings(trainer)
        self.is_in_step = False
        """Whether a training step has begun since the last mark."""
        self._is_cut_short = False
        """Whether the fit has stopped inside an epoch, which Lightning then ends as if it were whole."""
        self._mark: dict[str, Any] | None = None

    def mark(self, stage: str, with_metrics: bool = False) -> None:
        """Note a point from which the fit can go on, and to which a checkpoint saved later goes back."""
        if not self._is_cut_short:
            self._mark = self._position(stage) | ({"metrics": running_metrics(self._trainer)} if with_metrics else {})
        self.is_in_step = False
        self.hooks.clear()

    def cut_short(self, stage: str) -> None:
        self.mark(stage, with_metrics=True)
        self._is_cut_short = True

    @property
    def is_between_steps(self) -> bool:
        """Whether a checkpoint saved now would be exact."""
        return self._mark is not None and not (self.is_in_step and self.hooks.hook is None)

    def state_dict(self) -> dict[str, Any] | None:
        if self._mark is None:
            return None
        trainer, module, inexact = self._trainer, self._trainer.lightning_module, None
        state = self._mark if self.hooks.hook is None or self._is_cut_short else self._position(self.hooks.hook)
        if trainer.training and trainer.state.status == "running":
            self.settings.note()
        if not self.is_between_steps:
            inexact = "the checkpoint was saved inside a training step, which now runs again"
        if self._is_cut_short and trainer.state.status != "interrupted" and _overrides_epoch_end(module):
            inexact = f"the fit stopped inside an epoch, so the {MODULE}'s on_train_epoch_end ran early"
        is_accumulating = state["batches"] % trainer.accumulate_grad_batches and not state["is_last_batch"]
        keeps_gradients = is_accumulating or not module.automatic_optimization
        gradients = {name: p.grad for name, p in module.named_parameters() if keeps_gradients and p.grad is not None}
        return (
            {"metrics": running_metrics(trainer)}
            | state
            | {"loader": state["loader"].state_dict(), "gradients": gradients, "inexact": inexact}
            | {"settings": self.settings.changed}
        )

    def restore(self, state: dict[str, Any]) -> tuple[Any, str | None]:
        """Returns the batch last trained on, and why the resume is inexact if it is."""
        trainer, stage = self._trainer, state["stage"]
        batch, inexact = self.training.restore(_is_epoch_over(state))
        if stage == "on_train_batch_end" and batch is not None:
            batch = self._loops.to_device(batch)
        inexact_validation = self.validation.restore()
        for name, parameter in trainer.lightning_module.named_parameters():
            if name in state["gradients"]:
                parameter.grad = state["gradients"][name].to(parameter.device)
        restore_running_metrics(trainer, state["metrics"])
        self.settings.restore(state["settings"])
        if stage not in ("epoch", "on_train_epoch_end") and callbacks_of(trainer, "StochasticWeightAveraging"):
            inexact = "StochasticWeightAveraging restores itself only when an epoch starts"
        self.training.recorder.group.set_random_state(state["random"])
        self._mark = self._position(stage) | {key: state[key] for key in ("called", "outputs") if key in state}
        return batch, state["inexact"] or inexact or inexact_validation

    def _mark_failed_hook(self) -> None:
        """A checkpoint saved after the exception goes on with the callback that raised it."""
        if self.hooks.hook is not None:
            self.mark(self.hooks.hook, with_metrics=True)

    def _position(self, stage: str) -> dict[str, Any]:
        recorder = self.training.recorder
        position = {"stage": stage} | self._loops.counters()
        position |= {"random": recorder.group.random_state(), "validation": self.validation.state_dict()}
        position["loader"] = recorder.position(_is_epoch_over(position))
        if stage in FINISHING_HOOKS:
            outputs = self.hooks.outputs
            position |= {"called": list(self.hooks.called), "outputs": outputs if is_plain(outputs) else None}
        return position


def _is_epoch_over(state: dict[str, Any]) -> bool:
    """Whether nothing that is left of the epoch needs a batch."""
    stage = state["stage"]
    return stage in ("epoch", "on_train_epoch_end") or (state["is_last_batch"] and stage != "on_train_batch_end")


def _overrides_epoch_end(module: Any) -> bool:
    return not type(module).on_train_epoch_end.__module__.endswith(".core.hooks")
