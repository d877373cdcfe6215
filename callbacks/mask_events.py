"""What pruning, regrowth and rewiring have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_interventions.errors import InterventionError
from lightning_interventions.layers.names import Patterns, as_patterns
from lightning_interventions.phases import declare_phase
from lightning_interventions.reproducibility.streams import StreamName, stream
from lightning_interventions.sparsity.bits import count_true
from lightning_interventions.sparsity.masks import MaskedParameter
from lightning_interventions.sparsity.moments import clean_moments
from lightning_interventions.sparsity.summary import sparsity, sparsity_table
from lightning_interventions.sparsity.targets import require_finite, targets

from .averages import mask_averages
from .base import Scheduled
from .coordinator import Coordinator
from .schedule import EventSchedule
from .scoring import GradientScores, mean_over_ranks

Score = Callable[[str, Tensor], Tensor]
"""From a weight's name and values to a score for each position. Higher is better."""


class Event(TypedDict):
    step: int
    births: int
    deaths: int
    zero_score_births: int
    """Births that the tie rule chose, because their score was zero."""
    scoring_batches: int
    sparsity: float


@dataclass
class Change:
    """One weight's new mask, and the values of its newborns in flat order."""

    weight: MaskedParameter
    mask: Tensor
    born: Tensor | None = None
    values: Tensor | None = None
    twin_values: tuple[Tensor, ...] = ()
    zero_score_births: int = 0


class MaskEvents(Scheduled, ABC):
    """Changes masks on a timetable. A subclass says only what the changes are."""

    stream_name: ClassVar[StreamName]

    def __init__(
        self,
        event_schedule: EventSchedule,
        gradients: GradientScores | None,
        include: Patterns,
        exclude: Patterns,
        seed: int | None,
        verbose: bool,
        **arguments: Any,
    ) -> None:
        self.include, self.exclude = as_patterns("include", include), as_patterns("exclude", exclude)
        self.gradients, self.verbose = gradients, verbose
        super().__init__(event_schedule, seed, **arguments, include=self.include, exclude=self.exclude)

    @property
    def history(self) -> list[Event]:
        """This run's events, those before a resume included."""
        return list(self.state.get("history", []))

    @abstractmethod
    def changes(self, run: Coordinator, weights: list[MaskedParameter], gradients: dict[str, Tensor]) -> list[Change]:
        """Work out an event without touching the model, so that a refusal leaves it whole."""

    def after_changes(self, run: Coordinator) -> None:
        """Finish an event."""

    def covered(self, run: Coordinator) -> list[MaskedParameter]:
        chosen = {id(weight.parameter) for weight in targets(run.model, self.include, self.exclude)}
        return [weight for weight in run.step.weights if id(weight.parameter) in chosen]

    def generator(self, run: Coordinator, *purpose: int | str) -> torch.Generator:
        peers = [peer for peer in run.participants if getattr(peer, "stream_name", None) == self.stream_name]
        return stream(self.run_seed, self.stream_name, peers.index(self), run.clock.step, *purpose)

    def plain_scores(self, run: Coordinator, score: str | Score, weight: MaskedParameter) -> Tensor:
        """Random scores, or those of the user's function averaged over the ranks."""
        parameter = weight.parameter.detach()
        if not callable(score):
            # Drawn on the CPU to agree across devices, and above zero so that none counts as a zero score.
            uniform = torch.rand(
                parameter.shape, generator=self.generator(run, "score", weight.name), dtype=torch.float32
            )
            return uniform.neg_().add_(1).to(parameter.device)
        scores = score(weight.name, parameter.clone())
        if not isinstance(scores, Tensor) or scores.shape != parameter.shape:
            found = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
            raise InterventionError(
                f"`score` returned {found} for {weight.name}, whose shape is {tuple(parameter.shape)}."
            )
        return mean_over_ranks(run, scores.to(parameter.device))

    @override
    def attach(self, run: Coordinator, cleanup: ExitStack) -> None:
        if run.fitting:
            targets(run.model, self.include, self.exclude)

    @override
    def wants_gradients(self, run: Coordinator) -> bool:
        if self.gradients is None or self.gradients.batches is not None:
            return False
        upcoming = self.event_schedule.upcoming(run.clock, self.state)
        return any(run.clock.updates_until(time) <= self.gradients.window for time in upcoming)

    @override
    def observe(self, run: Coordinator, optimizer: Optimizer, gradients: dict[str, Tensor]) -> None:
        assert self.gradients is not None
        own = {weight.name: gradients[weight.name] for weight in self.covered(run) if weight.name in gradients}
        self.gradients.observe(run, self.state, optimizer, own)

    @override
    def waits(self, run: Coordinator) -> bool:
        if self.gradients is None or not self.event_schedule.due(run.clock, self.state):
            return False
        return not self.gradients.ready(run, self.state, self.covered(run))

    @override
    def act(self, run: Coordinator) -> None:
        if not self.event_schedule.due(run.clock, self.state):
            if self.state.get("done"):
                self.state.pop("gradients", None)
            return
        weights = self.covered(run)
        for weight in weights:
            require_finite(weight)
        gradients: dict[str, Tensor] = {}
        scoring_batches = 0
        if self.gradients is not None:
            gradients, scoring_batches = self.gradients.take(run, self.state, weights, self.run_seed)
        changes = self.changes(run, weights, gradients)
        if self.event_schedule.every is None:
            declare_phase(run.trainer, type(self).__name__.lower())
        moves = [_apply(run, change) for change in changes]
        self.event_schedule.advance(run.clock, self.state)
        self.after_changes(run)
        mask_averages(run.trainer, run.step.weights)
        event = Event(
            step=run.clock.step,
            births=sum(births for births, _ in moves),
            deaths=sum(deaths for _, deaths in moves),
            zero_score_births=sum(change.zero_score_births for change in changes),
            scoring_batches=scoring_batches,
            sparsity=sparsity(run.model),
        )
        self.state.setdefault("history", []).append(event)
        run.log_event()
        if self.verbose:
            moved = f"{event['births']:,} births, {event['deaths']:,} deaths"
            run.model.print(f"{type(self).__name__} at step {event['step']}: {moved}\n{sparsity_table(run.model)}")

    @override
    def report(self, totals: dict[str, float]) -> None:
        for name in ("births", "deaths", "zero_score_births"):
            totals[name] = totals.get(name, 0) + sum(event[name] for event in self.state.get("history", []))


@torch.no_grad()
def _apply(run: Coordinator, change: Change) -> tuple[int, int]:
    """Make the change, and count its births and deaths."""
    weight, before = change.weight, change.weight.mask
    births = 0 if change.born is None else count_true(change.born)
    active = weight.parameter.numel() if before is None else count_true(before)
    weight.set_mask(change.mask)
    weight.enforce()
    tensors = (weight.parameter, *weight.feedback_weights)
    if change.born is not None and change.values is not None:
        for tensor, values in zip(tensors, (change.values, *change.twin_values), strict=True):
            tensor.data[change.born] = values.to(tensor)
    if any(optimizer.state or hasattr(optimizer, "optim") for optimizer in run.trainer.optimizers):
        moved = ~change.mask if before is None else change.mask ^ before
        for tensor in tensors:
            clean_moments(run.trainer.optimizers, tensor, moved)
    return births, active + births - count_true(change.mask)
