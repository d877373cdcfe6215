"""Finds which callbacks had run a hook when a checkpoint was saved in it, so that a resume runs the rest."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_interventions._compat.namespaces import lightning_part

MODULE = "LightningModule"


def _receivers(trainer: Any, hook: str) -> dict[str, Any]:
    """Those whom Lightning calls, by name and in its order."""
    callbacks = lightning_part(trainer, "callbacks")
    monitors = (callbacks.EarlyStopping, callbacks.Checkpoint) if hook == "on_train_epoch_end" else ()
    early = [(c.state_key, c) for c in trainer.callbacks if not isinstance(c, monitors)]
    late = [(c.state_key, c) for c in trainer.callbacks if isinstance(c, monitors)]
    named: dict[str, Any] = {}
    for name, receiver in [*early, (MODULE, trainer.lightning_module), *late]:
        while name in named:  # stateless callbacks may share a key
            name += "'"
        named[name] = receiver
    return named


def running_hooks(trainer: Any) -> dict[str, Any]:
    """Each hook that is running now, and whose it is. Only the stack knows the second."""
    frame, running = inspect.currentframe(), {}
    while frame is not None:
        if frame.f_code.co_name in ("_call_callback_hooks", "_call_lightning_module_hook"):
            names = frame.f_locals
            if names["trainer"] is trainer:
                running[names["hook_name"]] = names.get("callback", trainer.lightning_module)
        frame = frame.f_back
    return running


def already_called(trainer: Any, hook: str) -> list[str] | None:
    """The receivers up to the one whose `hook` is running now, or None if none is."""
    receivers, running = _receivers(trainer, hook), running_hooks(trainer).get(hook)
    places = [place for place, receiver in enumerate(receivers.values()) if receiver is running]
    return list(receivers)[: places[0] + 1] if places else None


@contextmanager
def muted(trainer: Any, hook: str, names: list[str]) -> Iterator[None]:
    """Lightning skips a hook that is not callable."""
    receivers = [receiver for name, receiver in _receivers(trainer, hook).items() if name in names]
    own = [vars(receiver).get(hook) for receiver in receivers]  # as a LambdaCallback has
    for receiver in receivers:
        vars(receiver)[hook] = None
    try:
        yield
    finally:
        for receiver, function in zip(receivers, own, strict=True):
            if function is None:
                del vars(receiver)[hook]
            else:
                vars(receiver)[hook] = function
