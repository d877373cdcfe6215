"""The step under which `self.log` files its values."""

from typing import Any

from .checks import private


def logging_step(trainer: Any) -> int:
    return private(trainer.fit_loop.epoch_loop, "_batches_that_stepped")
