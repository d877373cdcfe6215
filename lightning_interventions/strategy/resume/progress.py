"""Where a fit stands, exactly enough to go on from there.

Lightning may save in the middle of its loop's body, and on resume it guesses what is left to do. Here the
checkpoint says: it names the `stage` to run next, and holds the random state at that point.
"""

from typing import Any, Literal

from torch import Tensor

from lightning_interventions._compat.namespaces import callbacks_of

from .hook_order import MODULE, already_called
from .hook_settings import HookSettings
from .loader_position import LoaderPosition
from .running_metrics import restore_running_metrics, running_metrics

Stage = Literal["epoch", "batch", "on_train_batch_end", "validation", "on_validation_end", "on_train_epoch_end"]
FINISHING_HOOKS: tuple[Stage, ...] = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")


class Progress:
    """One rank's view of one fit."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.loader: LoaderPosition | None = None
        self.outputs: Any = None
        """What the latest training step returned."""
        self.settings = HookSettings(trainer)
        self.in_step = False
        self.is_between_steps = False
        """Whether nothing has been trained since the last mark."""
        self.is_cut_short = False
        """Whether the fit has stopped inside an epoch, which Lightning then ends as if it were whole."""
        self._mark: dict[str, Any] | None = None

    def mark(self, stage: Stage, with_metrics: bool = False) -> None:
        """Note a point from which the fit can go on, and to which a checkpoint saved later goes back."""
        if not self.is_cut_short:
            self._mark = self._position(stage) | ({"metrics": running_metrics(self.trainer)} if with_metrics else {})
            self.is_between_steps = True

    def cut_short(self, stage: Stage) -> None:
        self.mark(stage, with_metrics=True)
        self.is_cut_short = True

    def state_dict(self) -> dict[str, Any] | None:
        if self._mark is None or self.loader is None:
            return None
        trainer, module = self.trainer, self.trainer.lightning_module
        state, inexact = dict(self._mark), None
        for hook in () if self.is_cut_short or trainer.state.fn != "fit" else FINISHING_HOOKS:
            if called := already_called(trainer, hook):
                state = self._position(hook) | {"called": called}
        if trainer.training and trainer.state.status == "running":
            self.settings.note()
        if state["stage"] == "on_train_batch_end":
            state["outputs"] = self.outputs if _is_plain(self.outputs) else None
        elif self.in_step:
            inexact = "the checkpoint was saved inside a training step, which now runs again"
        if self.is_cut_short and trainer.state.status != "interrupted" and _overrides_epoch_end(trainer):
            inexact = f"the fit stopped inside an epoch, so the {MODULE}'s on_train_epoch_end ran early"
        is_accumulating = state["batches"] % trainer.accumulate_grad_batches and not state["is_last_batch"]
        keeps_gradients = is_accumulating or not module.automatic_optimization
        gradients = {name: p.grad for name, p in module.named_parameters() if keeps_gradients and p.grad is not None}
        return (
            {"metrics": running_metrics(trainer)}
            | state
            | {"loader": self.loader.state_dict(), "gradients": gradients, "inexact": inexact}
            | {"settings": self.settings.changed}
        )

    def restore_counters(self, state: dict[str, Any]) -> None:
        fit_loop, stage = self.trainer.fit_loop, state["stage"]
        epoch_loop, batches = fit_loop.epoch_loop, fit_loop.epoch_loop.batch_progress
        for tracker in (fit_loop.epoch_progress.total, fit_loop.epoch_progress.current):
            tracker.ready = tracker.started = state["epoch"] + (stage != "epoch")
            tracker.processed = tracker.completed = state["epoch"]
        for tracker, count in ((batches.total, state["total_batches"]), (batches.current, state["batches"])):
            tracker.ready = tracker.started = tracker.processed = count
            tracker.completed = count - (stage == "on_train_batch_end")
        batches.is_last_batch = state["is_last_batch"]
        epoch_loop._batches_that_stepped = state["batches_that_stepped"]

    def restore_position(self, state: dict[str, Any]) -> tuple[Any, str | None]:
        """Returns the batch last trained on, and why the resume is inexact if it is."""
        assert self.loader is not None
        trainer = self.trainer
        batches = state["batches"]
        if state["stage"] == "epoch" or (state["is_last_batch"] and state["stage"] != "on_train_batch_end"):
            batches = int(state["loader"]["first_batch"] is not None)  # only to check that the loader replays
        batch, inexact = self.loader.restore(state["loader"], batches)
        if state["stage"] == "epoch" and trainer.reload_dataloaders_every_n_epochs:
            inexact = None  # the loader that was recorded is the previous epoch's
        trainer.fit_loop._last_train_dl_reload_epoch = state["reloaded_at"]
        for name, parameter in trainer.lightning_module.named_parameters():
            if name in state["gradients"]:
                parameter.grad = state["gradients"][name].to(parameter.device)
        restore_running_metrics(trainer, state["metrics"])
        self.settings.restore(state["settings"])
        if state["validation_workers"]:
            _start_validation_workers(trainer)
        if state["stage"] not in ("epoch", "on_train_epoch_end") and callbacks_of(trainer, "StochasticWeightAveraging"):
            inexact = "StochasticWeightAveraging restores itself only when an epoch starts"
        self.loader.set_random_state(state["random"])
        self._mark = self._position(state["stage"] if state["stage"] not in FINISHING_HOOKS else "batch")
        return batch, state["inexact"] or inexact

    def _position(self, stage: Stage) -> dict[str, Any]:
        assert self.loader is not None
        fit_loop = self.trainer.fit_loop
        batches = fit_loop.epoch_loop.batch_progress
        return {
            "stage": stage,
            "epoch": fit_loop.epoch_progress.current.completed,
            "batches": batches.current.ready,
            "total_batches": batches.total.ready,
            "is_last_batch": batches.is_last_batch,
            "batches_that_stepped": fit_loop.epoch_loop._batches_that_stepped,
            "reloaded_at": fit_loop._last_train_dl_reload_epoch,
            "validation_workers": any(each._iterator is not None for each in _validation_loaders(self.trainer)),
            "random": self.loader.random_state(),
        }


def _validation_loaders(trainer: Any) -> list[Any]:
    loaders = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return [] if loaders is None else [each for each in loaders.flattened if getattr(each, "persistent_workers", False)]


def _start_validation_workers(trainer: Any) -> None:
    """Persistent workers draw a seed from the global generator as they start, which the first run is past."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.setup_data()
    trainer.training = True
    for loader in _validation_loaders(trainer):
        iter(loader)


def _is_plain(value: Any) -> bool:
    """Whether `torch.load(weights_only=True)` will take it."""
    if type(value) is dict:
        return all(map(_is_plain, [*value, *value.values()]))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (Tensor, bool, int, float, str)


def _overrides_epoch_end(trainer: Any) -> bool:
    return not type(trainer.lightning_module).on_train_epoch_end.__module__.endswith(".core.hooks")
