"""Measurements of a rule. None changes the model, its gradients or a random stream."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_interventions.errors import InterventionError
from lightning_interventions.reproducibility.preserve import preserve_state

from .base import rule_of
from .dynamic import DynamicInnovation
from .feedback import FeedbackRule


def alignment(model: nn.Module, batches: Sequence[tuple[Tensor, Tensor]], layers: int) -> float:
    """The cosine between the rule's gradient and the exact one, averaged over the first `layers` layers."""
    rule = rule_of(model)
    weights = [layer.weight for layer in rule.parts.layers.values()][:layers]

    def gradients() -> list[Tensor]:
        totals = [torch.zeros_like(weight) for weight in weights]
        with _probing(model, weights):
            for inputs, labels in batches:
                loss = functional.cross_entropy(model(inputs), labels, reduction="sum")
                torch._foreach_add_(totals, torch.autograd.grad(loss, weights))
        return totals

    estimates = gradients()
    with rule.exact():
        return _mean_cosine(estimates, gradients())


def feedback_cosine(model: nn.Module) -> float | None:
    """cos(W, Q) averaged over the layers, or None for a rule that has no Q."""
    rule = rule_of(model)
    if not isinstance(rule, FeedbackRule):
        return None
    layers = rule.parts.layers.values()
    return _mean_cosine([layer.weight for layer in layers], [rule.feedback(layer) for layer in layers])


def audit_invariants(model: nn.Module, inputs: Tensor, labels: Tensor) -> dict[str, float]:
    """Dynamic innovation's invariants on one batch, each the worst over the populations.

    Leakage comes from a second pass in which every label is changed.
    """
    rule = rule_of(model)
    if not isinstance(rule, DynamicInnovation):
        raise InterventionError(f"Only dynamic innovation has invariants to audit, not {type(rule).__name__}.")
    first = next(iter(rule.parts.layers.values())).weight

    def findings(label_shift: int) -> tuple[tuple[Tensor, ...], ...]:
        found: list[tuple[Tensor, Tensor]] = []
        rule.findings = found
        try:
            with _probing(model, [first]):
                logits = model(inputs)
                loss = functional.cross_entropy(logits, (labels + label_shift) % logits.shape[1])
                torch.autograd.grad(loss, first)
        finally:
            rule.findings = None
        return tuple(zip(*found, strict=True))

    (invariants, sums), (_, relabelled_sums) = findings(0), findings(1)
    leakage = torch.stack([(a - b).abs().max() for a, b in zip(sums, relabelled_sums, strict=True)]).max()
    names = ("instruction_error", "traffic_ratio", "soma_slope", "traffic_to_instruction")
    return dict(zip(names, torch.stack(invariants).amax(0).tolist(), strict=True)) | {"leakage": leakage.item()}


@contextmanager
def _probing(model: nn.Module, weights: Sequence[Tensor]) -> Iterator[None]:
    """Training passes that leave no trace, and form no gradient beyond those of `weights`."""
    wanted = set(weights)
    resting = [p for p in model.parameters() if p.requires_grad and p not in wanted]
    with preserve_state(model), torch.enable_grad():
        model.train()
        for parameter in resting:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in resting:
                parameter.requires_grad_(True)


@torch.no_grad()
def _mean_cosine(lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> float:
    cosines = [
        functional.cosine_similarity(left.double().flatten(), right.double().flatten(), dim=0, eps=1e-150)
        for left, right in zip(lefts, rights, strict=True)
    ]
    return torch.stack(cosines).mean().item()
