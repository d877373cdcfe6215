"""A config as flat keys: what tells one result from another, and names its folder."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from lightning_interventions.files import json_digest

Values = dict[str, Any]
"""A config as plain data, nested or with dotted keys."""


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def is_under(key: str, parents: Collection[str]) -> bool:
    return any(key == parent or key.startswith(f"{parent}.") for parent in parents)


def keys_apart_from(values: Values, parents: Collection[str]) -> Values:
    """The flat keys that are not under `parents`, with 1.0 as 1."""
    return {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in flatten(values)
        if not is_under(key, parents)
    }


def changes(before: Values, now: Values) -> list[str]:
    keys = [key for key in sorted(before | now) if before.get(key) != now.get(key)]
    return [f"{key} was {before.get(key)!r} and is {now.get(key)!r}" for key in keys]


def folder_name(label: str, identity: Values) -> str:
    """A name that differs whenever `identity` does."""
    return re.sub(r"[^\w-]", "_", label)[:100] + f"-{json_digest(identity)[:8]}"
