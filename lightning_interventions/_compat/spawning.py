"""Carrying state from a spawned worker to the main process, to which Lightning returns only weights.

No callback hook runs in the main process. So the worker adds a parcel to its results, and unpickling that
parcel prepares the launcher there to deliver it.
"""

import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from .checks import private
from .wrapping import wrap

Content = dict[str, Any]
Receiver = Callable[[Any, Content], None]
"""Given the main process's Trainer and the content. It must be importable by name."""

_EXTRA = "interventions"


def hand_back(trainer: Any, content: Callable[[], Content], receiver: Receiver) -> None:
    """If this is a spawned worker, have the main process call `receiver` once the weights have arrived."""
    launcher = trainer.strategy.launcher
    if not hasattr(launcher, "get_extra_results") and not _runs_in_a_worker(trainer):
        return

    def with_parcel(get_extra_results: Callable[[Any], dict[str, Any]], trainer: Any) -> dict[str, Any]:
        # In a file: the results go through a pipe that is read only after the worker has ended.
        with tempfile.NamedTemporaryFile(suffix=".pt", delete=False) as file:
            torch.save(content(), file)
        return {**get_extra_results(trainer), _EXTRA: _Parcel(type(launcher), receiver, file.name)}

    wrap(launcher, "get_extra_results", with_parcel)


def _runs_in_a_worker(trainer: Any) -> bool:
    return "multiprocessing" in type(trainer.strategy.launcher).__module__


class _Parcel:
    def __init__(self, launcher: type, receiver: Receiver, path: str) -> None:
        self.launcher, self.receiver, self.path = launcher, receiver, path

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _deliver_parcels(self.launcher)

    def deliver(self, trainer: Any) -> None:
        try:
            content = torch.load(self.path, map_location="cpu", weights_only=True)
        finally:
            Path(self.path).unlink()
        self.receiver(trainer, content)


@cache
def _deliver_parcels(launcher: Any) -> None:
    update = private(launcher, "update_main_process_results")

    def update_and_deliver(self: Any, trainer: Any, extra: dict[str, Any]) -> None:
        parcel = extra.pop(_EXTRA, None)
        update(self, trainer, extra)
        if parcel is not None:
            parcel.deliver(trainer)

    launcher.update_main_process_results = update_and_deliver
