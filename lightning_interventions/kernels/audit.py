"""Turns the sums of an audit's kernel, on a CPU or a GPU, into the invariants."""

import torch
from torch import Tensor

AUDITED_ROWS = 8


def audit_findings(found: Tensor) -> tuple[Tensor, Tensor]:
    """What `Kernels.inspect` returns, from its kernel's `AUDITED_ROWS` channels-last rows.

    They are the batch sums of n, P and F, those of the squares of r - s, s, n - P - F and n, and the soma slope.
    """
    miss, instruction, left, neutral = found[3:7].sum((1, 2, 3))
    above, below = torch.stack([miss, left, neutral, instruction, neutral, instruction]).view(2, 3)
    error, traffic, strength = torch.where(above == 0, 0.0, (above / below).sqrt())
    return torch.stack([error, traffic, found[7].abs().max(), strength]), found[:3].permute(0, 3, 1, 2)
