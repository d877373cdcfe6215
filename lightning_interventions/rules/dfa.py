"""Direct feedback alignment (Nokland, 2016)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_interventions._compat.onednn import product
from lightning_interventions.activations.calls import in_backward, in_checkpoint
from lightning_interventions.errors import InterventionError
from lightning_interventions.layers.kinds import is_layer
from lightning_interventions.reproducibility.streams import stream

from .graph_walks import Edge, edge_of, upstream
from .parts import Parts
from .populations import Pass, Population, PopulationRule

_POPULATION = "dfa_population"
"""Marks a population in autograd's graph: with None if it ignores the error that reaches it, else with its name."""


@dataclass
class _Target:
    """A population that waits for the output's error. It holds no activity, which checkpointing means to free."""

    population: Population
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    source: Edge | None = None
    anchor: Tensor | None = None


@dataclass(eq=False)
class _DirectPass(Pass):
    targets: list[_Target] = field(default_factory=list)
    latest: tuple[Population, Tensor] | None = None
    has_head: bool = False
    final_activation: Population | None = None
    output_shape: torch.Size = field(default_factory=torch.Size)
    error: Tensor | None = None


class DirectFeedbackAlignment(PopulationRule):
    """Each population receives `B e`, where `e` is the error at the output and `B` is fixed and random.

    No other error reaches a population, and layers see a detached input, so they compute no input gradient.
    Where a layer's input came from no activation module, as after a functional ReLU, that input is the population.

    Args:
        shared: Use one feedback vector for all positions of a channel.

    Example:
        >>> from lightning_interventions.rules import convert
        >>> model = convert(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)), DirectFeedbackAlignment())
        >>> model(torch.ones(5, 4)).sum().backward()
        >>> model.state_dict()["1.direct_feedback_0"].shape
        torch.Size([3, 8])
    """

    stored = ("direct_feedback",)
    _pass_type = _DirectPass
    _has_detached = False

    def __init__(self, shared: bool = False) -> None:
        if not isinstance(shared, bool):
            raise InterventionError(f"shared must be true or false, not {shared!r}.")
        self.shared = shared

    @override
    def attach(self, model: nn.Module, parts: Parts, seed: int) -> None:
        super().attach(model, parts, seed)
        for name, module in model.named_modules():
            if name in parts.layers:
                module.register_forward_pre_hook(partial(self._in_training, self._before_layer, name))
                module.register_forward_hook(partial(self._in_training, self._after_layer))
            elif is_layer(module):
                module.register_forward_pre_hook(partial(self._in_training, self._note_head))
            elif name in parts.populations and getattr(module, "is_population", False):
                module.register_forward_pre_hook(partial(self._in_training, self._detach_shortcuts))

    @override
    def on_population(self, population: Population, activity: Tensor) -> Tensor:
        if self._running is None:
            if population not in self._repeating.deferred:  # only the values of this repeat are used
                return activity
            return _cut(activity, self._teacher(self._repeating, self._target(population, activity)))[0]
        if not _learns(activity):
            return activity
        target = self._target(population, activity)
        activity, target.anchor = _cut(activity, self._teacher(self._running, target))
        return self._on_deferred(population, activity)

    @override
    def _on_deferred(self, population: Population, activity: Tensor) -> Tensor:
        if self._running is not None:
            self._running.latest, self._running.has_head = (population, activity), False
        return activity

    @override
    def on_output(self, output: Any) -> Tensor:
        run: _DirectPass = self._running
        targets, latest, run.targets, run.latest = run.targets, run.latest, [], None
        if not isinstance(output, Tensor):
            raise InterventionError(f"DFA needs a model that returns one tensor, not a {type(output).__name__}.")
        if latest and output is latest[1]:  # a final activation belongs to the head
            run.final_activation = latest[0]
        elif latest and not run.has_head and not _learns(output):
            last = latest[0].module_name
            raise InterventionError(f"DFA found no layer to be the head after {last!r}: pass exclude=[{last!r}].")
        run.output_shape = output.shape
        hidden = [target for target in targets if target.population != run.final_activation]
        if any(target.population.get("direct_feedback") is None for target in hidden):
            sources = {target.population.name: target.source for target in targets if target.source}
            _require_no_crossing(sources | {"the output": edge_of(output)})
        for target in hidden:
            self._prepare_feedback(target, run.output_shape)
        anchors = [target.anchor for target in hidden]
        return _Broadcast.apply(run, output, *anchors) if anchors or run.deferred else output

    @override
    def extra_macs(self) -> int:
        return sum(population.get("direct_feedback").numel() for population in self.populations())

    def _before_layer(self, name: str, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        self._note_head()
        self._has_detached = False
        population = self._identify(name, layer, args[0]) if args else None
        if population is None or not (torch.is_grad_enabled() and args[0].requires_grad):
            return None
        inputs, run = args[0], self._running or self._repeating
        if population in run.deferred:
            # A reentrant checkpoint's backward pass finds the populations only through the layers, so none detaches.
            if not isinstance(inputs, nn.Parameter) and (_learns(inputs) or _is_new_leaf(inputs)):
                _override_gradient(inputs, self._teacher(run, self._target(population, inputs)))
            return None
        if inputs.is_leaf:
            return None
        if self._running is not None and _learns(inputs):
            self._teach_input(population, inputs)
        self._has_detached = True
        return inputs.detach(), *args[1:]

    def _teach_input(self, population: Population, inputs: Tensor) -> None:
        target = self._target(population, inputs)
        teacher = self._teacher(self._running, target)
        if self._running.deferred or any(map(_is_checkpoint, upstream([edge_of(inputs)], _is_population))):
            # A reentrant checkpoint hides whether its output is a population already, and its shortcuts too.
            _override_gradient(inputs, teacher)
            teacher = partial(_zeros, target.shape, target.dtype, target.device)
        else:
            _marks(inputs)[inputs.output_nr] = population.name
        target.anchor = _Tap.apply(inputs, teacher)[1]

    def _after_layer(self, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        """A reentrant checkpoint learns only if its input requires a gradient, so a frozen layer must not end that."""
        if self._has_detached and not output.requires_grad:
            return _cut(output.detach().requires_grad_(), lambda _: None)[0]
        return output

    def _note_head(self, *_: Any) -> None:
        if self._running is not None:
            self._running.has_head = True

    def _detach_shortcuts(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Spares a gradient that would be ignored."""
        if in_checkpoint() or in_backward():
            return None
        is_idle = [isinstance(arg, Tensor) and not arg.is_leaf and not _learns(arg) for arg in args[1:]]
        return *args[:1], *(arg.detach() if idle else arg for arg, idle in zip(args[1:], is_idle, strict=True))

    def _target(self, population: Population, activity: Tensor) -> _Target:
        target = _Target(population, activity.shape, activity.dtype, activity.device)
        if self._running is not None:
            target.source = edge_of(activity)
            self._running.targets.append(target)
        elif population != self._repeating.final_activation:
            self._prepare_feedback(target, self._repeating.output_shape)
        return target

    @staticmethod
    def _teacher(run: _DirectPass, target: _Target) -> Callable[[Tensor | None], Tensor | None]:
        """From the error that autograd brings to a population, the error that it learns from."""
        population, shape, dtype, device = target.population, target.shape, target.dtype, target.device

        def teach(arriving: Tensor | None) -> Tensor | None:
            if population == run.final_activation:
                return arriving
            if run.error is None:
                return _zeros(shape, dtype, device)
            return _project(run.error, population.get("direct_feedback"), shape).to(dtype).expand(shape)

        return teach

    def _prepare_feedback(self, target: _Target, output: torch.Size) -> None:
        """Draw `B` transposed, outputs by units, or check the one that was drawn."""
        population, shape = target.population, target.shape
        batch_dims = len(output) - 1
        if not 0 < batch_dims < len(shape) or shape[:batch_dims] != output[:-1]:
            batch_dims = 1
        if shape[0] != output[0]:
            raise InterventionError(f"DFA needs the batch first, in {population.name!r} as in the output.")
        units = shape[batch_dims:]
        drawn = torch.Size([units[0], *[1] * (len(units) - 1)]) if self.shared else units
        if population.get("direct_feedback") is None:
            generator = stream(self.seed, "feedback", population.name)
            matrix = torch.randn(math.prod(output[batch_dims:]), *drawn, generator=generator)
            dtype = torch.promote_types(target.dtype, torch.float32)
            population.store("direct_feedback", matrix.to(target.device, dtype) / math.sqrt(units.numel()))
        population.require_shape(population.get("direct_feedback").shape[1:], drawn)


class _Tap(torch.autograd.Function):
    """The identity, whose backward pass is `teach`. Its second output is an empty anchor for `_Broadcast`."""

    @staticmethod
    def forward(ctx: Any, activity: Tensor, teach: Any) -> tuple[Tensor, Tensor]:
        ctx.teach = teach
        ctx.set_materialize_grads(False)
        return activity.detach(), activity.new_empty(0)

    @staticmethod
    def backward(ctx: Any, arriving: Tensor | None, _: None) -> tuple[Tensor | None, None]:
        return ctx.teach(arriving), None


class _Broadcast(torch.autograd.Function):
    """The identity on the output, which notes its error and leads the backward pass to every population."""

    @staticmethod
    def forward(ctx: Any, run: _DirectPass, output: Tensor, *anchors: Tensor) -> Tensor:
        ctx.run, ctx.count = run, len(anchors)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor | None, ...]:
        ctx.run.error = error
        return None, error, *[None] * ctx.count


def _project(error: Tensor, feedback: Tensor, shape: torch.Size) -> Tensor:
    rows = error.reshape(*shape[: len(shape) - feedback.dim() + 1], -1).to(feedback.dtype)
    is_channels_last = not feedback.is_contiguous()  # then multiply in memory order, so that nothing is copied
    matrix = feedback.movedim(1, -1) if is_channels_last else feedback
    signal = product(rows, matrix.reshape(len(matrix), -1)).view(*rows.shape[:-1], *matrix.shape[1:])
    return signal.movedim(-1, rows.dim() - 1) if is_channels_last else signal


def _zeros(shape: torch.Size, dtype: torch.dtype, device: torch.device, *_: Any) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def _cut(activity: Tensor, teach: Callable[[Tensor | None], Tensor | None]) -> tuple[Tensor, Tensor]:
    """A copy of `activity` through which only `teach`'s error returns, and its anchor."""
    activity, anchor = _Tap.apply(activity, teach)
    _marks(activity)[0] = None
    return activity, anchor


def _override_gradient(activity: Tensor, teach: Callable[[Tensor | None], Tensor | None]) -> None:
    activity.register_hook(lambda arriving: None if arriving is None else teach(arriving))
    _marks(activity)[activity.output_nr] = None


def _marks(tensor: Tensor) -> dict[int, str | None]:
    notes: Any = vars(tensor) if tensor.grad_fn is None else tensor.grad_fn.metadata
    return notes.setdefault(_POPULATION, {})


def _is_new_leaf(tensor: Tensor) -> bool:
    return tensor.is_leaf and not _marks(tensor)


def _is_population(edge: Edge) -> bool:
    return edge[1] in edge[0].metadata.get(_POPULATION, ())


def _is_checkpoint(edge: Edge) -> bool:
    """Whether this is the output of a reentrant checkpoint, whose inside is not in the graph."""
    return "Checkpoint" in type(edge[0]).__name__


def _learns(tensor: Tensor) -> bool:
    """Whether an error at `tensor` would reach something trainable before it reaches a population."""
    edges = (edge for edge in upstream([edge_of(tensor)], _is_population) if not _is_population(edge))
    return any(hasattr(edge[0], "variable") or _is_checkpoint(edge) for edge in edges)


def _require_no_crossing(sources: dict[str, Edge]) -> None:
    """Raise if the error from one of `sources` would be added to another population's."""
    for name, source in sources.items():
        for node, index in upstream(source[0].next_functions if source[0] else (), _is_population):
            if other := node.metadata.get(_POPULATION, {}).get(index):
                raise InterventionError(
                    f"DFA cannot serve {other!r}: a shortcut would carry the error of {name!r} back "
                    "to it. Pass the shortcut's source through an activation module, such as nn.ReLU()."
                )
