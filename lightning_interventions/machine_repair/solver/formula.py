"""The traces as clauses for a SAT solver, written only where a proposed machine gets them wrong.

A variable `need(rest, state)` says that the rest of some trace must hold from `state`. Each clause reads
`need(symbol + rest, state) and row(state, symbol) = value  ->  need(rest, value)`, and holds of every machine that fits
the traces. So a refutation from some of the clauses is a proof, and a model counts only once it has run every trace.
"""

import time
from collections import Counter
from collections.abc import Sequence

import numpy as np
from pysat.solvers import Solver

from lightning_interventions.machine_repair.machine import UNKNOWN, Ints, Machine
from lightning_interventions.machine_repair.traces import Traces

from .local_search import descend, is_sparse

TRUE = 1
MANY_STATES = 128
MAX_ENTRIES = 12_000_000  # variables and clauses
BYTES_PER_ENTRY = 300
MAX_WIDENINGS = 4  # of one row in one refutation; each costs a path of clauses for every value
CONFLICTS_PER_SLICE = 2000  # between checks of the deadline


class LimitReachedError(Exception):
    """The deadline has passed, or the formula is full."""


class Formula:
    """Finds machines that fit `traces`. `kept(row)` is the literal for a row that keeps its declared value."""

    def __init__(self, machine: Machine, traces: Traces, guess: Ints, memory: float, name_traces: bool = False) -> None:
        self.solver = Solver("minisat22", bootstrap_with=[[TRUE]])
        self.top = TRUE + machine.table.size  # the highest variable so far
        self.roots: dict[int, int] = {}  # the traces that have clauses, and the literal that asserts each
        self._machine, self._traces, self._name_traces = machine, traces, name_traces
        self._memory = memory
        self._declared: list[int] = machine.table.ravel().tolist()
        self._guess = np.maximum(guess, 0).ravel()
        self._nulls = np.flatnonzero((machine.table == UNKNOWN) & is_sparse(machine, traces))
        self._width = machine.table.shape[1]
        self._choices: dict[int, list[int]] = {}
        self._rests: dict[tuple[int, int], int] = {}  # numbered from 0; `~answer` is the empty rest
        self._needs: list[dict[int, int]] = []
        self._written: set[tuple[int, int]] = set()
        self._widened: set[int] = set()

    @property
    def spare_memory(self) -> float:
        return self._memory - BYTES_PER_ENTRY * (self.top + len(self._written))

    @property
    def is_full(self) -> bool:
        return self.top + len(self._written) > MAX_ENTRIES or self.spare_memory < 0

    def kept(self, row: int) -> int:
        return TRUE + 1 + row

    def new_variable(self) -> int:
        self.top += 1
        return self.top

    def choices(self, row: int) -> list[int]:
        """A literal for each value of `row`. Several may be true: then each of them fits."""
        if row not in self._choices:
            declared, size = self._declared[row], self._machine.sizes[row]
            literals = [self.kept(row) if value == declared else self.new_variable() for value in range(size)]
            self.solver.add_clause(literals)
            if declared != UNKNOWN:
                self.solver.append_formula([[-each, -self.kept(row)] for each in literals if each != self.kept(row)])
            self.solver.set_phases(
                [each if value == self._guess[row] else -each for value, each in enumerate(literals)]
            )
            self._choices[row] = literals
        return self._choices[row]

    def find(self, assumptions: Sequence[int], deadline: float, held: int = UNKNOWN) -> Ints | None:
        """A table that fits every trace under `assumptions`, or None if there is none.

        The lattice may complete a model by editing null rows: `held` is the one, if any, that `assumptions` speak of.
        """
        while True:
            if time.monotonic() > deadline:
                raise LimitReachedError
            self.solver.conf_budget(CONFLICTS_PER_SLICE)
            asserted = [*assumptions, *(self.roots.values() if self._name_traces else ())]
            # Otherwise PySAT takes over SIGINT, and turns Ctrl-C into an error of its own.
            verdict = self.solver.solve_limited(asserted, expect_interrupt=True)
            if verdict is False:
                return None
            if verdict:
                table = self._read_model()
                if not len(failing := self._traces.failing(table)):
                    return table
                if (completed := self.complete(table, held, deadline)) is not None:
                    return completed
                self.refute(table, failing, deadline)

    def complete(self, table: Ints, held: int, deadline: float) -> Ints | None:
        """A table that fits, if the lattice finds one by editing null rows other than `held`. Only for few traces."""
        if not len(free := self._nulls[self._nulls != held]):
            return None
        table = descend(self._machine, table, self._traces, free, deadline)
        return None if len(self._traces.failing(table)) else table

    def refute(self, table: Ints, failing: Ints, deadline: float) -> None:
        """Write the clauses by which the shortest of the `failing` traces rule out `table`, and its neighbours."""
        values = table.ravel().tolist()
        widenings = Counter[int]()
        for index in failing[: max(16, len(table))].tolist():
            start, word, answer, _ = self._traces[index]
            rests = [~answer]
            for symbol in reversed(word):
                rests.append(self._rest(symbol, rests[-1]))
            rests.reverse()
            if index not in self.roots:
                self.roots[index] = self._need(rests[0], start)
                if not self._name_traces:
                    self.solver.add_clause([self.roots[index]])
            state = start
            for step, symbol in enumerate(word):
                if time.monotonic() > deadline or self.is_full:
                    raise LimitReachedError
                row, need = state * self._width + symbol, self._need(rests[step], state)
                state = values[row]
                if state == self._declared[row] or need in self._widened or widenings[row] >= MAX_WIDENINGS:
                    self._write(need, row, state, rests[step + 1])
                    continue
                self._widened.add(need)
                widenings[row] += 1
                for value in range(self._machine.sizes[row]):
                    self._write(need, row, value, rests[step + 1])
                    self._follow(values, value, word, rests, step + 1)

    def _follow(self, values: list[int], state: int, word: Sequence[int], rests: list[int], first: int) -> None:
        for step in range(first, len(word)):
            row, need = state * self._width + word[step], self._need(rests[step], state)
            state = values[row]
            if self._declared[row] == UNKNOWN and row not in self._choices and len(self._machine.states) > MANY_STATES:
                return  # its literals, for every value on every path, would cost the square of the states
            if not self._write(need, row, state, rests[step + 1]):
                return

    def _write(self, need: int, row: int, value: int, rest: int) -> bool:
        """Return whether the clause is new."""
        if (need, value) in self._written:
            return False
        self._written.add((need, value))
        literal = self.kept(row) if value == self._declared[row] else self.choices(row)[value]
        if rest >= 0:
            self.solver.add_clause([-need, -literal, self._need(rest, value)])
        elif value != ~rest:
            self.solver.add_clause([-need, -literal])
        return True

    def _rest(self, symbol: int, rest: int) -> int:
        number = self._rests.setdefault((symbol, rest), len(self._needs))
        if number == len(self._needs):
            self._needs.append({})
        return number

    def _need(self, rest: int, state: int) -> int:
        needs = self._needs[rest]
        if state not in needs:
            needs[state] = self.new_variable()
        return needs[state]

    def _read_model(self) -> Ints:
        model = self.solver.get_model()
        model += [0] * (self.top - len(model))  # the solver omits variables that it has not met
        for row, declared in enumerate(self._declared):
            if row in self._choices:
                literals = self._choices[row]
                if model[literals[self._guess[row]] - 1] < 0:
                    self._guess[row] = next(value for value, each in enumerate(literals) if model[each - 1] > 0)
            elif declared != UNKNOWN:
                if model[self.kept(row) - 1] >= 0:
                    self._guess[row] = declared
                elif self._guess[row] == declared:
                    self._guess[row] = (declared + 1) % len(self.choices(row))
        return self._guess.reshape(self._machine.table.shape).copy()
