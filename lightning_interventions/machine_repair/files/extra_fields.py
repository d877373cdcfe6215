"""Tells harmless extra fields, such as an id or a note, from those that a repair would be wrong to ignore.

A field is judged by its name first, and by its values if the name says nothing.
"""

import re
import reprlib
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from .json_document import InvalidValueError, Number
from .names import Names

# Words of a field's name, in the singular.
_BOOKKEEPING = """
    at author comment count created date description device doc duration file format host id index latency layout len
    length line meta metadata ms name note position remark run schema second seed session source started stat tag
    test time timestamp title ts url user version
"""
_EVIDENCE = "action answer edge emission input observation observer output replies reply response state transition"
_MAYBE_EVIDENCE = """
    accept accepted accepting actual destination end expected final ignore invalid label last negative out outcome
    path rejected result skip target to valid value verdict
"""
BOOKKEEPING, EVIDENCE, MAYBE_EVIDENCE = (set(words.split()) for words in (_BOOKKEEPING, _EVIDENCE, _MAYBE_EVIDENCE))
EMPTY: tuple[Any, ...] = (None, "", [], {})
IGNORE_IT = 'To have it ignored, move it under "meta"'


@lru_cache(maxsize=1024)
def words_of(field: str) -> tuple[str, ...]:
    """The words of finalStates, or of final_states, are final and state."""
    words = (word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", field))
    return tuple(word if word in BOOKKEEPING | EVIDENCE else word.removesuffix("s") for word in words)


def is_harmless(field: str, value: Any) -> bool:
    """The last word says what a field holds: an output_file is a file, and test_outputs are outputs."""
    words = words_of(field) or ("",)
    return value in EMPTY or words[-1] in BOOKKEEPING or words[0] in ("n", "num", "meta")


@lru_cache(maxsize=1024)
def resembled(field: str, known: tuple[str, ...]) -> str | None:
    """The one of `known` that `field` may be a misspelling of."""
    return next(iter(get_close_matches(field.strip().casefold()[:100], known, 1, 0.8)), None)


def is_among(value: Any, kinds: Collection[Names], numbers_count: bool = True) -> bool:
    """Whether `value` is a name of one of `kinds`. A number or a truth value may be one by mere chance."""
    is_text = isinstance(value, str) and not isinstance(value, Number)
    return (is_text or numbers_count) and any(value in names for names in kinds)


class ExtraFields:
    """Judges the fields of a machine file or a trace, other than those that are `known`."""

    def __init__(
        self, known: tuple[str, ...], states: Names, actions: Names, observers: Names, answers: Sequence[Names]
    ) -> None:
        self._known, self._states, self._actions, self._observers = known, states, actions, observers
        self._listable = {
            "state": states,
            "action": actions,
            "input": actions,
            "alphabet": actions,
            "observer": observers,
        }
        self._results = (states, *answers)
        self.suspects: dict[str, int] = {}  # trace fields whose every value so far is evidence, and their first lines
        self._cleared: set[str] = set()

    def check_machine_field(self, field: str, value: Any) -> None:
        if field in self._known or (field not in self._observers and is_harmless(field, value)):
            return
        if (other := resembled(field, self._known)) is not None:
            raise _misspelling(field, other)
        words = words_of(field)
        is_named_so = field in self._observers or (EVIDENCE | {"trace"}).difference(self._listable).intersection(words)
        if is_named_so or self._is_table_of_rows(value):
            raise InvalidValueError(
                f'{field!r} seems to say how the machine behaves, and would not be read; give rows under "transitions" '
                f'or "observations", and traces in the trace file. {IGNORE_IT}'
            )
        # A field such as "states" or "initial_state" is harmless unless it tells of a name that the rows lack.
        if words and (names := self._listable.get(words[-1])) and value != str(len(names.texts)):
            for item in value if isinstance(value, list | dict) else [value]:
                if item not in names:
                    raise InvalidValueError(
                        f'{field!r} has {reprlib.repr(item)}, which is no {names.kind} in "transitions" and '
                        f'"observations"; add it there, with null for what is unknown. {IGNORE_IT}'
                    )

    def check_trace(self, trace: dict[str, Any], line: int) -> None:
        """Refuse a field that its name gives away. One that only its values give away joins `suspects`."""
        for field, value in trace.items():
            if field in self._known or field in self._cleared or value in EMPTY:
                continue
            if field not in self._observers and is_harmless(field, value):
                self._cleared.add(field)
            elif self._is_named_as_evidence(field) and not resembled(field, self._missing(trace)):
                raise unread_evidence(field)
            elif (other := resembled(field, self._known)) is not None:
                raise _misspelling(field, other)
            elif self._is_evidence(field, value, len(word) if isinstance(word := trace.get("actions"), list) else 0):
                self.suspects.setdefault(field, line)
            else:
                self.suspects.pop(field, None)
                self._cleared.add(field)

    def _missing(self, trace: dict[str, Any]) -> tuple[str, ...]:
        return tuple(field for field in self._known if field not in trace)

    def _is_named_as_evidence(self, field: str) -> bool:
        return field in self._observers or not EVIDENCE.isdisjoint(words_of(field))

    def _is_table_of_rows(self, value: Any) -> bool:
        """Whether `value` gives some state a name for an action, an observer or an output."""
        by_state = value.items() if isinstance(value, dict) else ()
        return any(
            (symbol in self._actions or self._is_named_as_evidence(symbol)) and type(item) in (str, bool)
            for state, rows in by_state
            if state in self._states and isinstance(rows, dict)
            for symbol, item in rows.items()
        )

    def _is_evidence(self, field: str, value: Any, steps: int) -> bool:
        """Whether `value`, in a trace of `steps` actions, holds states, answers, or something seen at each step."""
        is_suggestive = not MAYBE_EVIDENCE.isdisjoint(words_of(field))
        if isinstance(value, dict):
            members = ((key, item) for key, item in value.items() if not is_harmless(key, item))
            return any(self._is_named_as_evidence(key) or self._is_evidence(key, item, steps) for key, item in members)
        if not isinstance(value, list):
            is_flag = is_suggestive and value in (True, False, "0", "1")
            return is_flag or is_among(value, self._results, is_suggestive)
        is_per_step = len(value) - steps in (0, 1)
        return all(
            (is_per_step and type(item) in (str, bool))
            or is_among(item, (*self._results, self._actions), is_per_step)
            or self._is_evidence(field, item, steps)
            for item in value
            if item is not None
        )


def unread_evidence(field: str) -> InvalidValueError:
    return InvalidValueError(
        f"{field!r} seems to say what the system did, and would not be read: a trace has only its start, its actions, "
        f"and one observer's answer after the last action. Write a trace for each answer that was seen, with the "
        f"actions up to it. {IGNORE_IT}"
    )


def _misspelling(field: str, known: str) -> InvalidValueError:
    return InvalidValueError(f'{field!r} looks like a misspelling of "{known}"; spell it so, once. {IGNORE_IT}')
