"""The account of a repair: what became of each row, and why."""

import time
from collections import Counter
from typing import Any

import numpy as np

from .edits import Edits
from .machine import UNKNOWN, Ints
from .machine_file import MachineFile
from .names import Spelling
from .proof import Proof
from .traces import Traces
from .words import Adviser, Word

STATUSES = ("corrected", "filled", "disputed", "open", "unproved", "confirmed", "kept")
ASSUMPTION = (
    "every trace is true, the system has just these states, and the machine has the fewest faults that explain "
    "the traces"
)
MAX_EXAMPLES = 20
MAX_LINES = 100
Entry = dict[str, Any]


class Accountant:
    """Explains changed and open rows first. A row that is not reached by `deadline` goes without its reasons."""

    def __init__(self, declared: MachineFile, proof: Proof, traces: Traces, deadline: float) -> None:
        self._declared, self._proof, self._traces, self._deadline = declared, proof, traces, deadline
        self._machine, self._agreed = proof.machine, proof.agreed()
        self._edits = Edits(self._machine, proof.best, traces, np.arange(proof.best.size))
        self._adviser = Adviser(proof, deadline)

    def account(self) -> Entry:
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
            "contradicted": self._some_lines(traces.contradicting(machine.table)),
            "examples": self._examples(),
            "nearest": None if proof.candidates else self._nearest(),
            "proof_lines": sorted(traces.lines[proof.traces_used].tolist()),
            "rows": rows,
        }

    def _entry(self, row: int) -> Entry:
        declared, agreed = int(self._machine.table.flat[row]), int(self._agreed.flat[row])
        entry = self._located(row) | {"declared": self._spelt(row, declared), "value": self._spelt(row, agreed)}
        has_time = time.monotonic() < self._deadline
        if entry["value"] is None:
            return entry | self._doubts(row, declared, has_time)
        rivals, lines = np.delete(np.arange(self._machine.sizes[row]), agreed), None
        if has_time:
            rivals, deciding = self._edits.sift(row, rivals)
            lines = sorted(self._traces.lines[deciding].tolist())
        if declared == agreed:
            status = "kept" if len(rivals) else "confirmed"
        else:
            status = "filled" if declared == UNKNOWN else "corrected"
        return entry | {"status": status, "visits": self._edits.visits(row), "decided_by": lines}

    def _doubts(self, row: int, declared: int, has_time: bool) -> Entry:
        values = sorted(self._proof.candidates.get(row, ()))
        spellings = self._declared.spellings(row % len(self._machine.symbols))
        named = [spellings[value] for value in values if value < len(spellings)]
        words, are_alike = self._adviser.advise(row) if values and has_time else ([], False)
        return {
            "status": "unproved" if row not in self._proof.closed else "open" if declared == UNKNOWN else "disputed",
            "candidates": named,
            "or_unseen_answer": len(named) < len(values),
            "alike": are_alike,
            "try": [self._trial(row, word) for word in words],
        }

    def _trial(self, row: int, word: Word) -> Entry:
        *actions, observer = word.symbols
        outcomes: dict[int, list[Spelling | None]] = {}
        for value, answer in word.answers.items():
            outcomes.setdefault(answer, []).append(self._spelt(row, value))
        return {
            "start": self._located(row)["state"],
            "actions": [self._machine.symbols[action] for action in actions],
            "observer": self._machine.symbols[observer],
            "certain": word.is_certain,
            "outcomes": [{"answer": self._spelt(observer, each), "candidates": outcomes[each]} for each in outcomes],
        }

    def _examples(self) -> list[list[Entry]]:
        """The changes of some repairs: one for each choice of rows to change that the search has met."""
        repairs = {id(table): table for values in self._proof.candidates.values() for table in values.values()}
        by_rows = {self._machine.changes(table).tobytes(): table for table in repairs.values()}
        return [self._changes(table) for table in list(by_rows.values())[:MAX_EXAMPLES]]

    def _nearest(self) -> Entry:
        best = self._proof.best
        return {"changes": self._changes(best), "failing": self._some_lines(self._traces.failing(best))}

    def _changes(self, table: Ints) -> list[Entry]:
        rows = self._machine.changes(table).tolist()
        return [self._located(row) | {"value": self._spelt(row, table.item(row))} for row in rows]

    def _some_lines(self, indices: Ints) -> Entry:
        return {"count": len(indices), "lines": np.sort(self._traces.lines[indices])[:MAX_LINES].tolist()}

    def _located(self, row: int) -> Entry:
        state, symbol = divmod(row, len(self._machine.symbols))
        kind = "action" if self._machine.is_transition(row) else "observer"
        return {"state": self._machine.states[state], kind: self._machine.symbols[symbol]}

    def _spelt(self, row: int, value: int) -> Spelling | None:
        return self._declared.spelt(row % len(self._machine.symbols), value)
