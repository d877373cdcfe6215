"""Stored JSON results. Each carries its format's version and a checksum, and whatever reads it verifies both."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from lightning_interventions.errors import InterventionError
from lightning_interventions.files import as_stored, json_digest, require_known_format

Content = dict[str, Any]
MAX_DEPTH = 64


class DamagedFileError(InterventionError):
    """The file is not a stored result of this format."""


class EditedFileError(DamagedFileError):
    """The file does not match its checksum."""


@dataclass(frozen=True)
class JsonFormat:
    """One kind of stored JSON file. `OutputFolder.write_json` writes it.

    Args:
        name: The file's usual name.
        version: The `format_version` that this release writes.
        shape: A TypedDict (from typing_extensions) of the keys that readers rely on, after migration. Other keys are
            allowed. It is also what tells our file from a user's of the same name, so name enough of them.
        migrations: For an earlier version, a function that gives the next version's content. A version that differs
            from the next only by lacking the checksum needs none.
        checksum_key: Holds the SHA-256 of the other keys, as JSON with sorted keys, so layout does not count.
        checksum_since: The first version that had it.
        layout: Turns the content into text.
    """

    name: str
    version: int
    shape: Any
    migrations: Mapping[int, Callable[[Content], Content]] = field(default_factory=dict)
    checksum_key: str = "checksum"
    checksum_since: int = 2
    layout: Callable[[Content], str] = field(default=partial(json.dumps, indent=2))

    def with_checksum(self, content: Content) -> Content:
        """`content` as it is stored: with the version and the checksum, and null for what is not finite."""
        stored = {"format_version": 0} | json.loads(json.dumps(as_stored(content))) | {"format_version": self.version}
        return stored | {self.checksum_key: self._checksum(stored)}

    def encode(self, content: Content) -> bytes:
        return self.layout(self.with_checksum(content)).rstrip("\n").encode(errors="backslashreplace") + b"\n"

    def read(self, path: Path) -> Content:
        """The verified content of a file, or of a folder's file of the usual name, migrated to this version.

        `format_version` and the checksum stay as they were stored.
        """
        path = path / self.name if path.is_dir() else path
        try:
            text = path.read_bytes()
        except OSError as error:
            raise InterventionError(f"Cannot read {path}: {error.strerror}.") from error
        with reading(path):
            content = json.loads(text)
            _require_shallow(content)
            if type(version := content["format_version"]) is not int or version < 1:
                raise ValueError(f"its format_version is {version!r}")
            require_known_format(path, version, self.version)
            has_checksum = version >= self.checksum_since or self.checksum_key in content
            if has_checksum and content[self.checksum_key] != self._checksum(content):
                raise EditedFileError(
                    f"{path} was edited or damaged: it does not match its {self.checksum_key}. Restore it from a copy."
                )
            for earlier in range(version, self.version):
                content = self.migrations.get(earlier, dict)(content)
            _validator(self.shape).validate_python(content, strict=True)
        return content

    def _checksum(self, content: Content) -> str:
        return json_digest({key: value for key, value in content.items() if key != self.checksum_key})


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Around code that looks into stored content: a file from before checksums may be wrong at any depth."""
    try:
        yield
    except InterventionError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise DamagedFileError(f"{path} is damaged, or is not ours ({_cause(error)}); it was left as it is.") from error


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg'].lower()}"
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]


def _require_shallow(content: Any) -> None:
    level = [content]
    for _ in range(MAX_DEPTH):
        groups = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [item for group in groups for item in group]):
            return
    raise RecursionError


@cache
def _validator(shape: Any) -> TypeAdapter[Any]:
    return TypeAdapter(shape)
