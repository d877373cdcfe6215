"""From a soft machine to a definite one that owes nothing to its source."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_interventions.machine_repair.machine import UNKNOWN, Machine

from .constraints import Constraints

TIE = 1e-5


def likeliest(rows: Tensor) -> Tensor:
    """True at each row's likeliest value, and nowhere in a tie: to break it by position would depend on the coding."""
    is_top = rows >= rows.amax(-1, keepdim=True) - TIE
    return is_top & (is_top.sum(-1, keepdim=True) == 1)


def seal(rows: Tensor, declared: Sequence[Machine], constraints: Constraints) -> list[Machine]:
    """The likeliest machines, each with a table of its own. A null row that no trace visits stays null."""
    sealed, tables = [], torch.where(likeliest(rows).any(-1), rows.argmax(-1), UNKNOWN).cpu().numpy()
    for table, machine, traces in zip(tables, declared, constraints.verified(), strict=True):
        is_visited = np.isin(np.arange(table.size), traces.rows_used(table)).reshape(table.shape)
        sealed.append(machine.with_table(np.where(is_visited | (machine.table != UNKNOWN), table, UNKNOWN)))
    return sealed
