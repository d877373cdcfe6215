"""Finds the frozen parts of a LightningModule, which may be a teacher to leave alone or a backbone to act on."""

from collections.abc import Iterable

from torch import nn
from torch.optim import Optimizer
from torchmetrics import Metric

from .names import plain_name


def frozen_children(model: nn.Module, optimizers: Iterable[Optimizer] = ()) -> dict[str, nn.Module]:
    """The children with parameters of which none is trained, in a LightningModule that trains something."""
    optimized = optimized_ids(optimizers)

    def is_trained(module: nn.Module) -> bool:
        return any(p.requires_grad and (not optimized or id(p) in optimized) for p in module.parameters())

    if not hasattr(model, "training_step") or not is_trained(model):
        return {}
    return {
        plain_name(name): child
        for name, child in model.named_children()
        if any(True for _ in child.parameters()) and not is_trained(child)
    }


def optimized_ids(optimizers: Iterable[Optimizer]) -> set[int]:
    return {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}


def metric_modules(model: nn.Module) -> set[nn.Module]:
    """What lies inside a torchmetrics metric, such as the network of FID, is no part of the model."""
    return {part for module in model.modules() if isinstance(module, Metric) for part in module.modules()}
