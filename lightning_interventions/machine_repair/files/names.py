"""The names of one kind of thing, such as states, and the ways in which a file may spell each."""

import json
import re
import reprlib
import unicodedata
from collections.abc import Hashable
from decimal import Decimal
from difflib import get_close_matches
from typing import Any

from .json_document import InvalidValueError, Number

MAX_NAME_LENGTH = 1000
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]{1,4})?")
Spelling = str | int | float | bool


class Names:
    """1, 1.0 and "1" are one name, and so are Unicode's equivalent spellings. Case and spaces count."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.texts: list[str] = []
        self.numbers: dict[str, int] = {}  # by exact text, which is the readers' fast path
        self.spellings: list[Spelling] = []  # as each is to be written
        self._by_meaning: dict[Hashable, int] = {}
        self._by_normalised: dict[Hashable, int] = {}

    def __contains__(self, value: Any) -> bool:
        try:
            return self.find(value) is not None
        except InvalidValueError:
            return False

    def find(self, value: Any) -> int | None:
        if (text := self._text(value)) in self.numbers:
            return self.numbers[text]
        # Only a number is read as one: the texts "1.1" and "1.10" differ.
        return self._by_meaning.get(_as_decimal(text) if isinstance(value, Number) else _nfc(text))

    def known(self, value: Any) -> int:
        if (number := self.find(value)) is None:
            text = self._text(value)
            close = get_close_matches(text, self.texts[:2000], 1)
            advice = f"did you mean {close[0]!r}" if close else f"the machine has {reprlib.repr(self.texts)}"
            raise InvalidValueError(f"unknown {self.kind} {text!r} ({advice}{'?' * len(close)})")
        return number

    def add(self, value: Any) -> int:
        if (number := self.find(value)) is not None:
            return number
        number, text = len(self.texts), self._text(value)
        self.texts.append(text)
        self.spellings.append(spelling(value))
        self.numbers[text] = self._by_normalised[_normalised(text)] = number
        for meaning in (_nfc(text), _as_decimal(text)):
            self._by_meaning.setdefault(meaning, number)
        return number

    def lookalike(self, value: Any) -> str | None:
        """A name that differs from `value` only in case, outer spaces or the way it spells a number or a boolean."""
        number = self._by_normalised.get(_normalised(self._text(value)))
        return None if number is None else self.texts[number]

    def _text(self, value: Any) -> str:
        if isinstance(value, bool):
            return json.dumps(value)
        if not isinstance(value, str):
            found = {list: "a list", float: "NaN or infinity", type(None): "null"}
            raise InvalidValueError(
                f"the {self.kind} must be text, a number, true or false, not {found.get(type(value), 'an object')}"
            )
        if len(value) > MAX_NAME_LENGTH:
            raise InvalidValueError(
                f"the {self.kind} {reprlib.repr(value)} is longer than {MAX_NAME_LENGTH:,} characters"
            )
        if not value.isascii() and any("\ud800" <= each <= "\udfff" for each in value):
            raise InvalidValueError(f"the {self.kind} {value!r} holds half of a surrogate pair")
        return str(value)


def spelling(value: Any) -> Spelling:
    """A number stays one, unless Python would write it in another way, as it would 1.10."""
    if not isinstance(value, Number):
        return value
    return number if json.dumps(number := json.loads(value)) == value else str(value)


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _as_decimal(text: str) -> Decimal | str:
    return Decimal(text) if _NUMBER.fullmatch(text) else text


def _normalised(text: str) -> Hashable:
    plain = _nfc(text).strip().casefold()
    return _as_decimal({"false": "0", "true": "1"}.get(plain, plain))
