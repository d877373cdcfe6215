"""Repairs with nothing learned: by the lattice's finite edits, and by the gradient alone."""

from collections.abc import Callable

import torch
from torch import Tensor

from .constraints import Constraints, Probes
from .draft import Draft
from .lattice import AGREEMENT, DECLARATION, FLOOR, probe_edits
from .walks import Walks

DECLARATION_WORTH = 0.5  # in traces: enough to settle a tie, and less than any trace
MIN_GAIN = 1e-4
MAX_EDITS = 32


@torch.no_grad()
def lattice_search(draft: Draft, constraints: Constraints, edits: int = MAX_EDITS) -> Tensor:
    """Make the one edit that brings the most traces into agreement, until none gains, and return the rows."""
    probes = Probes.of(constraints, draft)

    def gains(current: Draft) -> Tensor:
        delta = probe_edits(current, probes, Walks(current, probes))
        return delta[..., AGREEMENT] + DECLARATION_WORTH * delta[..., DECLARATION]

    return _descend(draft, gains, edits)


def gradient_repair(draft: Draft, constraints: Constraints, edits: int = MAX_EDITS, log: bool = False) -> Tensor:
    """As `lattice_search`, with each gain estimated to first order; with `log`, that of the log-likelihood."""
    probes = Probes.of(constraints, draft)

    @torch.enable_grad()
    def gains(current: Draft) -> Tensor:
        rows = current.rows.clone().requires_grad_()
        agreement = Walks(current.with_rows(rows), probes).agreement
        score = ((agreement + FLOOR).log() if log else agreement).sum()
        (slopes,) = torch.autograd.grad(score + DECLARATION_WORTH * (rows * draft.declared).sum(), rows)
        return slopes - (slopes * current.rows).sum(-1, keepdim=True)

    return _descend(draft, gains, edits)


def _descend(draft: Draft, gains: Callable[[Draft], Tensor], edits: int) -> Tensor:
    rows = draft.rows.detach()
    for _ in range(edits):
        best, cell = gains(draft.with_rows(rows)).masked_fill(~draft.support, -torch.inf).flatten(1).max(1)
        if not (best > MIN_GAIN).any():
            break
        chosen = torch.nn.functional.one_hot(cell, rows[0].numel()).view_as(rows).to(rows)
        is_edited = chosen.any(-1, keepdim=True) & (best > MIN_GAIN)[:, None, None, None]
        rows = torch.where(is_edited, chosen, rows)
    return rows
