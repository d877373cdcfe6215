"""One-shot, iterative and gradual pruning."""

from collections.abc import Iterable
from contextlib import ExitStack
from fractions import Fraction
from typing import Any, Literal

from torch import Tensor
from typing_extensions import override

from lightning_interventions.arguments import require_choice, require_number
from lightning_interventions.errors import InterventionError
from lightning_interventions.layers.names import Patterns
from lightning_interventions.phases import declare_phase
from lightning_interventions.sparsity.counts import exact
from lightning_interventions.sparsity.masks import MaskedParameter
from lightning_interventions.sparsity.patterns import NOfM, parse_pattern, require_fit
from lightning_interventions.sparsity.schedules import cubic
from lightning_interventions.sparsity.selection import Ranking
from lightning_interventions.sparsity.targets import ranking, targets
from lightning_interventions.sparsity.updates import Allocation, Keep, by_fraction, sparsity_of, survivors, to_sparsity

from .clock import When, parse_time
from .coordinator import Coordinator
from .mask_events import Change, MaskEvents, Score
from .participant import Stage
from .rewinding import rewind, snapshot
from .schedule import EventSchedule
from .scoring import GradientScores, Loss


class Pruning(MaskEvents):
    """Remove the lowest-scoring active weights, and hold them at zero.

    >>> once = Pruning(0.9, at="10ep", allocation="global")
    >>> gradual = Pruning(0.9, at=100, until="75%", every=100)
    >>> lottery = Pruning(fraction=0.2, at="5ep", every="5ep", rewind=100)

    Args:
        sparsity: The share of the covered weights that ends up inactive. With `until` and `every` it is
            approached as `sparsity + (initial - sparsity) * (1 - progress) ** 3`.
        fraction: In place of `sparsity`, the share of the still active weights that each event removes.
        at: When to prune, or to start: a step, "10ep" or "75%".
        until: When to stop.
        every: The time between events.
        allocation: "layer" treats each weight tensor alone, "global" ranks them together, and "erk" leaves
            small layers denser.
        pattern: "unstructured", N:M such as "2:4", blocks such as "4x4", or "channel".
        score: "magnitude", "random", "snip" (`|weight * gradient|`), or a function of a name and a weight.
        rewind: After each event, return the model to its values at this time.
        include: Patterns for the modules or parameters to cover.
        exclude: Patterns for those to leave alone.
        window: For "snip", how many steps or batches supply the gradient.
        batches: For "snip", data for a separate pass, in place of the training steps.
        loss: The loss of that pass, given the LightningModule and a batch.
        seed: For random scores; by default the run's.
        verbose: Print a table by layer after each event.
    """

    stream_name = "scoring"

    def __init__(
        self,
        sparsity: float | None = None,
        *,
        fraction: float | None = None,
        at: When = 0,
        until: When | None = None,
        every: When | None = None,
        allocation: Allocation = "layer",
        pattern: str = "unstructured",
        score: Literal["magnitude", "random", "snip"] | Score = "magnitude",
        rewind: When | None = None,
        include: Patterns = None,
        exclude: Patterns = None,
        window: int = 1,
        batches: Iterable[Any] | None = None,
        loss: Loss | None = None,
        seed: int | None = None,
        verbose: bool = False,
    ) -> None:
        require_choice("allocation", allocation, "layer", "global", "erk")
        if not callable(score):
            require_choice("score", score, "magnitude", "random", "snip")
        self.allocation, self.pattern, self.score = allocation, parse_pattern(pattern), score
        self.amount = self._amount(sparsity, fraction)
        self.stage = Stage.PRUNE_TO_SPARSITY if fraction is None else Stage.PRUNE_A_FRACTION
        if fraction is None and (until is None) != (every is None):
            raise InterventionError(
                "Gradual pruning needs both `until` and `every`. To repeat a prune, give `fraction` instead."
            )
        if until is not None and every is None:
            raise InterventionError("`until` needs `every`, the time between events.")
        gradual = fraction is None and every is not None
        event_schedule = EventSchedule.parse(
            at, until, every, opens=not gradual, closes="always" if gradual else "on a tick"
        )
        self.rewind = None if rewind is None else parse_time("rewind", rewind)
        if self.rewind and self.rewind.unit == event_schedule.at.unit and self.rewind.value > event_schedule.at.value:
            raise InterventionError(f"`rewind` ({self.rewind}) must not come after `at` ({event_schedule.at}).")
        if score != "snip" and (window != 1 or batches is not None or loss is not None):
            raise InterventionError('`window`, `batches` and `loss` apply to score="snip" alone.')
        super().__init__(
            event_schedule,
            GradientScores(True, window, batches, loss) if score == "snip" else None,
            include,
            exclude,
            seed,
            verbose,
            **{"sparsity" if fraction is None else "fraction": float(self.amount)},
            allocation=None if allocation == "layer" else allocation,
            pattern=None if pattern == "unstructured" else pattern,
            score=None if score == "magnitude" else score,
            rewind=self.rewind,
            window=None if window == 1 else window,
        )

    def _amount(self, sparsity: float | None, fraction: float | None) -> Fraction:
        if isinstance(self.pattern, NOfM):
            implied = self.pattern.sparsity
            agrees = sparsity is None or require_number("sparsity", sparsity, 1) == float(implied)
            if not agrees or fraction is not None or self.allocation != "layer":
                raise InterventionError(
                    f"This N:M pattern fixes each layer's sparsity at {float(implied):g}. "
                    "Leave out `sparsity`, `fraction` and `allocation`."
                )
            return implied
        if (sparsity is None) == (fraction is None):
            raise InterventionError("Give exactly one of `sparsity` and `fraction`.")
        name, share = ("sparsity", sparsity) if fraction is None else ("fraction", fraction)
        return exact(require_number(name, share, 1))

    @override
    def attach(self, run: Coordinator, cleanup: ExitStack) -> None:
        for weight in targets(run.model, self.include, self.exclude) if run.fitting else ():
            require_fit(self.pattern, ranking(weight, weight.parameter, None))

    @override
    def check(self, run: Coordinator) -> None:
        super().check(run)
        if self.rewind is None or self.state.get("done") or "earlier" in self.state:
            return
        ahead = run.clock.updates_until(self.rewind)
        if ahead <= -1 and run.clock.step:
            raise InterventionError(f"Pruning cannot rewind to {self.rewind}: this run is already past it.")
        if ahead > run.clock.updates_until(self.event_schedule.at):
            raise InterventionError(f"`rewind` ({self.rewind}) must not come after `at` ({self.timetable.at}).")

    @override
    def prepare(self, run: Coordinator) -> None:
        if self.rewind is None or self.state.get("done"):
            self.state.pop("earlier", None)
        elif "earlier" not in self.state and (
            run.clock.reached(self.rewind) or run.clock.reached(self.event_schedule.at)
        ):
            self.state["earlier"] = snapshot(run.model)

    @override
    def changes(self, run: Coordinator, weights: list[MaskedParameter], gradients: dict[str, Tensor]) -> list[Change]:
        layers = [self._ranking(run, weight, gradients) for weight in weights]
        kept = survivors(layers, self._keep(run, layers), self.allocation, self.pattern)
        return [Change(weight, mask) for weight, mask in zip(weights, kept, strict=True)]

    @override
    def after_changes(self, run: Coordinator) -> None:
        if self.rewind is not None:
            if self.event_schedule.every is not None:
                declare_phase(run.trainer, "rewinding")
            rewind(run.model, self.state.pop("earlier") if self.state["done"] else self.state["earlier"])
            run.step.enforce()

    def _keep(self, run: Coordinator, layers: list[Ranking]) -> Keep:
        if self.stage == Stage.PRUNE_A_FRACTION:
            return by_fraction(self.amount)
        if self.event_schedule.until is None:
            return to_sparsity(self.amount)
        initial = Fraction(self.state.setdefault("initial_sparsity", str(min(sparsity_of(layers), self.amount))))
        return to_sparsity(cubic(initial, self.amount, self.event_schedule.progress(run.clock, self.state)))

    def _ranking(self, run: Coordinator, weight: MaskedParameter, gradients: dict[str, Tensor]) -> Ranking:
        if self.score == "magnitude":
            return ranking(weight, weight.parameter, weight.mask, absolute=True)
        if self.score != "snip":
            return ranking(weight, self.plain_scores(run, self.score, weight), weight.mask)
        if weight.name not in gradients:
            raise InterventionError(
                f'{weight.name} has no gradient for SNIP. Leave it out with exclude="{weight.name}".'
            )
        return ranking(weight, gradients[weight.name].mul_(weight.parameter.detach()), weight.mask, absolute=True)
