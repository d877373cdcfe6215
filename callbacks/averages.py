"""The running averages that Lightning's weight-averaging callbacks keep of the model."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim.swa_utils import AveragedModel

from lightning_interventions.sparsity.bits import zero_outside
from lightning_interventions.sparsity.masks import MaskedParameter, weights


def averages(trainer: Any) -> list[nn.Module]:
    found = (getattr(callback, "_average_model", None) for callback in trainer.callbacks)
    return [model.module if isinstance(model, AveragedModel) else model for model in found if model is not None]


def mask_averages(trainer: Any, live: Iterable[MaskedParameter]) -> None:
    """Apply the live weights' masks to their averages, which would otherwise revive dead weights."""
    present = {weight.name: mask for weight in live if (mask := weight.mask) is not None}
    for average in averages(trainer):
        for copy in weights(average):
            if copy.name in present:
                for tensor in (copy.parameter, *copy.feedback_weights):
                    zero_outside(tensor, present[copy.name].to(tensor.device))
