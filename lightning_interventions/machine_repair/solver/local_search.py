"""The non-learned search: take the lattice's best edit, again and again. It is quick, and proves nothing."""

import time

import numpy as np
from numpy.typing import NDArray

from lightning_interventions.machine_repair.machine import UNKNOWN, Ints, Machine
from lightning_interventions.machine_repair.traces import Traces

from .edits import Edits

SAMPLE_SYMBOLS_PER_ROW = 30
MAX_STEPS = 2e9  # bounds the work by a count, so that a rerun takes the same steps


def search(machine: Machine, traces: Traces, deadline: float = np.inf) -> Ints:
    """A complete table that fails as few traces as descent by single edits can reach."""
    table = descend(machine, machine.table, traces, np.arange(machine.table.size), deadline)
    # No single edit helps a trace that crosses two unknown rows, but one may once those rows have any value at all.
    arbitrary = np.random.default_rng(0).integers(machine.sizes).reshape(table.shape)
    nulls = np.flatnonzero(machine.table == UNKNOWN)
    return descend(machine, np.where(table == UNKNOWN, arbitrary, table), traces, nulls, deadline)


def is_sparse(machine: Machine, traces: Traces) -> bool:
    """Whether the traces are so few that a descent reads them all."""
    return len(traces.symbols) <= SAMPLE_SYMBOLS_PER_ROW * machine.table.size


def descend(machine: Machine, start: Ints, traces: Traces, rows: Ints, deadline: float) -> Ints:
    """A copy of `start`, with `rows` edited until no edit of one helps."""
    table, steps = start.copy(), 0
    declared = machine.table.reshape(-1, 1)
    values = np.arange(machine.sizes.max())
    is_change = (declared != UNKNOWN) & (declared != values)
    # The shortest traces cross the fewest faults. Longer ones join the sample once they are seen to fail.
    symbols = SAMPLE_SYMBOLS_PER_ROW * table.size
    chosen = np.arange(np.searchsorted(traces.offsets[1:], symbols, side="right"))
    sample = traces if len(chosen) == len(traces) else traces.subset(chosen)
    while time.monotonic() < deadline:
        failing = sample.failing(table)
        if not len(failing):
            if not len(more := traces.failing(table)[: len(table)]):
                break
            sample = traces.subset(chosen := np.union1d(chosen, more))
            continue
        used = sample.rows_used(table)
        suspects = np.intersect1d(used[np.isin(sample.owners, failing)], rows)
        edits = Edits(machine, table, sample, suspects)
        steps += len(values) * (edits.steps() + table.size)
        if steps > MAX_STEPS or not _make_best_edits(table, sample, edits.extra_failures(), is_change):
            break
    return table


def _make_best_edits(table: Ints, traces: Traces, extra: NDArray[np.float64], is_change: NDArray[np.bool_]) -> bool:
    """Make the best edit, and each other good one that those before it have not weakened. False if none helps."""
    values = (extra + is_change / 2).argmin(1)
    gains = -extra[np.arange(len(extra)), values]
    failures = len(traces.failing(table))
    for row in np.argsort(-gains + is_change[np.arange(len(extra)), values] / 2, kind="stable"):
        if gains[row] < max(1, gains.max() / 2):
            break
        before, table.flat[row] = table.flat[row], values[row]
        if (left := len(traces.failing(table))) <= failures - gains[row]:
            failures = left
        else:
            table.flat[row] = before
    return gains.max() > 0
