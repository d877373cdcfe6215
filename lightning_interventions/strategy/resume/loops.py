"""Mixins for Lightning's fit and epoch loops, which mark safe points and resume from any stage.

They replace Lightning's own restart logic, and leave an uninterrupted fit exactly as it was.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_fabric.utilities import move_data_to_device

from lightning_interventions._compat.namespaces import lightning_part
from lightning_interventions.strategy.extension import extended, unextended

from .hook_order import muted, running_hooks
from .loader_position import LoaderPosition, RecordedLoader
from .progress import FINISHING_HOOKS, Progress
from .signals import StopRequest

if TYPE_CHECKING:
    _Loop = Any
else:
    _Loop = object


@dataclass
class Fit:
    """What the two loops share."""

    progress: Progress
    resume: dict[str, Any] | None
    """The saved progress, until the fit has caught up with it."""
    stop: StopRequest
    at_safe_point: Callable[[bool], None]
    """Called between batches, and with True between epochs."""
    report_inexact: Callable[[str], None]
    cleanup: ExitStack

    @property
    def stage(self) -> str | None:
        return self.resume["stage"] if self.resume else None


def extend_loops(trainer: Any, fit: Fit) -> None:
    fit.cleanup.enter_context(extended(trainer.fit_loop, _FitLoop, fit=fit))
    fit.cleanup.enter_context(extended(trainer.fit_loop.epoch_loop, _EpochLoop, fit=fit))


class _FitLoop(_Loop):
    fit: Fit

    def run(self) -> None:
        if running_hooks(self.trainer):  # a trial, as by LearningRateFinder, which is no part of the run
            with unextended(self), unextended(self.epoch_loop):
                return self.run()
        if self.fit.resume:
            epoch_loop = self.epoch_loop
            for loop in (self, epoch_loop, epoch_loop.val_loop):
                loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False
            self.fit.progress.restore_counters(self.fit.resume)
            if self.trainer.reload_dataloaders_every_n_epochs:  # one built for configure_optimizers is epoch 0's
                self._combined_loader = None
        try:
            super().run()
        except Exception:
            # A scheduler signals every process of a job, so the loader's workers may be gone.
            if self.fit.stop.number and self.trainer.world_size == 1 and self.fit.progress.is_between_steps:
                self.fit.at_safe_point(False)
            raise

    @property
    def done(self) -> bool:
        return self.fit.stage not in (*FINISHING_HOOKS, "validation") and super().done

    def _load_combined_loader_states(self) -> None:
        """Lightning calls this between building the loaders and their first `iter`."""
        self._record_loader()
        if not self.fit.resume:
            super()._load_combined_loader_states()

    def _record_loader(self) -> None:
        position = self.fit.progress.loader = LoaderPosition(self)
        if isinstance(self._combined_loader, RecordedLoader):  # the user's own CombinedLoader, reloaded
            type(self._combined_loader).position = position
        else:
            self.fit.cleanup.enter_context(extended(self._combined_loader, RecordedLoader, position=position))

    def on_run_start(self) -> None:
        if self.fit.progress.loader is None:  # a second fit, which keeps the first one's loaders
            self._record_loader()
            self.fit.progress.loader.before_iter()  # type: ignore[attr-defined]
        if not self.fit.resume:
            self.fit.progress.mark("epoch")  # for a checkpoint saved in on_train_start
        super().on_run_start()
        self.fit.progress.settings.begin()
        if self.fit.stage == "epoch":
            self.epoch_loop.restore_position()
            self.fit.resume = None
        elif not self.fit.resume:
            self.fit.progress.mark("epoch")

    def on_advance_start(self) -> None:
        if not self.fit.resume:
            super().on_advance_start()
        elif self.trainer.progress_bar_callback is not None:
            self.trainer.progress_bar_callback.on_train_epoch_start(self.trainer, self.trainer.lightning_module)

    def on_advance_end(self) -> None:
        resume, self.fit.resume = self.fit.resume, None
        with muted(self.trainer, "on_train_epoch_end", resume["called"] if resume else []):
            super().on_advance_end()
        self.fit.progress.settings.note()
        self.fit.progress.mark("epoch")
        self.fit.at_safe_point(True)


class _EpochLoop(_Loop):
    fit: Fit

    def reset(self) -> None:
        if not self.fit.resume:
            super().reset()

    def on_run_start(self, data_fetcher: Any) -> None:
        if not self.fit.resume:
            super().on_run_start(data_fetcher)
            self.fit.progress.settings.note()
            self.fit.progress.mark("batch")
            return
        batch, resume = self.restore_position(), self.fit.resume
        if resume["stage"] == "on_train_epoch_end":
            return  # the fit loop finishes that
        self.fit.resume = None
        if resume["stage"] == "on_train_batch_end":
            self._finish_batch(resume, batch)
        elif resume["stage"] == "on_validation_end":
            self._finish_validation(resume)
        if resume["stage"] != "batch":
            self.on_advance_end(data_fetcher)

    @property
    def done(self) -> bool:
        return self.fit.stage == "on_train_epoch_end" or super().done

    def restore_position(self) -> Any:
        assert self.fit.resume is not None
        batch, inexact = self.fit.progress.restore_position(self.fit.resume)
        if inexact:
            self.fit.report_inexact(inexact)
        return batch

    def advance(self, data_fetcher: Any) -> None:
        optimization = (
            self.automatic_optimization
            if self.trainer.lightning_module.automatic_optimization
            else self.manual_optimization
        )
        run, progress = optimization.run, self.fit.progress

        def step(*args: Any) -> Any:
            progress.in_step, progress.is_between_steps = True, False
            progress.outputs = run(*args)
            progress.in_step = False
            return progress.outputs

        optimization.run = step
        try:
            super().advance(data_fetcher)
        finally:
            del optimization.run
            progress.outputs = None

    def on_advance_end(self, data_fetcher: Any) -> None:
        progress, is_mid_epoch = self.fit.progress, not self._num_ready_batches_reached()
        if is_mid_epoch and self._validates_only_because_it_stops(data_fetcher):
            progress.cut_short("validation")
        elif not self._skip_next_val and self._should_check_val_fx(data_fetcher):
            progress.mark("validation", with_metrics=True)
        super().on_advance_end(data_fetcher)
        if is_mid_epoch and self.done:
            progress.cut_short("batch")
        else:
            progress.mark("batch")
            if is_mid_epoch:
                self.fit.at_safe_point(False)

    def _validates_only_because_it_stops(self, data_fetcher: Any) -> bool:
        if not (self.trainer.should_stop and self._should_check_val_fx(data_fetcher)):
            return False
        self.trainer.should_stop = False
        is_due = self._should_check_val_fx(data_fetcher)
        self.trainer.should_stop = True
        return not is_due

    def _finish_batch(self, resume: dict[str, Any], batch: Any) -> None:
        trainer, call = self.trainer, lightning_part(self, "trainer.call")
        if batch is not None:
            batch = trainer.lightning_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
            batch = trainer.strategy.batch_to_device(batch)
            self.fit.progress.loader.set_random_state(resume["random"])  # type: ignore[union-attr]
        self._results.batch = batch
        outputs = self.fit.progress.outputs = move_data_to_device(resume["outputs"], trainer.strategy.root_device)
        arguments = (outputs, batch, self.batch_idx)
        with muted(trainer, "on_train_batch_end", resume["called"]):
            call._call_callback_hooks(trainer, "on_train_batch_end", *arguments)
            call._call_lightning_module_hook(trainer, "on_train_batch_end", *arguments)
        trainer._logger_connector.on_batch_end()
        self.batch_progress.increment_completed()
        trainer._logger_connector.update_train_step_metrics()

    def _finish_validation(self, resume: dict[str, Any]) -> None:
        connector = self.trainer._logger_connector
        self.trainer.validating = True
        bar = self.trainer.progress_bar_callback  # it has no validation bar to close in this process
        with muted(self.trainer, "on_validation_end", [*resume["called"], *([bar.state_key] if bar else [])]):
            self.val_loop._on_evaluation_end()
        self.trainer.training = True
        connector._first_loop_iter = False
        self._skip_next_val = True
