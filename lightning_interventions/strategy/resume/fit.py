"""A fit that marks its safe points, saves and stops at them, and resumes from any stage.

Its methods run around those of Lightning's loops. They replace Lightning's own restart logic, and leave an
uninterrupted fit exactly as it was.
"""

import signal
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning_fabric.utilities import move_data_to_device

from lightning_interventions._compat.interception import Proceed
from lightning_interventions._compat.loops import Loops
from lightning_interventions.console import logger
from lightning_interventions.reproducibility.settings import attribute_set

from .experiment import Experiment
from .finishing_hooks import FINISHING_HOOKS
from .last_checkpoint import LastCheckpoint
from .progress import Progress
from .signals import Interrupted, StopRequest


class ResumableFit:
    def __init__(
        self, trainer: Any, experiment: Experiment, last: LastCheckpoint, warn: Callable[..., None], cleanup: ExitStack
    ) -> None:
        self.trainer, self.experiment, self.last = trainer, experiment, last
        self._warn, self._cleanup = warn, cleanup
        self._loops = loops = Loops(trainer)
        self.progress = progress = Progress(trainer, loops, cleanup)
        self.stop = StopRequest(waits=True)
        self._saved: dict[str, Any] | None = None
        """The progress to resume from, until the fit has caught up with it."""
        self._is_about_to_run = False
        for interception in (
            loops.intercept_fit(
                run=self._run,
                is_done=lambda proceed: self._stage not in (*FINISHING_HOOKS, "validation") and proceed(),
                build_loaders=progress.training.build,
                load_loader_states=progress.training.on_built,
                start_training=self._start_training,
                start_epoch=self._start_epoch,
                end_epoch=self._end_epoch,
            ),
            loops.intercept_epoch(
                reset=lambda proceed: self._saved or proceed(),
                start_batches=self._start_batches,
                is_done=lambda proceed: self._stage == "on_train_epoch_end" or proceed(),
                end_batch=self._end_batch,
            ),
            loops.intercept_validation(run=progress.validation.run, build_loaders=progress.validation.build),
        ):
            cleanup.enter_context(interception)

    def start(self, saved: dict[str, Any] | None) -> None:
        """`saved` is this rank's progress in the checkpoint, if there is one."""
        self._saved = saved
        if saved is not None:
            self.progress.training.saved, self.progress.validation.saved = saved["loader"], saved["validation"]

    def state_dict(self) -> dict[str, Any] | None:
        return self.progress.state_dict() or self._saved

    def run_stage(self, proceed: Proceed) -> None:
        """The sanity check, and then the fit."""
        self._is_about_to_run = True
        self.last.start_clock()
        proceed()
        self._at_safe_point()  # for a signal that came after the last epoch

    @property
    def _stage(self) -> str | None:
        return self._saved["stage"] if self._saved else None

    def _run(self, proceed: Proceed) -> None:
        if not self._is_about_to_run:
            return self._run_trial(proceed)
        self._is_about_to_run = False
        if self._saved:
            self._loops.disable_restart_logic()
            in_epoch, in_batch = self._stage != "epoch", self._stage == "on_train_batch_end"
            self._loops.set_counters(self._saved, in_epoch=in_epoch, in_batch=in_batch)
        self.progress.training.on_fit_running()
        try:
            proceed()
        except Exception:
            # A scheduler signals every process of a job, so the loader's workers may be gone.
            if self.stop.number and self.trainer.world_size == 1 and self.progress.is_between_steps:
                self._at_safe_point()
            raise

    def _run_trial(self, proceed: Proceed) -> None:
        """A hook runs the loop, as LearningRateFinder does. That is no part of the fit."""
        if self._saved:
            self.progress.training.drop()
        with self._loops.as_lightnings_own():
            proceed()
        self.progress.is_in_step = False
        self.progress.hooks.clear()

    def _start_training(self, proceed: Proceed) -> None:
        if not self._saved:
            self.progress.mark("epoch")  # for a checkpoint saved in on_train_start
        proceed()
        self._cleanup.enter_context(self.progress.hooks.tracking(self.trainer))
        self.progress.settings.begin()
        if self._stage == "epoch":
            self._restore()
            self._saved = None
        elif not self._saved:
            self.progress.mark("epoch")

    def _start_epoch(self, proceed: Proceed) -> None:
        if not self._saved:
            proceed()
        elif (bar := self.trainer.progress_bar_callback) is not None:
            bar.on_train_epoch_start(self.trainer, self.trainer.lightning_module)

    def _start_batches(self, proceed: Proceed) -> None:
        if not (saved := self._saved):
            proceed()
            self.progress.settings.note()
            self.progress.mark("batch")
            return
        batch, stage, hooks = self._restore(), saved["stage"], self.progress.hooks
        if stage == "on_train_epoch_end":
            return  # `_end_epoch` finishes that
        self._saved = None
        if stage == "on_train_batch_end":
            with hooks.skipping(saved["called"]):
                self._loops.finish_batch(
                    move_data_to_device(saved["outputs"], self.trainer.strategy.root_device), batch
                )
        elif stage == "on_validation_end":
            bar = self.trainer.progress_bar_callback  # it has no validation bar to close in this process
            with hooks.skipping([*saved["called"], *([bar.state_key] if bar else [])]):
                self._loops.finish_validation()
        if stage != "batch":
            self._loops.end_batch()

    def _end_batch(self, proceed: Proceed) -> None:
        loops, progress = self._loops, self.progress
        is_mid_epoch = not loops.is_at_last_batch
        if loops.will_validate:
            with attribute_set(self.trainer, "should_stop", False):
                is_scheduled = loops.will_validate  # Lightning also validates when a fit is told to stop
            if is_mid_epoch and not is_scheduled:
                progress.cut_short("validation")
            else:
                progress.mark("validation", with_metrics=True)
        proceed()
        if is_mid_epoch and loops.is_epoch_done:
            progress.cut_short("batch")
        else:
            progress.mark("batch")
            if is_mid_epoch:
                self._at_safe_point()

    def _end_epoch(self, proceed: Proceed) -> None:
        saved, self._saved = self._saved, None
        with self.progress.hooks.skipping(saved["called"] if saved else []):
            proceed()
        self.progress.settings.note()
        self.progress.mark("epoch")
        self._at_safe_point(is_epoch_end=True)

    def _restore(self) -> Any:
        """Returns the batch last trained on."""
        assert self._saved is not None
        batch, inexact = self.progress.restore(self._saved)
        if inexact:
            self._warn(inexact, is_rank_specific=True)
        return batch

    def _at_safe_point(self, is_epoch_end: bool = False) -> None:
        strategy, number, is_due = self.trainer.strategy, self.stop.number, self.last.is_due(is_epoch_end)
        if strategy.world_size > 1:  # a signal may reach one rank only, and their clocks differ
            mine = torch.tensor([number, is_due], device=strategy.root_device)
            number, is_due = strategy.reduce(mine, reduce_op="max").tolist()
        if number or is_due:
            path = self.last.save()
        if number:
            logger.info(
                f"\nStopped by {signal.Signals(number).name} after step {self.trainer.global_step}; saved {path}"
            )
            raise Interrupted(number)
