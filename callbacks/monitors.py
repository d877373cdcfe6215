"""Makes ModelCheckpoint and EarlyStopping compare only models at the target sparsity.

A dense model usually scores best, so it would be the one that is kept, and pruning would look like a reason to stop.
"""

import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any

import torch

from lightning_interventions._compat.callbacks import save_last_anyway, skip_early_stopping
from lightning_interventions._compat.namespaces import callbacks_of
from lightning_interventions._compat.wrapping import wrap

# Monitoring one of these is the usual way to keep the latest few checkpoints.
_COUNTERS = ("step", "epoch", "global_step")


class MonitorGate:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._passed_over: set[Any] = set()
        self.stale: dict[str, float] = {}
        """The monitored metrics' values from before the latest change of sparsity."""

    def install(self, cleanup: ExitStack, has_changes_ahead: Callable[[], bool]) -> None:
        def ignores(monitor: Any) -> bool:
            return has_changes_ahead() or self._value(monitor) == self.stale.get(monitor.monitor, math.nan)

        def is_among_best(monitor: Any, original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
            if monitor.save_top_k == -1 or not self._trainer.strategy.reduce_boolean_decision(ignores(monitor)):
                return original(*args, **kwargs)
            self._passed_over.add(monitor)
            if monitor.save_last:
                save_last_anyway(monitor, self._trainer.global_step)
            return False

        for monitor in self._monitors("ModelCheckpoint"):
            cleanup.callback(wrap(monitor, "check_monitor_top_k", partial(is_among_best, monitor)))
        for monitor in self._monitors("EarlyStopping"):
            cleanup.callback(skip_early_stopping(monitor, partial(ignores, monitor)))

    def restart(self) -> None:
        """Forget the best scores so far. The files that they name stay."""
        for monitor in self._monitors("ModelCheckpoint"):
            monitor.best_k_models, monitor.best_model_score, monitor.kth_value = {}, None, _worst(monitor)
            monitor.best_model_path = monitor.kth_best_model_path = ""
        for monitor in self._monitors("EarlyStopping"):
            monitor.best_score, monitor.wait_count = _worst(monitor), 0
        self.stale = {each.monitor: self._value(each) for each in self._monitors("ModelCheckpoint", "EarlyStopping")}

    def save_if_never_validated(self) -> None:
        """If no validation followed the last event, the one model at the target would be lost."""
        passed_over, self._passed_over = self._passed_over, set()
        for monitor in self._monitors("ModelCheckpoint"):
            if monitor in passed_over and not monitor.best_model_path:
                names = (monitor.format_checkpoint_name({}, "unvalidated", number or None) for number in count())
                path = next(name for name in names if not monitor.file_exists(name, self._trainer))
                self._trainer.save_checkpoint(path, monitor.save_weights_only)
                monitor.best_model_path = path
                warnings.warn(f"No validation followed the last event, so the best checkpoint is {path}.", stacklevel=1)

    def note_validation(self) -> None:
        self.stale = {}

    def _value(self, monitor: Any) -> float:
        return float(self._trainer.callback_metrics.get(monitor.monitor, math.nan))

    def _monitors(self, *classes: str) -> list[Any]:
        found = (each for each in callbacks_of(self._trainer, *classes) if each.monitor)
        return [each for each in found if each.monitor not in _COUNTERS and "interventions/" not in each.monitor]


def _worst(monitor: Any) -> torch.Tensor:
    return torch.tensor(math.inf if monitor.mode == "min" else -math.inf)
