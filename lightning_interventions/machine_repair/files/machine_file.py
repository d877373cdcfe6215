"""machine.json: reading it, and writing another table in the same form."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np

from lightning_interventions.errors import InterventionError
from lightning_interventions.machine_repair.machine import UNKNOWN, Ints, Machine

from .extra_fields import ExtraFields, resembled
from .json_document import Document, DuplicateKeyObject, InvalidValueError, Number
from .names import Names, Spelling, spelling

MAX_EDITS = 25_000_000  # rows times states: the size of the lattice
FIELDS = ("transitions", "observations", "answers")
Keys = tuple[str, ...]
Result = TypeVar("Result")


class MachineFile:
    """The machine as declared, with the names and spellings of its file. A row that the file leaves out is null."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._content = self._members((), document.parse(document.text))
        self.states, self.actions, self.observers = Names("state"), Names("action"), Names("observer")
        for part in ("transitions", "observations"):
            if not self._content.get(part):
                hint = "".join(
                    f" (is {key!r} a misspelling?)" for key in self._content if resembled(key, (part,)) and key != part
                )
                raise self._error((), f'the machine needs "{part}"{hint}, with an object for each state')
        for name in self._members(("transitions",), self._content["transitions"]):
            self._at(("transitions", name), self.states.add, name)
        moves = list(self._rows("transitions", self.actions))
        observations = list(self._rows("observations", self.observers))
        if not self.observers.texts:
            raise self._error(("observations",), "no state names an observer; give one, even if its answer is null")

        self.answers = [Names(f"answer of {observer!r}") for observer in self.observers.texts]
        self._listed: set[int] = set()  # the observers whose answers are all listed
        self._read_listed_answers()
        shape = len(self.states.texts), len(self.actions.texts) + len(self.observers.texts)
        self._require_within_limit(shape, max(shape[0], *(len(names.texts) for names in self.answers)))
        self._table = np.full(shape, UNKNOWN, np.intp)
        self._as_declared: dict[tuple[int, int], Spelling] = {}
        for keys, state, action, value in moves:
            self._declare(state, action, self._at(keys, self.states.known, value), value)
        for keys, state, observer, value in observations:
            names = self.answers[observer]
            answer = self._at(keys, names.known if observer in self._listed else names.add, value)
            self._declare(state, len(self.actions.texts) + observer, answer, value)
        if moves and all(isinstance(value, Number) for *_, value in moves):
            self.states.spellings = [_as_integer(text) for text in self.states.texts]
        extra_fields = ExtraFields(FIELDS, self.states, self.actions, self.observers, self.answers)
        for field, value in self._content.items():
            self._at((field,), partial(extra_fields.check_machine_field, field), value)

    def observed_answer(self, observer: int, value: Any) -> int:
        """The number of an answer in a trace, which may be one that the machine does not have."""
        names = self.answers[observer]
        if observer in self._listed or names.find(value) is not None:
            return names.known(value)
        if (other := names.lookalike(value)) is not None:
            raise InvalidValueError(
                f"the answer {value!r} looks like {other!r}; spell them alike or, if they differ, "
                f'list both under "answers" in {self._document.name}'
            )
        return names.add(value)

    def machine(self) -> Machine:
        """Unless an observer's answers are listed, it may also give one that has not been seen."""
        answers = tuple(
            (*names.texts, *[None] * (observer not in self._listed)) for observer, names in enumerate(self.answers)
        )
        texts = (tuple(names.texts) for names in (self.states, self.actions, self.observers))
        return Machine(next(texts), next(texts), next(texts), answers, self._table.copy())

    def spellings(self, symbol: int) -> list[Spelling]:
        """How to write each named value of the rows of `symbol`."""
        observer = symbol - len(self.actions.texts)
        return (self.states if observer < 0 else self.answers[observer]).spellings

    def as_written(self, symbol: int, value: int) -> Spelling | None:
        spellings = self.spellings(symbol)
        return spellings[value] if 0 <= value < len(spellings) else None

    def with_table(self, table: Ints) -> dict[str, Any]:
        """The file's content, other keys included, with the rows of `table`."""
        try:
            content = json.loads(self._document.text)
        except ValueError as error:  # Python converts no integer of over 4,300 digits
            raise InterventionError(
                f"{self._document.name} holds a number that is too long; put it in quotes."
            ) from error
        for part, names, first in (
            ("transitions", self.actions, 0),
            ("observations", self.observers, len(self.actions.texts)),
        ):
            content[part] = {
                state_name: {
                    name: self._written(state, symbol, int(table[state, symbol]))
                    for symbol, name in enumerate(names.texts, first)
                }
                for state, state_name in enumerate(self.states.texts)
            }
        return content

    def _written(self, state: int, symbol: int, value: int) -> Spelling | None:
        if value == self._table[state, symbol]:
            return self._as_declared.get((state, symbol))
        return self.as_written(symbol, value)

    def _declare(self, state: int, symbol: int, number: int, value: Any) -> None:
        self._table[state, symbol], self._as_declared[state, symbol] = number, spelling(value)

    def _rows(self, part: str, symbols: Names) -> Iterator[tuple[Keys, int, int, Any]]:
        """The rows of `part` that are not null. Their symbols, and those of the null ones, join `symbols`."""
        seen = set()
        for state_name, rows in self._members((part,), self._content[part]).items():
            state = self._at((part, state_name), self.states.known, state_name)
            for name, value in self._members((part, state_name), {} if rows is None else rows).items():
                keys = (part, state_name, name)
                if (row := (state, self._at(keys, symbols.add, name))) in seen:
                    raise self._error(keys, f"the row of {state_name!r} and {name!r} is given twice")
                seen.add(row)
                if value is not None:
                    yield keys, *row, value

    def _read_listed_answers(self) -> None:
        for name, answers in self._members(("answers",), self._content.get("answers", {})).items():
            keys = ("answers", name)
            self._listed.add(observer := self._at(keys, self.observers.known, name))
            if not isinstance(answers, list) or not answers:
                raise self._error(keys, f"the answers of {name!r} must be a list of one or more names")
            for answer in answers:
                self._at(keys, self.answers[observer].add, answer)

    def _require_within_limit(self, shape: tuple[int, int], values: int) -> None:
        if (edits := shape[0] * shape[1] * values) > MAX_EDITS:
            raise InterventionError(
                f"{self._document.name} has {shape[0] * shape[1]:,} rows of up to {values:,} values, which is "
                f"{edits:,} single edits; the limit is {MAX_EDITS:,}."
            )

    def _members(self, keys: Keys, value: Any) -> dict[str, Any]:
        if isinstance(value, DuplicateKeyObject):
            raise self._error((*keys, value.repeated), f"{value.repeated!r} is given twice")
        if not isinstance(value, dict):
            raise self._error(keys, f"{repr(keys[-1]) if keys else 'the file'} must hold a JSON object")
        return value

    def _at(self, keys: Keys, read: Callable[[Any], Result], value: Any) -> Result:
        """`read(value)`, with any error placed at the line that `keys` lead to."""
        try:
            return read(value)
        except InvalidValueError as invalid:
            raise self._error(keys, invalid) from None

    def _error(self, keys: Keys, message: object) -> InterventionError:
        return self._document.error(self._document.line_of(keys), message)


def _as_integer(text: str) -> Spelling:
    return int(text) if text.removeprefix("-").isdecimal() and str(int(text)) == text else text
