"""The same problems with their states, actions, observers, answers and keys numbered in another order."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_interventions.machine_repair.traces import Traces

from .constraints import Constraints
from .draft import Draft


class Relabelling:
    """Each permutation gives the new number of each old one."""

    def __init__(self, draft: Draft, generator: torch.Generator) -> None:
        def order(count: int) -> Tensor:
            return torch.randperm(count, generator=generator)

        _, states, symbols, values = draft.rows.shape
        self._states, self._keys = order(states), order(draft.assignment.shape[1])
        self._symbols = torch.cat([order(draft.actions), draft.actions + order(symbols - draft.actions)])
        destinations = torch.cat([self._states, torch.arange(states, values)])
        self._values = torch.stack([destinations if each < draft.actions else order(values) for each in range(symbols)])

    def rows(self, rows: Tensor) -> Tensor:
        """Recode a tensor that ends in (states, symbols, values)."""
        relabelled = torch.empty_like(rows)
        relabelled[..., self._states[:, None, None], self._symbols[:, None], self._values] = rows
        return relabelled

    def draft(self, draft: Draft) -> Draft:
        assignment = torch.empty_like(draft.assignment)
        assignment[:, self._keys[:, None], self._states] = draft.assignment
        return Draft(
            self.rows(draft.rows), self.rows(draft.support), self.rows(draft.declared), assignment, draft.actions
        )

    def constraints(self, constraints: Constraints) -> Constraints:
        return Constraints([self._traces(each) for each in constraints.verified()])

    def _traces(self, traces: Traces) -> Traces:
        observers = traces.symbols[traces.offsets[1:] - 1]
        return replace(
            traces,
            starts=self._keys.numpy()[traces.starts],
            symbols=self._symbols.numpy()[traces.symbols],
            answers=self._values.numpy()[observers, traces.answers],
        )
