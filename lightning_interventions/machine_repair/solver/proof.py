"""Which values each row takes across all repairs. The lattice finds repairs, and a SAT solver rules out the rest."""

import time
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from lightning_interventions.machine_repair.machine import UNKNOWN, Ints, Machine
from lightning_interventions.machine_repair.traces import Traces

from .edits import Edits
from .fewest_changes import ChangeLimit
from .formula import Formula, LimitReachedError
from .local_search import search

FIRST_TURN_SECONDS = 0.25
SECONDS_BEFORE_SHORTCUTS = 1.0  # before the short cuts are tried
MAX_SECONDS_FOR_A_FIT = 20.0


@dataclass
class Proof:
    """What is known of the repairs of `machine`."""

    machine: Machine
    best: Ints  # a repair, if `candidates` is not empty; otherwise the nearest miss
    fewest_changes: int = 0  # a lower bound while `candidates` is empty
    # For each row and value, a repair that has that value, or that is still a repair once it is given it.
    candidates: dict[int, dict[int, Ints]] = field(default_factory=dict)
    closed: set[int] = field(default_factory=set)  # the rows proved to have no other candidates
    traces_used: list[int] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return len(self.closed) == self.machine.table.size

    def agreed(self) -> Ints:
        """The value of each determined row, and `UNKNOWN` elsewhere."""
        table = np.full_like(self.machine.table, UNKNOWN)
        for row in self.closed:
            if len(self.candidates[row]) == 1:
                (table.flat[row],) = self.candidates[row]
        return table


class NoRepairError(Exception):
    """No machine with these states fits the traces on `lines`. The nearest one found fails those on `suspects`."""

    def __init__(self, lines: list[int], suspects: list[int]) -> None:
        self.lines, self.suspects = lines, suspects


def prove(
    machine: Machine, traces: Traces, seconds: float = np.inf, memory: float = np.inf, guess: Ints | None = None
) -> Proof:
    """Find each row's candidates, within `seconds` and about `memory` bytes. Raises `NoRepairError` if nothing fits."""
    started = time.monotonic()
    _require_enough_states(machine, traces)
    proof = Proof(machine, search(machine, traces, started + seconds / 2) if guess is None else guess)
    formula = Formula(machine, traces, proof.best, memory)
    prover, deadline = _Prover(proof, traces, formula), started + seconds
    with formula.solver:
        prover.advance(min(deadline, time.monotonic() + SECONDS_BEFORE_SHORTCUTS))
        if not proof.is_complete and time.monotonic() < deadline:
            prover.try_shortcuts(time.monotonic() + (deadline - time.monotonic()) / 3)
            prover.advance(deadline)
    proof.traces_used = sorted({*proof.traces_used, *formula.roots})
    return proof


class _Prover:
    """Adds to `proof` until a deadline, and continues from there when it is called again."""

    def __init__(self, proof: Proof, traces: Traces, formula: Formula) -> None:
        self._proof, self._machine, self._traces, self._formula = proof, proof.machine, traces, formula
        self._change_limit = ChangeLimit(proof.machine, formula)

    def advance(self, deadline: float) -> None:
        with suppress(LimitReachedError):
            if not self._proof.candidates:
                self._find_fewest(deadline)
                self._collect(self._proof.best, deadline)
            self._close_rows(deadline)

    def try_shortcuts(self, deadline: float) -> None:
        """Ask whether any machine fits at all, or find the forced rows. Both cost too much for an easy problem."""
        from .forced_rows import forced_rows

        if len(self._traces.failing(self._proof.best)):
            with suppress(LimitReachedError):
                self._require_a_fit(min(deadline, time.monotonic() + MAX_SECONDS_FOR_A_FIT))
            return
        changed = self._machine.changes(self._proof.best)
        rows, self._proof.traces_used = forced_rows(self._machine, self._traces, changed, deadline)
        self._formula.solver.append_formula([[-self._formula.kept(row)] for row in rows])

    def _require_a_fit(self, deadline: float) -> None:
        blank = self._machine.with_table(np.full_like(self._machine.table, UNKNOWN))
        formula = Formula(blank, self._traces, self._proof.best, self._formula.spare_memory)
        with formula.solver:
            if formula.find([], deadline) is None:
                raise self._no_repair(formula, deadline)

    def _no_repair(self, formula: Formula, deadline: float) -> NoRepairError:
        deadline = min(deadline, time.monotonic() + SECONDS_BEFORE_SHORTCUTS)
        lines = _lines_in_conflict(self._machine, self._traces.subset(formula.roots), deadline, formula.spare_memory)
        return NoRepairError(lines, sorted(self._traces.lines[self._traces.failing(self._proof.best)].tolist()))

    def _find_fewest(self, deadline: float) -> None:
        proof, formula, limit = self._proof, self._formula, self._change_limit
        known_to_suffice = None if len(self._traces.failing(proof.best)) else len(self._machine.changes(proof.best))
        while limit.changes != known_to_suffice:
            if (table := formula.find(limit.assumptions, deadline)) is not None:
                proof.best = table
                break
            if not (core := formula.solver.get_core()):
                raise self._no_repair(formula, deadline)
            limit.relax(core)
            proof.fewest_changes = limit.changes
        formula.solver.append_formula([[literal] for literal in limit.assumptions])

    def _collect(self, repair: Ints, deadline: float) -> None:
        """Note the values of `repair`, and of every repair that is one edit from it."""
        candidates = self._proof.candidates
        for row, value in enumerate(repair.ravel().tolist()):
            candidates.setdefault(row, {}).setdefault(value, repair)
        # To edit a row that keeps its declared value would be one change too many.
        rows = np.setdiff1d(np.flatnonzero(repair != self._machine.table), list(self._proof.closed))
        edits = Edits(self._machine, repair, self._traces, rows)
        for row in rows.tolist():
            if time.monotonic() > deadline:
                raise LimitReachedError
            unseen = self._unseen(row)
            fitting, _ = edits.filter_values(row, np.array(unseen, np.intp))
            candidates[row] |= dict.fromkeys(fitting.tolist(), repair)
            if len(fitting) == len(unseen):
                self._proof.closed.add(row)

    def _close_rows(self, deadline: float) -> None:
        """Rows take turns of growing length, so that one hard row cannot use up the time of the easy ones."""
        proof, turn = self._proof, FIRST_TURN_SECONDS
        while not proof.is_complete:
            # Declared rows first: each one that is settled narrows the search for the others.
            for row in np.argsort(proof.best.ravel() != self._machine.table.ravel(), kind="stable").tolist():
                if time.monotonic() > deadline or self._formula.is_full:
                    raise LimitReachedError
                with suppress(LimitReachedError):
                    while row not in proof.closed:
                        if (repair := self._another(row, min(deadline, time.monotonic() + turn))) is None:
                            proof.closed.add(row)
                        else:
                            self._collect(repair, deadline)
            turn *= 4

    def _another(self, row: int, deadline: float) -> Ints | None:
        """A repair that gives `row` a value not seen so far."""
        seen, formula = self._proof.candidates[row], self._formula
        if not (unseen := self._unseen(row)):
            return None
        if self._machine.table.flat[row] == UNKNOWN:
            edited = self._proof.best.copy()
            edited.flat[row] = unseen[0]
            if (repair := formula.complete(edited, row, deadline)) is not None:
                return repair
        if list(seen) == [self._machine.table.flat[row]]:
            literals = [formula.kept(row)]
        else:
            literals = [formula.choices(row)[value] for value in seen]
        repair = formula.find([-literal for literal in literals], deadline, row)
        if repair is None:
            formula.solver.add_clause(literals)
        return repair

    def _unseen(self, row: int) -> list[int]:
        return [value for value in range(self._machine.sizes[row]) if value not in self._proof.candidates[row]]


def _require_enough_states(machine: Machine, traces: Traces) -> None:
    """An observer has one answer a state. A SAT solver takes exponential time over this pigeonhole argument."""
    observers = traces.symbols[traces.offsets[1:] - 1]
    for observer in np.flatnonzero(machine.sizes[: len(machine.symbols)] > len(machine.states)):
        _, firsts = np.unique(traces.answers[observers == observer], return_index=True)
        if len(firsts) > len(machine.states):
            raise NoRepairError(
                sorted(traces.lines[observers == observer][firsts].tolist())[: len(machine.states) + 1], []
            )


def _lines_in_conflict(machine: Machine, traces: Traces, deadline: float, memory: float) -> list[int]:
    """The lines of a subset of `traces` that no machine fits either."""
    blank = machine.with_table(np.full_like(machine.table, UNKNOWN))
    formula = Formula(blank, traces, blank.table, memory, name_traces=True)
    with formula.solver, suppress(LimitReachedError):
        formula.find([], deadline)
        core = set(formula.solver.get_core())
        traces = traces.subset(index for index, root in formula.roots.items() if root in core)
    return sorted(traces.lines.tolist())
