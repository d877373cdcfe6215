"""The account of a repair: what became of each row, and why."""

import time
from collections import Counter
from typing import Any

import numpy as np

from lightning_interventions.machine_repair.files.machine_file import MachineFile
from lightning_interventions.machine_repair.files.names import Spelling
from lightning_interventions.machine_repair.solver.distinguishing_words import Word, WordFinder
from lightning_interventions.machine_repair.solver.edits import Edits
from lightning_interventions.machine_repair.solver.proof import Proof

from .machine import UNKNOWN, Ints
from .traces import Traces

STATUSES = ("corrected", "filled", "disputed", "open", "unproved", "confirmed", "kept")
ASSUMPTION = (
    "every trace is true, the system has just these states, and the machine has the fewest faults that explain "
    "the traces"
)
MAX_EXAMPLES = 20
MAX_LINES = 100
Entry = dict[str, Any]


class AccountBuilder:
    """Looks up the evidence for changed and null rows first, since any row left at `deadline` goes without it."""

    def __init__(self, declared: MachineFile, proof: Proof, traces: Traces, deadline: float) -> None:
        self._declared, self._proof, self._traces, self._deadline = declared, proof, traces, deadline
        self._machine, self._agreed = proof.machine, proof.agreed()
        self._edits = Edits(self._machine, proof.best, traces, np.arange(proof.best.size))
        self._word_finder = WordFinder(proof, deadline)

    def build(self) -> Entry:
        proof, machine, traces = self._proof, self._machine, self._traces
        is_as_declared = (self._agreed == machine.table) & (self._agreed != UNKNOWN)
        entries = {row: self._entry(row) for row in np.argsort(is_as_declared.ravel(), kind="stable").tolist()}
        rows = [entries[row] for row in range(len(entries))]
        counts = Counter(entry["status"] for entry in rows)
        return {
            "assumption": ASSUMPTION,
            "complete": proof.is_complete,
            "fewest_changes": proof.fewest_changes if proof.candidates else None,
            "changes_at_least": proof.fewest_changes,
            "counts": {status: counts[status] for status in STATUSES},
            "states": len(machine.states),
            "traces": len(traces),
            "contradicted": self._line_summary(traces.contradicting(machine.table)),
            "examples": self._examples(),
            "nearest": None if proof.candidates else self._nearest(),
            "proof_lines": sorted(traces.lines[proof.traces_used].tolist()),
            "rows": rows,
        }

    def _entry(self, row: int) -> Entry:
        declared, agreed = int(self._machine.table.flat[row]), int(self._agreed.flat[row])
        entry = self._row_names(row) | {
            "declared": self._as_written(row, declared),
            "value": self._as_written(row, agreed),
        }
        has_time = time.monotonic() < self._deadline
        if entry["value"] is None:
            return entry | self._null_row(row, declared, has_time)
        alternatives, lines = np.delete(np.arange(self._machine.sizes[row]), agreed), None
        if has_time:
            alternatives, deciding = self._edits.filter_values(row, alternatives)
            lines = sorted(self._traces.lines[deciding].tolist())
        if declared == agreed:
            status = "kept" if len(alternatives) else "confirmed"
        else:
            status = "filled" if declared == UNKNOWN else "corrected"
        return entry | {"status": status, "visits": self._edits.visits(row), "decided_by": lines}

    def _null_row(self, row: int, declared: int, has_time: bool) -> Entry:
        values = sorted(self._proof.candidates.get(row, ()))
        spellings = self._declared.spellings(row % len(self._machine.symbols))
        named = [spellings[value] for value in values if value < len(spellings)]
        words, are_alike = self._word_finder.find(row) if values and has_time else ([], False)
        return {
            "status": "unproved" if row not in self._proof.closed else "open" if declared == UNKNOWN else "disputed",
            "candidates": named,
            "or_unseen_answer": len(named) < len(values),
            "alike": are_alike,
            "try": [self._word_entry(row, word) for word in words],
        }

    def _word_entry(self, row: int, word: Word) -> Entry:
        *actions, observer = word.symbols
        outcomes: dict[int, list[Spelling | None]] = {}
        for value, answer in word.answers.items():
            outcomes.setdefault(answer, []).append(self._as_written(row, value))
        return {
            "start": self._row_names(row)["state"],
            "actions": [self._machine.symbols[action] for action in actions],
            "observer": self._machine.symbols[observer],
            "certain": word.is_certain,
            "outcomes": [
                {"answer": self._as_written(observer, each), "candidates": outcomes[each]} for each in outcomes
            ],
        }

    def _examples(self) -> list[list[Entry]]:
        """The changes of some repairs: one for each choice of rows to change that the search has met."""
        repairs = {id(table): table for values in self._proof.candidates.values() for table in values.values()}
        by_rows = {self._machine.changes(table).tobytes(): table for table in repairs.values()}
        return [self._changes(table) for table in list(by_rows.values())[:MAX_EXAMPLES]]

    def _nearest(self) -> Entry:
        best = self._proof.best
        return {"changes": self._changes(best), "failing": self._line_summary(self._traces.failing(best))}

    def _changes(self, table: Ints) -> list[Entry]:
        rows = self._machine.changes(table).tolist()
        return [self._row_names(row) | {"value": self._as_written(row, table.item(row))} for row in rows]

    def _line_summary(self, indices: Ints) -> Entry:
        return {"count": len(indices), "lines": np.sort(self._traces.lines[indices])[:MAX_LINES].tolist()}

    def _row_names(self, row: int) -> Entry:
        state, symbol = divmod(row, len(self._machine.symbols))
        kind = "action" if self._machine.is_transition(row) else "observer"
        return {"state": self._machine.states[state], kind: self._machine.symbols[symbol]}

    def _as_written(self, row: int, value: int) -> Spelling | None:
        return self._declared.as_written(row % len(self._machine.symbols), value)
