"""Stops a run whose loss or weights are no longer finite."""

from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor
from torch.nn.utils import get_total_norm
from typing_extensions import override

# Each look makes the host wait for the GPU.
BATCHES_BETWEEN_CHECKS = 25


class Diverged(Exception):
    """The message says when."""


class DivergenceGuard(Callback):
    """It always checks at an epoch's last batch, so no epoch's checkpoint holds a diverged model."""

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if not trainer.is_last_batch and (batch_idx + 1) % BATCHES_BETWEEN_CHECKS:
            return
        watched = [pl_module.train_loss.mean_value]  # the epoch's sum, so no batch is missed
        if trainer.is_last_batch:
            # Not the `state_dict`, which also has entries on the CPU, such as modulation's.
            watched += [*pl_module.parameters(), *pl_module.buffers()]
        is_finite = _are_finite(watched)
        if not trainer.strategy.reduce_boolean_decision(is_finite):
            raise Diverged(
                f"The loss or the weights stopped being finite by step {trainer.global_step}, "
                f"in epoch {trainer.current_epoch + 1}."
            )


def _are_finite(tensors: list[Tensor]) -> bool:
    """The largest magnitude takes a few kernels for all the tensors of one type, where `isfinite` takes five each."""
    floats = [each.detach() for each in tensors if each.numel() and (each.is_floating_point() or each.is_complex())]
    return bool(get_total_norm(floats, torch.inf).isfinite())
