"""Random machines, traces and deep faults."""

from collections.abc import Sequence

import numpy as np

from lightning_interventions.machine_repair.machine import UNKNOWN, Ints, Machine
from lightning_interventions.machine_repair.traces import Trace, Traces

DEEP_FAULT_ACTIONS = 3
MAX_DRAWS = 1000  # for one walk; in some partial machines every long walk meets an unknown row


def random_machine(
    rng: np.random.Generator, states: int = 8, actions: int = 3, observers: int = 2, answers: int = 4
) -> Machine:
    def names(prefix: str, count: int) -> tuple[str, ...]:
        return tuple(f"{prefix}{index}" for index in range(count))

    table = rng.integers([states] * actions + [answers] * observers, size=(states, actions + observers))
    return Machine(
        names("s", states), names("a", actions), names("o", observers), (names("v", answers),) * observers, table
    )


def random_traces(rng: np.random.Generator, machine: Machine, lengths: Sequence[int]) -> Traces:
    """A random walk of each length from a random state. One that meets an unknown row is drawn again, or left out."""
    actions, pending, found = len(machine.actions), np.array(lengths, np.intp), list[Trace]()
    for _ in range(MAX_DRAWS):
        if not len(pending):
            break
        pending = np.sort(pending)
        offsets = np.concatenate([[0], np.cumsum(pending + 1)])
        symbols = rng.integers(actions, size=offsets[-1])
        symbols[offsets[1:] - 1] = actions + rng.integers(len(machine.observers), size=len(pending))
        starts, blank = rng.integers(len(machine.states), size=len(pending)), np.zeros_like(pending)
        answers = Traces(starts, symbols, offsets, blank, blank).outcomes(machine.table)
        found += (trace for trace in Traces(starts, symbols, offsets, answers, blank) if trace.answer != UNKNOWN)
        pending = pending[answers == UNKNOWN]
    return Traces.of(trace._replace(line=line) for line, trace in enumerate(found, 1))


def deep_faults(machine: Machine) -> Ints:
    """Every (row, wrong destination) that answers as the right one does, yet differs within three more actions."""
    moves, answers = np.hsplit(machine.table, [len(machine.actions)])
    is_alike = ((answers[:, None] == answers) & (answers != UNKNOWN)).all(-1)
    differs = ((answers[:, None] != answers) & (answers[:, None] != UNKNOWN) & (answers != UNKNOWN)).any(-1)
    is_known = (moves[:, None] != UNKNOWN) & (moves != UNKNOWN)
    for _ in range(DEEP_FAULT_ACTIONS):
        differs = differs | (differs[moves[:, None], moves] & is_known).any(-1)
    state, action, wrong = np.nonzero((is_alike & differs)[moves] & (moves != UNKNOWN)[..., None])
    return np.stack([state * len(machine.symbols) + action, wrong], 1)
