"""Measurements of a rule. Each works on temporary copies of the model's tensors, so none leaves a trace."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from lightning_interventions._compat.autograd import tensors_in
from lightning_interventions.activations.calls import in_backward
from lightning_interventions.arguments import require_integer
from lightning_interventions.errors import InterventionError
from lightning_interventions.layers.feedback import feedback_weight
from lightning_interventions.layers.kinds import is_transposed_linear
from lightning_interventions.reproducibility.attributes import preserve_attributes
from lightning_interventions.reproducibility.preserve import preserve_state
from lightning_interventions.reproducibility.settings import attribute_set
from lightning_interventions.sparsity.dense_gradients import dense_gradients

from .base import rule_of
from .composites.calls import has_torchs_forward, open_up, products
from .composites.matrix import Weighted, owner
from .dynamic import DynamicInnovation
from .feedback import FeedbackRule
from .step import StepRule, training_step


def alignment(model: nn.Module, batches: Sequence[tuple[Tensor, Tensor]], layers: int) -> float:
    """How well the rule's gradient of the cross-entropy points along the exact one.

    Args:
        model: A converted classifier.
        batches: Pairs of inputs and labels, over which both gradients are summed.
        layers: How many of the first layers to measure, frozen or not.

    Returns:
        The cosine between the two gradients, averaged over those layers.

    Examples:
        >>> from lightning_interventions.rules import convert
        >>> model = convert(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)), "bp")
        >>> round(alignment(model, [(torch.ones(2, 4), torch.tensor([0, 1]))], layers=1), 6)
        1.0
    """
    return _mean(layer_alignments(model, batches, require_integer("layers", layers, least=1)))


def layer_alignments(
    model: nn.Module, batches: Sequence[tuple[Tensor, Tensor]], layers: int | None = None
) -> dict[str, float]:
    """As `alignment`, for each layer by itself.

    Args:
        model: A converted classifier.
        batches: Pairs of inputs and labels, over which both gradients are summed.
        layers: How many of the first layers to measure; by default all.

    Returns:
        The cosine by layer name, in the model's order. It is 0 for a layer that gets no gradient.

    Examples:
        >>> from lightning_interventions.rules import convert
        >>> model = convert(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)), "shallow")
        >>> found = layer_alignments(model, [(torch.ones(2, 4), torch.tensor([0, 1]))])
        >>> {name: round(cosine, 6) for name, cosine in found.items()}
        {'0': 0.0, '2': 1.0}
    """
    rule, batches = rule_of(model), list(batches)
    measured = dict(list(rule.parts.matrices.items())[:layers])

    def gradients(exact: bool) -> list[Tensor]:
        with _training_only(model, list(measured.values())), rule.exact() if exact else nullcontext():
            if exact and isinstance(rule, FeedbackRule):
                for layer in rule.parts.matrices.values():  # the rule's own draws must not shift dropout's
                    owner(layer)[0].register_forward_pre_hook(lambda _, args, at=layer: (rule.feedback(at), args)[1])
            for inputs, labels in batches:
                if isinstance(rule, StepRule):
                    loss = training_step(model, _apart(inputs), labels)[0] * len(labels)
                else:
                    loss = functional.cross_entropy(model(_apart(inputs)), labels, reduction="sum")
                if loss.requires_grad:  # the rule may teach none of these layers
                    loss.backward()
            weights = (layer.weight for layer in measured.values())
            return [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]

    return dict(zip(measured, _cosines(gradients(exact=False), gradients(exact=True)), strict=True))


def feedback_cosine(model: nn.Module) -> float | None:
    """How well the feedback weights Q match the forward weights W.

    Args:
        model: A converted model.

    Returns:
        cos(W, Q) averaged over the layers, or None for a rule that has no Q.

    Examples:
        >>> from lightning_interventions.rules import convert
        >>> layer = convert(nn.Linear(4, 3), "kp")
        >>> layer.weight_feedback.data = -2 * layer.weight.data
        >>> round(feedback_cosine(layer), 6)
        -1.0
    """
    cosines = layer_feedback_cosines(model)
    return _mean(cosines) if cosines else None


def layer_feedback_cosines(model: nn.Module) -> dict[str, float]:
    """As `feedback_cosine`, for each layer by itself.

    Args:
        model: A converted model.

    Returns:
        cos(W, Q) by layer name, for the layers that have a Q.

    Examples:
        >>> from lightning_interventions.rules import convert
        >>> list(layer_feedback_cosines(convert(nn.GRUCell(4, 3), "fa")))
        ['weight_ih', 'weight_hh']
    """
    rule = rule_of(model)
    layers = rule.parts.matrices
    if not isinstance(rule, FeedbackRule):
        layers = {name: layer for name, layer in layers.items() if feedback_weight(*owner(layer)) is not None}
    with _on_copies(model) if layers else nullcontext(), torch.no_grad():
        feedback = rule.feedback if isinstance(rule, FeedbackRule) else lambda layer: layer.weight_feedback
        cosines = _cosines([layer.weight for layer in layers.values()], list(map(feedback, layers.values())))
    return dict(zip(layers, cosines, strict=True))


def audit_invariants(model: nn.Module, inputs: Tensor, labels: Tensor) -> dict[str, float]:
    """Dynamic innovation's invariants on one batch. Leakage comes from a second pass with every label changed.

    Args:
        model: A classifier under `dynamic` or one of its controls.
        inputs: A batch.
        labels: Its class numbers.

    Returns:
        `instruction_error`, `traffic_ratio`, `soma_slope`, `traffic_to_instruction` and `leakage`, each the worst
        over the populations.

    Examples:
        >>> from lightning_interventions.rules import convert
        >>> model = convert(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)), "dynamic")
        >>> found = audit_invariants(model, torch.eye(4), torch.tensor([0, 1, 2, 0]))
        >>> round(found["traffic_to_instruction"], 3), found["instruction_error"] < 1e-4, found["leakage"]
        (4.0, True, 0.0)
    """
    rule = rule_of(model)
    if not isinstance(rule, DynamicInnovation):
        raise InterventionError(f"Only dynamic innovation has invariants to audit, not {type(rule).__name__}.")

    def findings(labels: Tensor) -> tuple[Tensor, Tensor]:
        with preserve_state(model):  # it keeps a calibration that the first pass makes, for the second
            return audit_pass(model, partial(model, _apart(inputs)), labels)

    with _training_only(model, list(rule.parts.layers.values())[:1]):
        return invariants_of(findings(labels), findings(labels + 1))


def audit_pass(model: nn.Module, forward: Callable[[], Tensor], labels: Tensor) -> tuple[Tensor, Tensor]:
    """The worst invariants of one pass, and all its units' sums. A label past the last class stands for the first."""
    findings: list[tuple[Tensor, Tensor]] = []
    with attribute_set(rule_of(model), "findings", findings):
        logits = forward()
        functional.cross_entropy(logits, labels % logits.shape[1]).backward()
    invariants, sums = zip(*findings, strict=True)
    return torch.stack(invariants).amax(0), torch.cat([each.flatten() for each in sums])


def invariants_of(findings: Sequence[Tensor], relabelled: Sequence[Tensor]) -> dict[str, float]:
    """From an `audit_pass`, and another with every label changed."""
    names = ("instruction_error", "traffic_ratio", "soma_slope", "traffic_to_instruction")
    leakage = (findings[1] - relabelled[1]).abs().max()
    return dict(zip(names, findings[0].tolist(), strict=True)) | {"leakage": leakage.item()}


@dataclass
class Macs:
    """Multiply-accumulates for one example, in the products with the weights that the rule serves."""

    forward: int = 0
    executed: int = 0
    """The forward pass, and the products that the backward pass really forms."""
    protocol: int = 0
    """As `executed`, but a feedback weight that learns forms its own product instead of sharing its weight's."""


def count_macs(model: nn.Module, inputs: Tensor) -> Macs:
    """Count the multiply-accumulates of a training step, by running one.

    Args:
        model: A converted model.
        inputs: A batch. What a step costs whatever its size, as a mirror does, is divided among its examples.

    Returns:
        The counts for one example. `forward` is the forward pass, and `executed` is the whole step. `protocol` also
        counts a separate product for each feedback weight that learns.

    Examples:
        >>> from lightning_interventions.rules import convert
        >>> count_macs(convert(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)), "kp"), torch.ones(2, 4))
        Macs(forward=56, executed=136, protocol=192)
    """
    rule = rule_of(model)
    with _on_copies(model), torch.enable_grad():
        macs = _own_step_macs(model, inputs) if isinstance(rule, StepRule) else _layer_macs(model, inputs)
        executed = (macs.executed + rule.step_macs()) // len(inputs) + rule.extra_macs()
    return Macs(macs.forward // len(inputs), executed, executed + macs.protocol // len(inputs))


def _layer_macs(model: nn.Module, inputs: Tensor) -> Macs:
    """For the whole batch. `protocol` holds only what it adds to `executed`."""
    parts, macs = rule_of(model).parts, Macs()

    def note(module: nn.Module, weight_name: str, product: int, sends: bool, output: Tensor) -> None:
        macs.forward += 0 if in_backward() else product
        macs.executed += product
        learns = getattr(module, weight_name).requires_grad

        def count_backward(_: Any) -> None:
            macs.executed += product * (learns + sends)
            macs.protocol += product * (learns and isinstance(feedback_weight(module, weight_name), nn.Parameter))

        if results := [each for each in tensors_in(output) if each.requires_grad]:
            torch.autograd.graph.register_multi_grad_hook(results, count_backward, mode="any")

    def count(layer: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        positions = (args[0] if getattr(layer, "transposed", is_transposed_linear(layer)) else output).numel()
        note(layer, "weight", positions * layer.weight[0].numel(), args[0].requires_grad, output)
        return output.clone()  # a change in place would drop the hook of a view

    def count_composite(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        for product in products(module, args, kwargs):
            note(module, *product, output)

    for layer in parts.layers.values():
        layer.register_forward_hook(count)
    for module in parts.composites.values():
        module.register_forward_hook(count_composite, with_kwargs=True)
        if isinstance(module, nn.MultiheadAttention) and has_torchs_forward(module):
            open_up(module)  # so that `out_proj` is called
    outputs = tensors_in(model(_apart(inputs)))
    torch.autograd.backward([output.sum() for output in outputs if output.requires_grad])
    return macs


def _own_step_macs(model: nn.Module, inputs: Tensor) -> Macs:
    """Such a rule forms its products in any way, so every matrix product and convolution is counted."""
    with attribute_set(torch.backends.mkldnn, "enabled", False):  # the counter does not know oneDNN's product
        with FlopCounterMode(display=False) as prediction, torch.no_grad():
            outputs = model(inputs)
        labels = outputs.argmax(1) if outputs.dim() > 1 else outputs
        with FlopCounterMode(display=False) as step:
            training_step(model, inputs.detach(), labels)[0].backward()
    return Macs(prediction.get_total_flops() // 2, step.get_total_flops() // 2)


@contextmanager
def _on_copies(model: nn.Module) -> Iterator[None]:
    """No weight, buffer, gradient, hook, counter or draw outlasts the block, whatever a rule or a layer does."""
    with preserve_attributes(*model.modules(), rule_of(model), tensors=True), preserve_state(model):
        rule_of(model).is_measured = True
        yield


@contextmanager
def _training_only(model: nn.Module, layers: Sequence[Weighted]) -> Iterator[None]:
    """Training passes on copies, in which `layers` learn and later parameters form no gradient."""
    with _on_copies(model), torch.enable_grad(), dense_gradients():
        model.train()
        # Earlier parameters stay as they are: a reentrant checkpoint needs an input that requires a gradient.
        remaining = {layer.weight for layer in layers}
        for parameter in model.parameters():
            parameter.requires_grad_(parameter in remaining or (parameter.requires_grad and bool(remaining)))
            remaining.discard(parameter)
        yield


def _apart(inputs: Any) -> Any:
    """`inputs` outside their graph, so that a backward pass leaves no gradient on whatever made them."""
    return inputs.detach().requires_grad_(inputs.requires_grad) if isinstance(inputs, Tensor) else inputs


@torch.no_grad()
def _cosines(lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> list[float]:
    return [
        functional.cosine_similarity(left.double().flatten(), right.double().flatten(), dim=0, eps=1e-150).item()
        for left, right in zip(lefts, rights, strict=True)
    ]


def _mean(values: dict[str, float]) -> float:
    return torch.tensor(list(values.values()), dtype=torch.float64).mean().item()
