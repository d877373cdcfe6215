"""The audit of dynamic innovation as a CUDA graph. In eager code it would take as long as the steps between audits."""

from functools import partial

import torch
from torch import Tensor, nn

from lightning_interventions.execution.graph import replayed
from lightning_interventions.reproducibility.preserve import preserve_buffers, preserve_random_state
from lightning_interventions.rules.base import rule_of
from lightning_interventions.rules.diagnostics import audit_pass, invariants_of


class GraphedAudit:
    """`audit_invariants` for batches of one shape, on a network in training mode whose passes a graph may replay."""

    def __init__(self, network: nn.Module, inputs: Tensor, labels: Tensor) -> None:
        self._inputs, self._labels = inputs.clone(), labels.clone()
        first = next(iter(rule_of(network).parts.layers.values())).weight

        def step() -> tuple[Tensor, Tensor]:
            tensors = {name: each.detach().requires_grad_(each is first) for name, each in network.named_parameters()}
            forward = partial(torch.func.functional_call, network, tensors, self._inputs)
            with preserve_buffers(network), torch.enable_grad():
                return audit_pass(network, forward, self._labels)

        with preserve_random_state():
            self._step = replayed(step)

    def __call__(self, inputs: Tensor, labels: Tensor) -> dict[str, float]:
        self._inputs.copy_(inputs)
        return invariants_of(self._findings(labels), self._findings(labels + 1))

    def _findings(self, labels: Tensor) -> list[Tensor]:
        self._labels.copy_(labels)
        with preserve_random_state():
            return [each.clone() for each in self._step()]
