"""The running averages that Lightning's weight-averaging callbacks keep of the model."""

from collections.abc import Iterable
from typing import Any

from torch.optim.swa_utils import AveragedModel

from lightning_interventions._compat.callbacks import averaged_models
from lightning_interventions.activations.modulation import suspend_modulation
from lightning_interventions.sparsity.bits import zero_outside
from lightning_interventions.sparsity.masks import MaskedParameter, maskable_parameters


def suspend_averages_modulation(trainer: Any) -> None:
    """Before an average loads the weights of a checkpoint, from which the markers have been taken."""
    for average in averaged_models(trainer):
        suspend_modulation(average)


def mask_averages(trainer: Any, live: Iterable[MaskedParameter]) -> None:
    """Apply the live weights' masks to their averages, which would otherwise revive pruned weights."""
    present = {weight.name: mask for weight in live if (mask := weight.mask) is not None}
    for average in averaged_models(trainer):
        for copy in maskable_parameters(average.module if isinstance(average, AveragedModel) else average):
            if copy.name in present:
                for tensor in (copy.parameter, *copy.feedback_weights):
                    zero_outside(tensor, present[copy.name].to(tensor.device))
