"""The execution path of a new run: the device's, less what its network, data or precision rules out."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

import torch
from torch import nn

from lightning_interventions.data.base import TrainingData
from lightning_interventions.execution.path import ExecutionPath, choose_path, with_own_convolutions
from lightning_interventions.models.survey import Survey, takes_channels_last
from lightning_interventions.models.vit import ViT
from lightning_interventions.rules.base import Rule
from lightning_interventions.rules.step import StepRule

from .config import TrainConfig
from .groups import OwnModelConfig


def path_for(
    config: TrainConfig,
    device: torch.device,
    network: nn.Module,
    found: Survey,
    data: TrainingData,
    rule: Rule,
    callbacks: Sequence[object],
) -> ExecutionPath:
    """`network` has no rule yet, and `found` is its survey."""
    units = found.activations * data.train_count * config.epochs * rule.elementwise_cost
    path = choose_path(config.execution, device, units, config.precision)
    is_ours = isinstance(config.model, OwnModelConfig)
    prunes = any(getattr(callback, "changes_masks", False) for callback in callbacks)
    path = replace(path, sparse_kernels=prunes and path.cpu_kernels and not config.precision.endswith("mixed"))
    if path.channels_last:
        inputs, _ = next(iter(data.probe_batches(2, torch.device("cpu"), 2)))
        if not (found.has_convolutions and (is_ours or takes_channels_last(network, inputs))):
            path = replace(path, channels_last=False, cpu_kernels=path.cpu_kernels and isinstance(network, ViT))
    # A graph would repeat whichever branch a user's code took first, and it holds no rule's own step.
    may_replay = all(map(_may_be_replayed, [rule, *callbacks])) and not isinstance(rule, StepRule)
    if not is_ours or config.data.name == "custom" or not may_replay:
        path = replace(path, cuda_graph=False)
    if config.precision.endswith("mixed"):
        # A fused optimizer unscales inside its step, too late for clipping and for the masks' scores.
        is_fused = path.fused_optimizer and config.precision != "16-mixed" and not config.clip_norm
        path = replace(path, fused_optimizer=is_fused, cpu_kernels=False)
    return with_own_convolutions(path, device, network)


def _may_be_replayed(part: object) -> bool:
    """A user's rule or callback must say so itself, since a replay would skip its hooks without a sign."""
    theirs = takewhile(lambda kind: not kind.__module__.startswith("lightning_interventions."), type(part).__mro__)
    declared = ["capturable" in vars(each) for each in theirs]
    return (not declared or any(declared)) and getattr(part, "capturable", True)
