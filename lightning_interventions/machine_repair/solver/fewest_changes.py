"""The fewest changes, by core-guided MaxSAT: the OLL algorithm (Morgado, Dodaro and Marques-Silva, 2014)."""

import numpy as np
from pysat.card import ITotalizer

from lightning_interventions.machine_repair.machine import UNKNOWN, Machine

from .formula import Formula


class ChangeLimit:
    """`assumptions` hold of exactly those machines that fit the traces and change at most `changes` declared rows.

    No machine that fits changes fewer: each refutation of the assumptions has raised `changes` by one.
    """

    def __init__(self, machine: Machine, formula: Formula) -> None:
        self.changes = 0
        self._formula = formula
        declared = np.flatnonzero(machine.table != UNKNOWN).tolist()
        self._limits: dict[int, tuple[ITotalizer, int] | None] = dict.fromkeys(map(formula.kept, declared))

    @property
    def assumptions(self) -> list[int]:
        return list(self._limits)

    def relax(self, core: list[int]) -> None:
        """Allow one of the assumptions in `core`, which cannot all hold, to be broken."""
        self.changes += 1
        for literal in core:
            if (limit := self._limits.pop(literal)) is not None:
                counter, bound = limit
                counter.increase(bound + 1, self._formula.top)
                self._limit(counter, bound + 1, counter.nof_new)
        if len(core) > 1:
            counter = ITotalizer([-literal for literal in core], 1, self._formula.top)
            self._limit(counter, 1, len(counter.cnf.clauses))

    def _limit(self, counter: ITotalizer, bound: int, new_clauses: int) -> None:
        self._formula.top = max(self._formula.top, counter.top_id)
        self._formula.solver.append_formula(counter.cnf.clauses[len(counter.cnf.clauses) - new_clauses :])
        if bound < len(counter.rhs):
            self._limits[-counter.rhs[bound]] = (counter, bound)
