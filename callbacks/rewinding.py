"""Lottery-ticket rewinding: the model's values at one time, to return to after each prune."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_interventions.layers.names import plain_name


def snapshot(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in _learned(model).items()}


@torch.no_grad()
def rewind(model: nn.Module, earlier: Mapping[str, Tensor]) -> None:
    for name, tensor in _learned(model).items():
        tensor.data.copy_(earlier[name])


def _learned(model: nn.Module) -> dict[str, Tensor]:
    """Every parameter, and the running statistics that belong with them. Other buffers may be counters."""
    tensors: dict[str, Tensor] = dict(model.named_parameters())
    for prefix, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._NormBase):
            tensors.update(module.named_buffers(prefix, recurse=False))
    return {plain_name(name): tensor for name, tensor in tensors.items()}
