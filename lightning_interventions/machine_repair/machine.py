"""A finite machine, whole or partial."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lightning_interventions.errors import InterventionError

Ints = NDArray[np.intp]
UNKNOWN = -1


@dataclass(frozen=True, eq=False)
class Machine:
    """`table[state, symbol]` holds a row's value, or `UNKNOWN`.

    The symbols are the actions, whose values are states, and then the observers, whose values are answers.
    A row's number is its place in the flattened table. An answer named None stands for one not seen so far.
    """

    states: tuple[str, ...]
    actions: tuple[str, ...]
    observers: tuple[str, ...]
    answers: tuple[tuple[str | None, ...], ...]
    table: Ints

    @cached_property
    def symbols(self) -> tuple[str, ...]:
        return self.actions + self.observers

    @cached_property
    def sizes(self) -> Ints:
        """How many values each row can take."""
        return np.tile([len(self.values(symbol)) for symbol in range(len(self.symbols))], len(self.states))

    def values(self, row: int) -> tuple[str | None, ...]:
        observer = row % len(self.symbols) - len(self.actions)
        return self.states if observer < 0 else self.answers[observer]

    def is_transition(self, row: int) -> bool:
        return row % len(self.symbols) < len(self.actions)

    def with_table(self, table: Ints) -> "Machine":
        return replace(self, table=np.array(table).reshape(self.table.shape))

    def changes(self, table: Ints) -> Ints:
        """The declared rows to which `table` gives another value."""
        return np.flatnonzero((self.table != UNKNOWN) & (self.table != table))

    def run(self, start: str, actions: Iterable[str], observer: str) -> str | None:
        """What `observer` answers after `actions`, or None if the way leads through an unknown row."""
        value = _place("state", start, self.states)
        last = len(self.actions) + _place("observer", observer, self.observers)
        for symbol in (*(_place("action", action, self.actions) for action in actions), last):
            if (value := int(self.table[value, symbol])) == UNKNOWN:
                return None
        return self.values(last)[value]


def _place(kind: str, name: str, names: tuple[str, ...]) -> int:
    if str(name) not in names:
        raise InterventionError(f"The machine has no {kind} {name!r}.")
    return names.index(str(name))
