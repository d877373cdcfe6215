"""The lattice of a definite machine: which traces fail after each single edit."""

import numpy as np
from numpy.typing import NDArray

from lightning_interventions.machine_repair.machine import Ints, Machine
from lightning_interventions.machine_repair.traces import Traces, with_sink

BATCH_ENTRIES = 1 << 16  # keeps a batch in the cache


class Edits:
    """The consequences of setting any one of `rows` of `table` to any value.

    An edit can change only the traces that visit its row, and only from their first visit on.
    """

    def __init__(self, machine: Machine, table: Ints, traces: Traces, rows: Ints) -> None:
        self._machine, self._table, self._traces = machine, table, traces
        self._flat = with_sink(table, max(len(table), machine.sizes.max()))
        used = traces.rows_used(table)
        is_wanted = np.zeros(len(self._flat), bool)
        is_wanted[rows] = True
        places = np.flatnonzero(is_wanted[used])
        places = places[np.argsort(used[places].astype(np.min_scalar_type(table.size)), kind="stable")]
        is_first = np.diff(used[places] * len(traces) + traces.owners[places], prepend=-1) != 0
        self._places = places[is_first]  # by row, and then shortest trace first
        self._rows = used[self._places]
        self._bounds = np.searchsorted(self._rows, np.arange(table.size + 1))

    def visits(self, row: int) -> int:
        """How many traces use `row`."""
        return int(self._bounds[row + 1] - self._bounds[row])

    def steps(self) -> int:
        """How many steps `extra_failures` takes for each value."""
        return int((self._traces.offsets[self._traces.owners[self._places] + 1] - self._places).sum())

    def extra_failures(self) -> NDArray[np.float64]:
        """How many more traces fail after each edit, as (rows, values); infinite where a row has no such value."""
        values = np.arange(self._machine.sizes.max())
        fails_now = self._traces.outcomes(self._table) != self._traces.answers
        extra = np.where(values < self._machine.sizes[:, None], 0.0, np.inf)
        for start in range(0, len(self._places), step := BATCH_ENTRIES // len(values) + 1):
            places, rows = self._places[start : start + step], self._rows[start : start + step]
            change = self._fails(places, rows, values).astype(np.intp) - fails_now[self._traces.owners[places], None]
            firsts = np.flatnonzero(np.diff(rows, prepend=-1))
            extra[rows[firsts]] += np.add.reduceat(change, firsts)
        return extra

    def filter_values(self, row: int, values: Ints) -> tuple[Ints, list[int]]:
        """Those of `values` under which no visitor of `row` fails, and a few traces that rule out the others."""
        deciding = []
        start, end, step = self._bounds[row], self._bounds[row + 1], 32
        while start < end and len(values):
            places = self._places[start : min(start + step, end)]
            fails = self._fails(places, np.full(len(places), row), values)
            while fails.any():
                best = fails.sum(1).argmax()
                deciding.append(int(self._traces.owners[places[best]]))
                values, fails = values[~fails[best]], fails[:, ~fails[best]]
            start, step = start + step, min(4 * step, BATCH_ENTRIES // (len(values) + 1) + 1)
        return values, deciding

    def _fails(self, places: Ints, rows: Ints, values: Ints) -> NDArray[np.bool_]:
        """Whether the trace at each of `places` fails once the row that it uses there has each of `values`."""
        traces, width = self._traces, self._table.shape[1]
        owners = traces.owners[places]
        remaining = traces.offsets[owners + 1] - places - 1
        order = np.argsort(remaining)
        places, rows, remaining = places[order], rows[order, None], remaining[order]
        reached = np.tile(values, (len(places), 1))
        for step, first in enumerate(np.searchsorted(remaining, np.arange(remaining[-1]), side="right").tolist(), 1):
            used = reached[first:] * width + traces.symbols[places[first:] + step, None]
            reached[first:] = np.where(used == rows[first:], values, self._flat[used])
        fails = np.empty(reached.shape, bool)
        fails[order] = reached != traces.answers[owners[order], None]
        return fails
