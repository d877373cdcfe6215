"""Gaussian noise after each activation, on a schedule."""

import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from fractions import Fraction
from typing import Any, Literal

from pytorch_lightning import LightningModule, Trainer
from typing_extensions import override

from lightning_interventions._compat.wrapping import wrap
from lightning_interventions.activations.hook_points import find_hook_points
from lightning_interventions.activations.noise import SiteNoise
from lightning_interventions.activations.stress import noisy_hook_points
from lightning_interventions.arguments import require_choice, require_number
from lightning_interventions.errors import InterventionError
from lightning_interventions.layers.names import Patterns, as_patterns
from lightning_interventions.phases import declare_phase
from lightning_interventions.reproducibility.streams import StreamName
from lightning_interventions.sparsity.schedules import cosine, linear

from .base import Scheduled
from .clock import Clock, Unit, When
from .coordinator import Coordinator
from .schedule import EventSchedule

_CURVES = {"linear": linear, "cosine": cosine}


class NoiseSchedule(Scheduled):
    """Add `sigma * N(0, 1)` to each site's output in training, with sigma running from `start` to `end`.

    Over `n` epochs, progress is `epoch / max(n - 1, 1)`, so the last epoch trains at `end`; likewise by step.

    >>> annealed = NoiseSchedule(0.5, 0.0)
    >>> own_curve = NoiseSchedule(schedule=lambda progress: 0.5 * 0.01**progress, interval="step")

    Args:
        start: Sigma at first.
        end: Sigma at last, and from `until` on; `start` by default.
        schedule: "linear", "cosine", or in place of `start` and `end` a function from progress to sigma.
        interval: Whether sigma changes each "epoch" or each "step".
        at: When the noise begins: a step, "10ep" or "75%".
        until: When the schedule is over; by default when the run is.
        sites: Patterns for the modules to act after; by default every activation module.
        evaluation: A sigma for validation, testing and prediction, as a stress test; none by default.
        seed: For the draws; by default the run's.
    """

    def __init__(
        self,
        start: float | None = None,
        end: float | None = None,
        *,
        schedule: Literal["linear", "cosine"] | Callable[[float], float] = "linear",
        interval: Literal["epoch", "step"] = "epoch",
        at: When = 0,
        until: When | None = None,
        sites: Patterns = None,
        evaluation: float = 0.0,
        seed: int | None = None,
    ) -> None:
        require_choice("interval", interval, "epoch", "step")
        if not callable(schedule):
            require_choice("schedule", schedule, *_CURVES)
        elif start is not None or end is not None:
            raise InterventionError("A `schedule` function gives sigma itself. Leave out `start` and `end`.")
        self.start = 0.0 if callable(schedule) else require_number("start", start)
        self.end = self.start if end is None else require_number("end", end)
        self.schedule, self.evaluation = schedule, require_number("evaluation", evaluation)
        self.sites = as_patterns("sites", sites)
        self._unit: Unit = "ep" if interval == "epoch" else "step"
        self._sources: list[SiteNoise] = []
        ends = {} if callable(schedule) else {"start": self.start, "end": self.end}
        event_schedule = EventSchedule.parse(at, until)
        super().__init__(event_schedule, seed, **ends, schedule=schedule, interval=interval, sites=self.sites)

    @property
    def sigma(self) -> float:
        """The deviation in the latest training batch."""
        return self.state.get("sigma", 0.0)

    @override
    def attach(self, run: Coordinator, cleanup: ExitStack) -> None:
        if run.fitting or self.evaluation:
            self._sources = list(cleanup.enter_context(noisy_hook_points(run.model, self.sites)))
            cleanup.callback(self._sources.clear)
        if run.fitting:
            cleanup.callback(wrap(run.trainer.strategy, "training_step", self._training_step))

    @override
    def check(self, run: Coordinator) -> None:
        super().check(run)
        if callable(self.schedule) or self.start != self.end:
            self._last(run.clock)
        if (
            run.clock.end is not None
            and run.clock.convert(self.event_schedule.at, run.clock.end.unit) == run.clock.end.value
        ):
            raise InterventionError(f"NoiseSchedule will never act: training ends at {self.timetable.at}.")
        if not any(module.training for module in find_hook_points(run.model, self.sites).values()):
            warnings.warn(
                "Every noise site is in evaluation mode, where noise is off. Call model.train().",
                stacklevel=1,
            )

    @override
    def act(self, run: Coordinator) -> None:
        clock = run.clock
        if clock.final:
            return
        if self.event_schedule.due(clock, self.state):
            self.event_schedule.advance(clock, self.state)
            declare_phase(run.trainer, "noise")
        self.state["sigma"] = self._sigma(clock) if "origin" in self.state else 0.0
        self._begin(run, self.sigma, "noise", run.trainer.current_epoch, run.batch_idx)

    @override
    def report(self, totals: dict[str, float]) -> None:
        totals["sigma"] = math.hypot(totals.get("sigma", 0.0), self.sigma)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        self._end()

    def _begin_evaluation(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self.evaluation:
            self._begin(Coordinator.of(trainer), self.evaluation, "evaluation", dataloader_idx, batch_idx)

    def _end(self, *args: Any, **kwargs: Any) -> None:
        for source in self._sources:
            source.end()

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _begin_evaluation
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end

    def _begin(self, run: Coordinator, sigma: float, name: StreamName, *position: int) -> None:
        index = [peer for peer in run.participants if isinstance(peer, NoiseSchedule)].index(self)
        for source in self._sources:
            source.begin(sigma, self.run_seed, name, index, run.trainer.global_rank, *position)

    def _training_step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Passes that other code has made since the batch began must not shift the draws.
        for source in self._sources:
            source.rewind()
        return training_step(*args, **kwargs)

    def _sigma(self, clock: Clock) -> float:
        if not callable(self.schedule) and self.start == self.end:
            return self.start
        first = Fraction(self.state["origin"][self._unit])
        first_tick = math.floor(first) if self._unit == "ep" else math.ceil(first)
        progress = min((math.floor(clock.now(self._unit)) - first_tick) / max(self._last(clock) - first_tick, 1), 1)
        if self.event_schedule.until is not None and clock.reached(self.event_schedule.until):
            progress = 1.0
        if callable(self.schedule):
            return require_number(f"schedule({progress:g})", self.schedule(progress))
        return _CURVES[self.schedule](self.start, self.end, progress)

    def _last(self, clock: Clock) -> int:
        """The last epoch or step of the schedule."""
        end = self.event_schedule.until or clock.end
        position = None if end is None else clock.convert(end, self._unit)
        if position is None:
            scale, other = ("epochs", "step") if self._unit == "ep" else ("steps", "epoch")
            raise InterventionError(
                f"NoiseSchedule needs the run's length in {scale}, which is unknown. "
                f'Give `until` in {scale}, or set max_{other}s and interval="{other}".'
            )
        return math.ceil(position) - 1
