"""Lottery-ticket rewinding: the model and the learning-rate schedule at one time, to return to after each prune."""

import inspect
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from lightning_interventions.errors import InterventionError
from lightning_interventions.layers.kinds import BatchNorm, InstanceNorm
from lightning_interventions.layers.names import plain_name


def snapshot_model(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in _learned(model).items()}


@torch.no_grad()
def rewind_model(model: nn.Module, earlier: Mapping[str, Tensor]) -> None:
    for name, tensor in _learned(model).items():
        tensor.data.copy_(earlier[name])


def require_rewindable(trainer: Any) -> None:
    for config in trainer.lr_scheduler_configs:
        epoch = inspect.signature(config.scheduler.step).parameters.get("epoch")
        if epoch is not None and epoch.default is epoch.empty:
            raise InterventionError(
                f"{type(config.scheduler).__name__} is told the epoch at each step, so `rewind` cannot take it back. "
                "Use a scheduler from torch.optim.lr_scheduler, which counts by itself."
            )


def snapshot_schedule(trainer: Any) -> dict[str, Any]:
    """The schedulers, and what they set in the optimizers: learning rates, and with some the momentum."""
    groups = [
        [{key: value for key, value in group.items() if key not in ("params", "param_names")} for group in each]
        for each in (optimizer.param_groups for optimizer in trainer.optimizers)
    ]
    schedulers = [(type(each.scheduler).__name__, each.scheduler.state_dict()) for each in trainer.lr_scheduler_configs]
    return deepcopy({"groups": groups, "schedulers": schedulers})


def rewind_schedule(trainer: Any, earlier: Mapping[str, Any]) -> None:
    earlier = deepcopy(earlier)
    for optimizer, groups in zip(trainer.optimizers, earlier["groups"], strict=False):
        # A group that was added since, by unfreezing layers, follows the first.
        scale = float(groups[0]["lr"]) / (float(optimizer.param_groups[0]["lr"]) or 1)
        for group in optimizer.param_groups[len(groups) :]:
            group["lr"] *= scale
        for group, options in zip(optimizer.param_groups, groups, strict=False):
            group.update(options)
    for config, (kind, state) in zip(trainer.lr_scheduler_configs, earlier["schedulers"], strict=False):
        if type(config.scheduler).__name__ == kind:  # StochasticWeightAveraging puts in a scheduler of its own
            config.scheduler.load_state_dict(state)


def _learned(model: nn.Module) -> dict[str, Tensor]:
    """Every parameter, and the running statistics that belong with them. Other buffers may be counters."""
    tensors: dict[str, Tensor] = dict(model.named_parameters())
    for prefix, module in model.named_modules():
        if isinstance(module, BatchNorm | InstanceNorm):
            tensors.update(module.named_buffers(prefix, recurse=False))
    return {plain_name(name): tensor for name, tensor in tensors.items()}
