"""Lightning's fit, epoch and validation loops, which have no public interface at all."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .checks import require
from .interception import Around, intercepted, suspended
from .namespaces import lightning_part


class Loops:
    """One Trainer's loops. Creating it checks every name that its methods use."""

    def __init__(self, trainer: Any) -> None:
        require(trainer, "fit_loop.epoch_loop.val_loop", "lightning_module._current_fx_name")
        require(trainer.lightning_module, "_on_before_batch_transfer")
        require(trainer, "_logger_connector.on_batch_end", "_logger_connector.update_train_step_metrics")
        require(trainer, "_logger_connector._first_loop_iter")
        self._trainer, self._calls = trainer, lightning_part(trainer, "trainer.call")
        require(self._calls, "_call_callback_hooks", "_call_lightning_module_hook")
        self._fit = fit = trainer.fit_loop
        self._epoch, self._validation = epoch, validation = fit.epoch_loop, fit.epoch_loop.val_loop
        for loop in (fit, epoch, validation):
            require(loop, "_restarting", "_loaded_from_state_dict", "_resuming_from_checkpoint")
        require(fit, "_combined_loader", "_data_fetcher", "epoch_progress")
        require(epoch, "_batches_that_stepped", "_skip_next_val", "_results.batch", "batch_progress.is_last_batch")
        require(epoch, "_num_ready_batches_reached", "_should_check_val_fx", "batch_progress.increment_completed")
        require(validation, "_combined_loader", "_last_val_dl_reload_epoch", "_on_evaluation_end")
        for progress in (fit.epoch_progress, epoch.batch_progress):
            require(progress, "total", "current.ready", "current.started", "current.processed", "current.completed")

    def intercept_fit(
        self,
        *,
        run: Around,
        is_done: Around,
        build_loaders: Around,
        load_loader_states: Around,
        start_training: Around,
        start_epoch: Around,
        end_epoch: Around,
    ) -> Any:
        """A context manager. `load_loader_states` comes between building the loaders and their first `iter`."""
        return intercepted(
            self._fit,
            run=run,
            done=is_done,
            setup_data=build_loaders,
            _load_combined_loader_states=load_loader_states,
            on_run_start=start_training,
            on_advance_start=start_epoch,
            on_advance_end=end_epoch,
        )

    def intercept_epoch(self, *, reset: Around, start_batches: Around, is_done: Around, end_batch: Around) -> Any:
        """A context manager. `end_batch` follows `on_train_batch_end`, and includes any validation."""
        return intercepted(self._epoch, reset=reset, on_run_start=start_batches, done=is_done, on_advance_end=end_batch)

    def intercept_validation(self, *, run: Around, build_loaders: Around) -> Any:
        return intercepted(self._validation, run=run, setup_data=build_loaders)

    @contextmanager
    def as_lightnings_own(self) -> Iterator[None]:
        with ExitStack() as undo:
            for loop in (self._fit, self._epoch, self._validation):
                undo.enter_context(suspended(loop))
            yield

    def disable_restart_logic(self) -> None:
        """Lightning guesses from its counters what a checkpoint left undone, and the strategy knows."""
        for loop in (self._fit, self._epoch, self._validation):
            loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False

    def counters(self) -> dict[str, Any]:
        batches = self._epoch.batch_progress
        return {
            "epoch": self._trainer.current_epoch,
            "batches": batches.current.ready,
            "total_batches": batches.total.ready,
            "is_last_batch": batches.is_last_batch,
            "batches_that_stepped": self._epoch._batches_that_stepped,
        }

    def set_counters(self, counters: dict[str, Any], *, in_epoch: bool, in_batch: bool) -> None:
        epochs, batches = self._fit.epoch_progress, self._epoch.batch_progress
        for tracker in (epochs.total, epochs.current):
            tracker.ready = tracker.started = counters["epoch"] + in_epoch
            tracker.processed = tracker.completed = counters["epoch"]
        for tracker, count in ((batches.total, counters["total_batches"]), (batches.current, counters["batches"])):
            tracker.ready = tracker.started = tracker.processed = count
            tracker.completed = count - in_batch
        batches.is_last_batch = counters["is_last_batch"]
        self._epoch._batches_that_stepped = counters["batches_that_stepped"]

    def set_current_epoch(self, epoch: int) -> None:
        self._fit.epoch_progress.current.completed = epoch

    @property
    def running_hook(self) -> str | None:
        """The hook that Lightning is calling now."""
        return self._trainer.lightning_module._current_fx_name

    @property
    def is_at_last_batch(self) -> bool:
        return self._epoch._num_ready_batches_reached()

    @property
    def is_epoch_done(self) -> bool:
        return self._epoch.done

    @property
    def will_validate(self) -> bool:
        return not self._epoch._skip_next_val and self._epoch._should_check_val_fx(self._fit._data_fetcher)

    def drop_training_loaders(self) -> None:
        """Lightning builds them again when it next needs them."""
        self._fit._combined_loader = None

    def drop_validation_loaders(self) -> None:
        self._validation._combined_loader = None

    def build_validation_loaders(self) -> None:
        self._trainer.validating = True
        self._validation.setup_data()
        self._trainer.training = True

    @property
    def validation_loaders(self) -> list[Any] | None:
        """Once they are built: a new list for each build."""
        combined = self._validation._combined_loader
        return None if combined is None else combined.flattened

    @property
    def validation_reloaded_at(self) -> float:
        """The epoch from which `reload_dataloaders_every_n_epochs` is counted."""
        return self._validation._last_val_dl_reload_epoch

    @validation_reloaded_at.setter
    def validation_reloaded_at(self, epoch: float) -> None:
        self._validation._last_val_dl_reload_epoch = epoch

    def to_device(self, batch: Any) -> Any:
        """A loader's batch as the hooks get it."""
        trainer = self._trainer
        batch = trainer.lightning_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
        return trainer.strategy.batch_to_device(batch)

    def finish_batch(self, outputs: Any, batch: Any) -> None:
        """What Lightning does with a batch from `on_train_batch_end` on, up to `end_batch`."""
        trainer, batches = self._trainer, self._epoch.batch_progress
        self._epoch._results.batch = batch
        arguments = ("on_train_batch_end", outputs, batch, batches.current.ready - 1)
        self._calls._call_callback_hooks(trainer, *arguments)
        self._calls._call_lightning_module_hook(trainer, *arguments)
        trainer._logger_connector.on_batch_end()
        batches.increment_completed()
        trainer._logger_connector.update_train_step_metrics()

    def finish_validation(self) -> None:
        """What Lightning does from `on_validation_end` on. The next `end_batch` will not validate again."""
        self._trainer.validating = True
        self._validation._on_evaluation_end()
        self._trainer.training = True
        self._trainer._logger_connector._first_loop_iter = False
        self._epoch._skip_next_val = True

    def end_batch(self) -> None:
        self._epoch.on_advance_end(self._fit._data_fetcher)
