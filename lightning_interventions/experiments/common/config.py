"""Typed configs. The defaults and their explanations are in conf/, and the types say what a key may hold."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from lightning_interventions.errors import InterventionError
from lightning_interventions.redaction import redact

from .config_errors import explain
from .identity import Values, changes, folder_name, keys_apart_from

Item = TypeVar("Item")


def _without_repeats(items: list[Any]) -> list[Any]:
    if len(set(items)) < len(items):
        raise ValueError("an item is repeated")
    return items


def _is_path(text: str) -> str:
    if not text or "\0" in text:
        raise ValueError("no file can have this name")
    return text


# An error describes a key by its type and bounds, or by the `description` of its Field if it has one.
Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, le=2**32 - 1)]
Threads = Annotated[int, Field(ge=1, le=1024)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
PathText = Annotated[str, Field(description="a path"), AfterValidator(_is_path)]
Distinct = Annotated[list[Item], Field(json_schema_extra={"uniqueItems": True}), AfterValidator(_without_repeats)]
"""A list without repeats, which may be empty."""
Several = Annotated[Distinct[Item], Field(min_length=1)]
"""A list without repeats, of at least one item. `Seed | Several[Seed]` takes one value or a list."""


def as_list(value: Item | list[Item]) -> list[Item]:
    return value if isinstance(value, list) else [value]


class Section(BaseModel):
    """A config, or a group of its keys. Unknown keys are refused, and no value is converted.

    To check a combination of keys, raise an InterventionError in a `@model_validator(mode="after")`.
    """

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: Any) -> Self:
        """Raises an InterventionError of one sentence: the key, what it must be, and what was given."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InterventionError(explain(error, cls.model_json_schema(), redact(values))) from None

    def values(self) -> Values:
        """The keys that were given, as plain data. They may hold credentials, so never store or show them."""
        return {name: _plain(value) for name, value in self if name in self.model_fields_set}

    def stored(self) -> Values:
        """The same without credentials, for a record, a checkpoint or a page."""
        return redact(self.values())

    def replace(self, **values: Any) -> Self:
        return self.parse(self.values() | values)

    @model_validator(mode="wrap")
    @classmethod
    def _as_given(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        """Pydantic turns 1 into 1.0, which would change the hashes in the names of stored results."""
        section = validate(given)
        fields = vars(section)
        if isinstance(given, dict):
            fields.update({key: value for key, value in given.items() if key in fields and fields[key] == value})
        return section


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.values() if isinstance(value, Section) else value


class Target(Section):
    """An object for Hydra to build, from `values()`: the path of its class, and any arguments."""

    model_config = ConfigDict(extra="allow")
    target: Annotated[str, Field(alias="_target_", description="the path of a class")]

    def values(self) -> Values:
        return {"_target_": self.target, **_plain(self.model_extra)}


class CommandConfig(Section):
    """The keys that every command has."""

    runs: PathText
    out: PathText | None

    OPERATIONAL: ClassVar[tuple[str, ...]] = ("runs", "out", "resume", "fresh", "progress_bar")
    """Keys, or groups of them, that do not affect the result."""
    ADDED: ClassVar[Values] = {}
    """Each dotted key that the first release lacked, with the value that gives that release's behaviour.

    At that value it is no part of the identity, so earlier results keep their folders and still match.
    """

    @classmethod
    def identity_of(cls, stored: Values) -> Values:
        """The flat keys that affect the result, from a config as any release stored it."""
        keys = keys_apart_from(stored, cls.OPERATIONAL)
        return {key: value for key, value in keys.items() if (key, value) not in cls.ADDED.items()}

    def identity(self) -> Values:
        return self.identity_of(self.stored())

    def changes_since(self, stored: Values) -> list[str]:
        """A phrase for each key of the identity that has another value in `stored`."""
        return changes(self.ADDED | self.identity_of(stored), self.ADDED | self.identity())

    def folder(self, label: str, identity: Values | None = None) -> Path:
        """`out`, or else a folder in `runs` that is named after `label` and the identity."""
        name = folder_name(label, self.identity() if identity is None else identity)
        return Path(self.out or Path(self.runs, name)).expanduser().absolute()


class RerunConfig(CommandConfig):
    """For a command that keeps its earlier results when it is run again."""

    resume: bool
    fresh: bool

    @model_validator(mode="after")
    def _resume_or_fresh(self) -> Self:
        if self.resume and self.fresh:
            raise InterventionError("resume=true keeps earlier results and fresh=true sets them aside: give only one.")
        return self
