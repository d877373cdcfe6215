"""Direct feedback alignment (Nokland, 2016)."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_interventions._compat.onednn import product
from lightning_interventions.errors import InterventionError
from lightning_interventions.reproducibility.streams import stream

from .crossings import require_no_crossing
from .layers import Parts
from .populations import Population, PopulationRule


class DirectFeedbackAlignment(PopulationRule):
    """Each population receives `B e`, where `e` is the error at the output and `B` is fixed and random.

    Later layers and shortcuts see a detached copy of the population, so nothing else reaches it and no
    input gradient is ever computed. Where a layer's input came from no activation module, as after a
    functional ReLU, that input is the population.

    Args:
        shared: use one feedback vector for all positions of a channel.
    """

    stored = ("direct_feedback",)

    def __init__(self, shared: bool = False) -> None:
        if not isinstance(shared, bool):
            raise InterventionError(f"shared must be true or false, not {shared!r}.")
        self.shared = shared
        self._visits: list[tuple[Population, Tensor, Tensor]] = []
        self._has_head = False

    @override
    def attach(self, model: nn.Module, parts: Parts, seed: int) -> None:
        super().attach(model, parts, seed)
        for name, layer in parts.layers.items():
            layer.register_forward_pre_hook(partial(self._before_layer, name))

    @override
    def on_population(self, population: Population, activity: Tensor) -> Tensor:
        detached = activity.detach()
        self._visits.append((population, activity, detached))
        self._has_head = False
        return detached

    @override
    def on_output(self, output: Any) -> Tensor:
        visits, self._visits = self._visits, []
        if not isinstance(output, Tensor):
            raise InterventionError(f"DFA needs a model that returns one tensor, not a {type(output).__name__}.")
        if visits and output is visits[-1][2]:  # a final activation belongs to the head
            output = visits.pop()[1]
        elif visits and not (self._has_head or output.requires_grad):
            last = visits[-1][0].module_name
            raise InterventionError(f"DFA found no layer to be the head after {last!r}: pass exclude=[{last!r}].")
        if any(population.get("direct_feedback") is None for population, _, _ in visits):
            require_no_crossing({p.name: activity for p, activity, _ in visits} | {"the output": output})
        for population, activity, _ in visits:
            output = _Broadcast.apply(output, activity, self._feedback(population, activity, output))
        return output

    @override
    def extra_macs(self) -> int:
        return sum(population.get("direct_feedback").numel() for population in self.populations())

    @override
    def _begin_pass(self, model: nn.Module, args: Any) -> None:
        super()._begin_pass(model, args)
        self._visits = []

    def _before_layer(self, name: str, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.active and args and args[0].grad_fn is not None:
            seen = [detached for _, activity, detached in self._visits if activity is args[0]]
            args = (seen[0] if seen else self.visit(name, layer, args[0]), *args[1:])
        self._has_head = True
        return args

    def _feedback(self, population: Population, activity: Tensor, output: Tensor) -> Tensor:
        """`B` transposed: outputs by cells."""
        batch_dims = output.dim() - 1
        if not 0 < batch_dims < activity.dim() or activity.shape[:batch_dims] != output.shape[:-1]:
            batch_dims = 1
        if activity.shape[0] != output.shape[0]:
            raise InterventionError(f"DFA needs the batch first, in {population.name!r} as in the output.")
        cells = activity.shape[batch_dims:]
        drawn = torch.Size([cells[0], *[1] * (len(cells) - 1)]) if self.shared else cells
        if population.get("direct_feedback") is None:
            generator = stream(self.seed, "feedback", population.name)
            matrix = torch.randn(math.prod(output.shape[batch_dims:]), *drawn, generator=generator)
            dtype = torch.promote_types(activity.dtype, torch.float32)
            population.store("direct_feedback", matrix.to(activity.device, dtype) / math.sqrt(cells.numel()))
        feedback = population.get("direct_feedback")
        population.require_shape(feedback.shape[1:], drawn)
        return feedback


class _Broadcast(torch.autograd.Function):
    """The identity on the output, which hands a projection of its error to one population."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, activity: Tensor, feedback: Tensor) -> Tensor:
        ctx.feedback, ctx.shape = feedback, activity.shape
        return output.clone()

    @staticmethod
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor, Tensor, None]:
        feedback = ctx.feedback
        rows = error.reshape(*ctx.shape[: len(ctx.shape) - feedback.dim() + 1], -1).to(feedback.dtype)
        if feedback.is_contiguous():
            signal = _project(rows, feedback)
        else:  # channels-last: multiply in memory order, so that nothing is copied
            signal = _project(rows, feedback.movedim(1, -1)).movedim(-1, rows.dim() - 1)
        return error, signal.expand(ctx.shape), None


def _project(rows: Tensor, feedback: Tensor) -> Tensor:
    return product(rows, feedback.reshape(len(feedback), -1)).view(*rows.shape[:-1], *feedback.shape[1:])
