"""Dynamic sparse training at constant density: RigL and SET."""

from collections.abc import Iterable
from typing import Any, Literal

from torch import Tensor
from typing_extensions import override

from lightning_interventions.arguments import require_choice, require_integer, require_number
from lightning_interventions.errors import InterventionError
from lightning_interventions.layers.names import Patterns
from lightning_interventions.sparsity.masks import MaskedParameter
from lightning_interventions.sparsity.schedules import cosine
from lightning_interventions.sparsity.targets import ranking
from lightning_interventions.sparsity.updates import exchange

from .clock import When
from .coordinator import Coordinator
from .growing import Growing
from .mask_events import Change, Score
from .schedule import EventSchedule
from .scoring import GradientScores, Loss


class Rewiring(Growing):
    """In each layer, drop the smallest active weights and grow as many at positions that were inactive.

    `Regrowth.rigl()` and `Regrowth.set()` build this. The share that moves is
    `fraction * (1 + cos(pi * progress)) / 2`, where progress runs from `at` to `until`. The first update
    comes `every` after `at`. In a run too short for `min_updates` of them, that many are spread evenly instead.
    The other arguments are those of `Regrowth`.
    """

    def __init__(
        self,
        fraction: float = 0.3,
        *,
        at: When = 0,
        until: When = "75%",
        every: When = 100,
        min_updates: int = 0,
        score: Literal["gradient", "random"] | Score = "gradient",
        std: float = 0.0,
        include: Patterns = None,
        exclude: Patterns = None,
        window: int = 1,
        batches: Iterable[Any] | None = None,
        loss: Loss | None = None,
        seed: int | None = None,
        verbose: bool = False,
    ) -> None:
        if not callable(score):
            require_choice("score", score, "gradient", "random")
        if until is None or every is None:
            raise InterventionError("RigL and SET need both `until` and `every`.")
        if score != "gradient" and (window != 1 or batches is not None or loss is not None):
            raise InterventionError('`window`, `batches` and `loss` apply to score="gradient" alone.')
        require_integer("min_updates", min_updates, least=0)
        self.fraction, self.std = require_number("fraction", fraction, 1), require_number("std", std)
        self.score = score
        super().__init__(
            EventSchedule.parse(at, until, every, opens=False, closes="never", at_least=min_updates),
            GradientScores(False, window, batches, loss) if score == "gradient" else None,
            include,
            exclude,
            seed,
            verbose,
            fraction=self.fraction,
            score=score,
            min_updates=min_updates or None,
            std=self.std or None,
            window=None if window == 1 else window,
        )

    @override
    def changes(self, run: Coordinator, weights: list[MaskedParameter], gradients: dict[str, Tensor]) -> list[Change]:
        # Rounded, so that a share such as 0.15 is not floored from 0.1499999999999999.
        share = round(cosine(self.fraction, 0, float(self.event_schedule.progress(run.clock, self.state))), 12)
        trained = _trained(run)
        changes = []
        for weight, inactive in self.inactive_among(weights).items():
            # A frozen layer would lose its weights for newborns that never learn.
            if weight in trained:
                candidates = self.candidates(run, weight, inactive, gradients)
                active = ranking(weight, weight.parameter, weight.mask, absolute=True)
                changes.append(self.birth(run, weight, *exchange(active, candidates, share), candidates))
        return changes


def _trained(run: Coordinator) -> set[MaskedParameter]:
    toggled = run.model._param_requires_grad_state
    owned = (weight for optimizer in run.trainer.optimizers for weight in run.step.of(optimizer))
    return {weight for weight in owned if toggled.get(weight.parameter, weight.parameter.requires_grad)}
