"""What a contender is shown of a batch of cases, and how its answer is scored."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_interventions.machine_repair.machine import UNKNOWN
from lightning_interventions.machine_repair.synthetic.cases import Case

from .constraints import Constraints
from .draft import Draft
from .sealing import seal

Contender = Callable[[Draft, Constraints], Tensor]
BATCH_SIZE = 32


def evidence(
    cases: Sequence[Case], dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
) -> tuple[Draft, Constraints]:
    """All that reaches a contender: the declarations and the traces."""
    return Draft.of([case.declared for case in cases], dtype, device), Constraints([case.traces for case in cases])


@torch.no_grad()
def score(contender: Contender, cases: Sequence[Case], device: torch.device | str = "cpu") -> dict[str, float]:
    """Means over `cases`.

    `exact`: every determined row is right. `damaged`: the faulty and withheld rows that are right.
    `broken`: sound rows a machine that were made wrong. `blind_null`: the undetermined row is left null.
    `blind_excess`: the probability put on that row's hidden value, less chance.
    """
    scores = []
    for start in range(0, len(cases), BATCH_SIZE):
        batch = cases[start : start + BATCH_SIZE]
        draft, constraints = evidence(batch, device=device)
        rows = contender(draft, constraints)
        machines = seal(rows, [case.declared for case in batch], constraints)
        for case, machine, soft in zip(batch, machines, rows.flatten(1, 2).cpu(), strict=True):
            is_wrong = machine.table.ravel() != case.hidden.table.ravel()
            is_wrong[case.blind] = False
            on_hidden = float(soft[case.blind, case.hidden.table.flat[case.blind]])
            scores.append(
                {
                    "exact": not is_wrong.any(),
                    "damaged": 1 - is_wrong[case.damaged].mean(),
                    "broken": is_wrong.sum() - is_wrong[case.damaged].sum(),
                    "blind_null": machine.table.flat[case.blind] == UNKNOWN,
                    "blind_excess": on_hidden - 1 / case.hidden.sizes[case.blind],
                }
            )
    return {name: float(np.mean([each[name] for each in scores])) for name in scores[0]}
