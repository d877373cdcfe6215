"""Multiply-accumulate counts of a training step, read from a real forward pass."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_interventions.layers.feedback import feedback_weight
from lightning_interventions.reproducibility.preserve import preserve_state

from .base import rule_of
from .layers import Layer


@dataclass
class Macs:
    """Counts for one example, over the Linear and Conv layers that the rule serves."""

    forward: int = 0
    executed: int = 0
    """The forward pass, and the products that the backward pass really forms."""
    protocol: int = 0
    """As `executed`, but a learning twin forms its own product instead of sharing the weight's."""


def count_macs(model: nn.Module, inputs: Tensor) -> Macs:
    rule, macs = rule_of(model), Macs()

    def count(layer: Any, args: tuple[Tensor, ...], output: Tensor) -> None:
        weights_a_value = layer.weight[0].numel()
        product = (args[0] if getattr(layer, "transposed", False) else output).numel() * weights_a_value
        product //= len(inputs)
        executed = product * (1 + layer.weight.requires_grad + args[0].requires_grad)
        macs.forward += product
        macs.executed += executed
        macs.protocol += executed + product * _twin_learns(layer)

    handles = [layer.register_forward_hook(count) for layer in rule.parts.layers.values()]
    try:
        with preserve_state(model), torch.enable_grad():
            model(inputs)
    finally:
        for handle in handles:
            handle.remove()
    macs.executed += rule.extra_macs()
    macs.protocol += rule.extra_macs()
    return macs


def _twin_learns(layer: Layer) -> bool:
    feedback = feedback_weight(layer)
    return feedback is not None and feedback.requires_grad
