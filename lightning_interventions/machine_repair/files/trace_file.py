"""traces.jsonl: one observation a line."""

from itertools import chain
from typing import Any

import numpy as np

from lightning_interventions.errors import InterventionError
from lightning_interventions.machine_repair.traces import Trace, Traces

from .extra_fields import ExtraFields, unread_evidence
from .json_document import Document, DuplicateKeyObject, InvalidValueError
from .machine_file import MachineFile

MAX_ACTIONS = 10_000  # in one trace
FIELDS = ("start", "actions", "observer", "answer")
_FIELD_SET = frozenset(FIELDS)
_FORM = f"each line must hold one JSON object, with {', '.join(FIELDS)}"
_PADDING = " \t\ufeff"  # files that were joined keep their byte-order marks

Question = tuple[int, ...]  # the start, the actions and the observer


class ConflictError(InterventionError):
    """The traces cannot all be true."""


def read_traces(document: Document, declared: MachineFile, may_conflict: bool = False) -> Traces:
    """The distinct traces, each with the first line that has it. With `may_conflict`, every line is a trace."""
    states, actions, observers = declared.states.numbers, declared.actions.numbers, declared.observers.numbers
    answers, action_number = [names.numbers for names in declared.answers], actions.__getitem__
    found: dict[Question, tuple[int, int]] = {}
    every: list[Trace] = []
    extra_fields = ExtraFields(FIELDS, declared.states, declared.actions, declared.observers, declared.answers)
    for line, text in enumerate(document.text.split("\n"), 1):
        if not (text := text.strip(_PADDING)):
            continue
        record = document.parse(text, line, f"; {_FORM}")
        if isinstance(record, dict) and record.keys() != _FIELD_SET:
            try:
                extra_fields.check_trace(record, line)
            except InvalidValueError as invalid:
                raise document.error(line, invalid) from None
        try:  # the fast path, for names spelt exactly as the machine spells them
            word, observer = record["actions"], observers[record["observer"]]
            if type(record) is not dict or type(word) is not list or len(word) > MAX_ACTIONS:
                raise TypeError
            question = (states[record["start"]], *map(action_number, word), len(actions) + observer)
            answer = answers[observer][record["answer"]]
        except (KeyError, TypeError):
            try:
                question, answer = _interpret(record, declared)
            except InvalidValueError as invalid:
                raise document.error(line, invalid) from None
        if may_conflict:
            every.append(Trace(question[0], question[1:], answer, line))
            continue
        earlier, earlier_line = found.setdefault(question, (answer, line))
        if earlier != answer:
            names = declared.answers[question[-1] - len(actions)].texts
            message = (
                f"the answer {names[answer]!r} contradicts line {earlier_line}, where the same start, actions and "
                f"observer give {names[earlier]!r}"
            )
            raise ConflictError(str(document.error(line, message)))
    for field, line in extra_fields.suspects.items():
        raise document.error(line, unread_evidence(field))
    return Traces.of(every) if may_conflict else _as_arrays(found)


def _interpret(record: Any, declared: MachineFile) -> tuple[Question, int]:
    if not isinstance(record, dict):
        raise InvalidValueError(_FORM)
    if isinstance(record, DuplicateKeyObject):
        raise InvalidValueError(f"{record.repeated!r} is given twice")
    if missing := [key for key in FIELDS if key not in record]:
        raise InvalidValueError(f'the trace has no "{missing[0]}"')
    if not isinstance(word := record["actions"], list):
        raise InvalidValueError('"actions" must be a list, such as ["a", "b"] or []')
    if len(word) > MAX_ACTIONS:
        raise InvalidValueError(f"the trace has {len(word):,} actions, and the limit is {MAX_ACTIONS:,}")
    start, observer = declared.states.known(record["start"]), declared.observers.known(record["observer"])
    question = (start, *map(declared.actions.known, word), len(declared.actions.texts) + observer)
    return question, declared.observed_answer(observer, record["answer"])


def _as_arrays(found: dict[Question, tuple[int, int]]) -> Traces:
    questions = np.fromiter(chain.from_iterable(found), np.intp)
    sizes = np.fromiter(map(len, found), np.intp)
    answers, lines = np.fromiter(chain.from_iterable(found.values()), np.intp).reshape(-1, 2).T
    firsts = np.cumsum(sizes) - sizes
    return Traces.gathered(questions[firsts], questions, firsts + 1, sizes - 1, answers, lines)
