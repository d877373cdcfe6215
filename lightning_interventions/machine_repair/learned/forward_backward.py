"""What a soft machine does on each trace, as it stands."""

import torch
from torch import Tensor, einsum

from .constraints import TraceBatch
from .draft import Draft


class ForwardBackward:
    """The forward and backward passes of every trace. Indices: machine, trace `n`, step `j`, states, action."""

    def __init__(self, draft: Draft, batch: TraceBatch) -> None:
        self._draft, self._batch = draft, batch
        states = draft.rows.shape[1]
        has_ended = 1 - batch.actions.sum(-1)[..., None, None]
        stay = torch.eye(states).to(draft.rows)
        self.moves = (
            einsum("bnja,bsat->jbnst", batch.actions, draft.transitions) + has_ended.movedim(2, 0) * stay
        ).unbind()
        self.asked = batch.observers[..., None] * batch.answers[..., None, :]
        self.before = [batch.starts]  # the chance of each state before step j, and after the last
        for move in self.moves:
            self.before.append((self.before[-1][..., None] * move).sum(-2))
        self.onward = [einsum("bnov,bsov->bns", self.asked, draft.observations)]  # the chance of agreeing from there
        for move in reversed(self.moves):
            self.onward.insert(0, (move * self.onward[0][..., None, :]).sum(-1))
        self.agreement = (self.before[-1] * self.onward[-1]).sum(-1)

    def usage(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """How often each entry is used, and how often by a walk that ends in the observed answer.

        Both are (machines, groups, states, symbols, values), summed with `weights` of (machines, traces, groups).
        """
        draft, batch = self._draft, self._batch
        leaving = torch.stack(self.before[:-1], 2)[..., None] * batch.actions[..., None, :]
        looking = self.before[-1][..., None] * batch.observers[:, :, None]
        visits = einsum("bng,bnsy->bgsy", weights, torch.cat([leaving.sum(2), looking], -1))
        agreeing = draft.joined(
            einsum("bng,bnsat->bgsat", weights, einsum("bnjsa,jbnt->bnsat", leaving, torch.stack(self.onward[1:]))),
            einsum("bng,bnsov->bgsov", weights, looking[..., None] * batch.answers[:, :, None, None]),
        )
        return visits[..., None] * draft.rows[:, None], agreeing * draft.rows[:, None]
