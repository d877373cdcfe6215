"""What InterventionStrategy adds to Lightning's single-device and DDP strategies."""

import signal
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed
from lightning_utilities import apply_to_collection

from lightning_interventions._compat.namespaces import callbacks_of
from lightning_interventions.console import logger
from lightning_interventions.files import lock_folder, require_known_format, require_writable
from lightning_interventions.phases import Boundary, phases
from lightning_interventions.reproducibility.determinism import deterministic_kernels
from lightning_interventions.strategy.devices.hardware import Hardware
from lightning_interventions.strategy.resume.checkpoint_io import require_room
from lightning_interventions.strategy.resume.last_checkpoint import default_last_path, wants_last_every_epoch
from lightning_interventions.strategy.resume.loops import Fit, extend_loops
from lightning_interventions.strategy.resume.progress import Progress
from lightning_interventions.strategy.resume.signals import Interrupted, StopRequest

if TYPE_CHECKING:
    _Strategy = Any
else:
    _Strategy = object

CHECKPOINT_KEY = "intervention_strategy"
FORMAT_VERSION = 1


class InexactResumeWarning(UserWarning):
    """The resumed run may differ from an uninterrupted one, for the reason given."""


@dataclass(frozen=True)
class Options:
    reset: str
    folder: Path | None
    deterministic: bool


class StrategyMixin(_Strategy):
    options: Options
    hardware: Hardware
    resets: list[Boundary]
    """Each optimizer reset so far, with its step and reason."""

    _cleanup: ExitStack | None = None
    _fit: Fit | None = None
    _last_path: Path | None = None

    def setup_environment(self) -> None:
        self._cleanup = ExitStack()
        if self.options.deterministic:
            self._cleanup.enter_context(deterministic_kernels())
        self._cleanup.enter_context(self.hardware.hide_gpus())
        self.hardware.limit_memory(self.root_device)
        super().setup_environment()
        trainer = self.lightning_module.trainer
        if self.options.folder is not None and _is_real_fit(trainer):
            self._open_folder(trainer, self.options.folder, self._cleanup)

    def setup(self, trainer: Any) -> None:
        if _is_real_fit(trainer):
            assert self._cleanup is not None
            self._choose_last_path(trainer)
            saved = self._saved_progress(trainer)
            self._fit = Fit(Progress(trainer), saved, StopRequest(), self._at_safe_point, self._warn, self._cleanup)
            extend_loops(trainer, self._fit)
            if self.options.reset == "phase":
                phases(trainer).listener = self._reset_optimizers
                self._cleanup.callback(setattr, phases(trainer), "listener", None)
        super().setup(trainer)

    def barrier(self, name: str | None = None) -> None:
        # The only call between Lightning's installing its signal handlers and the sanity check.
        if name == "run-stage" and self._fit and self._cleanup and _is_real_fit(trainer := self._fit.progress.trainer):
            self._cleanup.enter_context(self._fit.stop.listening(trainer._signal_connector._original_handlers))
        super().barrier(name)

    def teardown(self) -> None:
        try:
            super().teardown()
        finally:
            if self._cleanup is not None:
                self._cleanup.close()
                self._cleanup = None

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if "optimizer_states" in checkpoint and self._fit is not None:
            ranks = [self._fit.progress.state_dict() or self._fit.resume]
            if self.world_size > 1:
                mine, ranks = _on_cpu(ranks[0]), [None] * self.world_size
                torch.distributed.all_gather_object(ranks, mine)
            checkpoint[CHECKPOINT_KEY] = {
                "format_version": FORMAT_VERSION,
                "ranks": ranks,
                "phases": list(phases(self._fit.progress.trainer).boundaries),
                "resets": list(self.resets),
                "device": self.root_device.type,
                "threads": torch.get_num_threads(),
            }
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def _open_folder(self, trainer: Any, folder: Path, cleanup: ExitStack) -> None:
        """Lock the folder, and make its checkpoint the default for `fit`'s `ckpt_path`."""
        last, connector = folder / "last.ckpt", trainer._checkpoint_connector
        if self.is_global_zero:
            cleanup.callback(lock_folder(folder).release)
        restore = connector._restore_modules_and_callbacks

        def restore_last_by_default(path: Any = None, weights_only: bool | None = None) -> None:
            is_automatic = path is None and last.exists() and trainer.global_step == 0
            restore(last if is_automatic else path, weights_only)
            if is_automatic and any(each.stopping_reason.value for each in callbacks_of(trainer, "EarlyStopping")):
                trainer.should_stop = True  # that run is finished

        connector._restore_modules_and_callbacks = restore_last_by_default
        cleanup.callback(delattr, connector, "_restore_modules_and_callbacks")

    def _choose_last_path(self, trainer: Any) -> None:
        self._last_path = None
        if self.options.folder is not None:
            self._last_path = self.options.folder / "last.ckpt"
        elif wants_last_every_epoch(trainer):
            self._last_path = self.broadcast(default_last_path(trainer))
        if self._last_path is not None and self.is_global_zero:
            require_writable(self._last_path.parent)
            require_room(self._last_path.parent, self.lightning_module)

    def _saved_progress(self, trainer: Any) -> dict[str, Any] | None:
        checkpoint: Mapping[str, Any] = trainer._checkpoint_connector._loaded_checkpoint
        if not checkpoint:
            return None
        if (saved := checkpoint.get(CHECKPOINT_KEY)) is None:
            self._warn("the checkpoint was not saved by InterventionStrategy, so it holds no random state")
            return None
        require_known_format(trainer.ckpt_path, saved["format_version"], FORMAT_VERSION)
        phases(trainer).boundaries[:] = saved["phases"]
        self.resets = list(saved["resets"])
        if len(saved["ranks"]) != self.world_size:
            self._warn(f"it was saved by {len(saved['ranks'])} processes, and {self.world_size} resume it")
            return None
        if saved["device"] != self.root_device.type:
            self._warn(f"it was saved on {saved['device']}, which rounds differently")
        elif saved["device"] == "cpu" and saved["threads"] != torch.get_num_threads():
            self._warn(f"it was saved with {saved['threads']} threads, and another count rounds differently")
        elif self.world_size > 2:
            self._warn("DDP sums the first step's gradients in another order, which matters beyond two processes")
        return saved["ranks"][self.global_rank]

    def _warn(self, reason: str) -> None:
        if self.is_global_zero:
            warnings.warn(f"This resume cannot be exact: {reason}.", InexactResumeWarning, stacklevel=2)

    def _reset_optimizers(self, boundary: Boundary) -> None:
        # Clearing, not zeroing: NAdam, Rprop, Adagrad and damped SGD start from something other than zero.
        for optimizer in self.optimizers:
            optimizer.state.clear()
            getattr(optimizer, "optim", optimizer).state.clear()  # ZeroRedundancyOptimizer wraps the real one
        self.resets.append(boundary)

    def _at_safe_point(self, is_epoch_end: bool) -> None:
        assert self._fit is not None
        trainer, number = self._fit.progress.trainer, self._fit.stop.number
        if self.world_size > 1:  # a signal may reach one rank only
            number = int(self.reduce(torch.tensor(number, device=self.root_device), reduce_op="max"))
        if number:
            path = self._last_path or self.broadcast(default_last_path(trainer))
            trainer.save_checkpoint(path, weights_only=False)
            logger.info(f"\nStopped by {signal.Signals(number).name} after step {trainer.global_step}; saved {path}")
            raise Interrupted(number)
        if is_epoch_end and self._last_path is not None:
            trainer.save_checkpoint(self._last_path, weights_only=False)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cleanup": None, "_fit": None}


def _is_real_fit(trainer: Any) -> bool:
    """A Tuner's search also calls `fit`, and must neither resume the run nor save over it."""
    finders = callbacks_of(trainer, "LearningRateFinder", "BatchSizeFinder")
    return trainer.state.fn == "fit" and not trainer.fast_dev_run and not any(each._early_exit for each in finders)


def _on_cpu(state: Any) -> Any:
    return apply_to_collection(state, torch.Tensor, torch.Tensor.cpu)
