"""Rows that every repair must change, shown by counting. Long traces need it: a SAT solver cannot count.

A trace that the declarations get wrong must have a changed row on its path. Give such paths weights, and let a row's
load be the weight of the paths through it. If the `n` largest loads sum to less than all the weight, no `n` rows meet
every path. Linear programming proposes the weights, and the sum is checked in integers, so rounding proves nothing.
"""

import time

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linprog
from scipy.sparse import csr_array

from lightning_interventions.machine_repair.machine import Ints, Machine
from lightning_interventions.machine_repair.traces import Traces

PATHS_PER_ROUND = 200
MAX_ROUNDS = 30
WEIGHT_UNITS = 2**30


def forced_rows(machine: Machine, traces: Traces, changed: Ints, deadline: float) -> tuple[list[int], list[int]]:
    """Those of `changed` that every fitting machine with no more changes has too, and the traces that show it."""
    wrong = traces.contradicting(machine.table)
    failing = traces.subset(wrong)
    visits = np.ones(len(failing.symbols), bool), (failing.owners, failing.rows_used(machine.table))
    paths = csr_array(visits, shape=(len(wrong), machine.table.size)).astype(np.int64)
    forced, used, pending, misses = list[int](), list[int](), changed.tolist(), 0
    while misses < len(pending) and time.monotonic() < deadline:
        row = pending.pop(0)
        is_allowed = np.arange(machine.table.size) != row
        if (weighted := _too_many(paths[:, is_allowed], len(pending) + 1, deadline)) is None:
            pending.append(row)
            misses += 1
            continue
        forced.append(row)
        used += wrong[weighted].tolist()
        is_unmet = paths @ ~is_allowed == 0
        paths, wrong, misses = paths[is_unmet], wrong[is_unmet], 0
    return forced, used


def _too_many(paths: csr_array, allowed: int, deadline: float) -> Ints | None:
    """Some of `paths` that no `allowed` rows all meet, if counting shows that."""
    lengths = np.diff(paths.indptr)
    if not len(lengths):
        return None
    if not lengths.all():
        return lengths.argmin(keepdims=True)
    active = np.argsort(lengths, kind="stable")[:PATHS_PER_ROUND]
    for _ in range(MAX_ROUNDS):
        if (seconds := deadline - time.monotonic()) <= 0:
            break
        cover = linprog(np.ones(paths.shape[1]), -paths[active], -np.ones(len(active)), options={"time_limit": seconds})
        if not cover.success:
            break
        weights = (-cover.ineqlin.marginals * WEIGHT_UNITS).clip(0).astype(np.int64)
        if _outweighs(paths[active], weights, allowed):
            return active[weights > 0]
        covered = paths @ cover.x
        worst = np.argsort(covered, kind="stable")[:PATHS_PER_ROUND]
        if not len(missed := worst[covered[worst] < 1 - 1e-6]):
            break
        active = np.concatenate([active[cover.slack < 0.3], missed])
    return None


def _outweighs(paths: csr_array, weights: NDArray[np.int64], allowed: int) -> bool:
    return bool(np.sort(weights @ paths)[-allowed:].sum() < weights.sum())
