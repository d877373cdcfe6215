"""What regrowth and rewiring have in common: ranking inactive positions, and giving birth there."""

from abc import ABC

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_interventions.errors import InterventionError
from lightning_interventions.sparsity.bits import count_true
from lightning_interventions.sparsity.masks import MaskedParameter
from lightning_interventions.sparsity.selection import Ranking
from lightning_interventions.sparsity.targets import ranking

from .coordinator import Coordinator
from .mask_events import Change, MaskEvents, Score
from .participant import Stage


class Growing(MaskEvents, ABC):
    stage = Stage.REGROW
    stream_name = "regrowth"
    score: str | Score
    std: float

    @override
    def check(self, run: Coordinator) -> None:
        super().check(run)
        if not self.state.get("done") and not any(peer.stage < Stage.REGROW for peer in run.participants):
            self.inactive_among(self.covered(run))

    def inactive_among(self, weights: list[MaskedParameter]) -> dict[MaskedParameter, Tensor]:
        """The inactive positions of each weight that has some."""
        found = {w: ~mask for w in weights if (mask := w.mask) is not None and count_true(mask) < mask.numel()}
        if not found:
            raise InterventionError(
                "Regrowth found nothing inactive to regrow. Schedule a Pruning before it, or load a pruned "
                "model's masks with restore(model, checkpoint)."
            )
        return found

    def candidates(
        self, run: Coordinator, weight: MaskedParameter, inactive: Tensor, gradients: dict[str, Tensor]
    ) -> Ranking:
        if self.gradients is None:
            return ranking(weight, self.plain_scores(run, self.score, weight), inactive)
        scores = gradients[weight.name] if weight.name in gradients else torch.zeros_like(weight.parameter)
        return ranking(weight, scores, inactive, absolute=True)

    def birth(
        self, run: Coordinator, weight: MaskedParameter, kept: Tensor, born: Tensor, candidates: Ranking
    ) -> Change:
        """The change that adds `born` to `kept`, with values drawn from N(0, std^2)."""
        count = count_true(born)

        def draw(std: float, *purpose: int | str) -> Tensor:
            if std == 0:
                return torch.zeros(count)
            generator = self.generator(run, "birth", weight.name, *purpose)
            return torch.randn(count, generator=generator, dtype=torch.float32) * std

        feedback_weights = tuple(
            draw(self._twin_std(twin, weight), index) for index, twin in enumerate(weight.feedback_weights)
        )
        unscored = count - int(candidates.scores[born].count_nonzero())
        return Change(weight, kept | born, born, draw(self.std), feedback_weights, unscored)

    def _twin_std(self, twin: Tensor, weight: MaskedParameter) -> float:
        """A twin that cannot learn would stay at a newborn's value, so it is born at its own scale."""
        active = twin.detach()[weight.mask]
        if isinstance(twin, nn.Parameter) or not active.numel():
            return self.std
        return float(active.cpu().double().square().mean().sqrt())
