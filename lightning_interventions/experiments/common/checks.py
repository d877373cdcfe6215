"""What a config's keys may hold, for every verb. Imports no torch."""

import math
from collections.abc import Callable, Collection
from typing import Any

from lightning_interventions.errors import InterventionError

from .identity import changes, flatten, folder_name, is_under, keys_apart_from  # noqa: F401

Config = dict[str, Any]
Check = tuple[Callable[[Any], bool], str]

EXPERIMENT_HEADER = "an experiment's file must begin with `# @package _global_`, with no `---` or byte-order mark first"


def whole(low: int, high: float = math.inf) -> Check:
    wanted = f"a whole number of at least {low}" if high == math.inf else f"a whole number from {low} to {high}"
    return lambda value: type(value) is int and low <= value <= high, wanted


def number(accepts: Callable[[float], bool], wanted: str) -> Check:
    return lambda value: type(value) in (int, float) and math.isfinite(value) and accepts(value), wanted


def one_of(*choices: str) -> Check:
    return lambda value: value in choices, f"one of {', '.join(choices)}"


def or_null(check: Check) -> Check:
    return lambda value: value is None or check[0](value), f"{check[1]}, or null"


def list_of(check: Check) -> Check:
    def accepts(value: Any) -> bool:
        return isinstance(value, list) and value != [] and all(map(check[0], value)) and len(set(value)) == len(value)

    return accepts, f"a list without repeats, each item {check[1]}"


def or_list(check: Check) -> Check:
    return lambda value: check[0](value) or list_of(check)[0](value), f"{check[1]}, or a list of them without repeats"


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


SWITCH: Check = (lambda value: type(value) is bool, "true or false")
PATH: Check = (lambda value: isinstance(value, str) and value != "", "a path")
POSITIVE = number(lambda value: value > 0, "a positive number")
NOT_NEGATIVE = number(lambda value: value >= 0, "a number of at least 0")
SHARE = number(lambda value: 0 <= value <= 1, "a number from 0 to 1")
SEED = whole(0, 2**32 - 1)
FOLDERS = {"runs": PATH, "out": or_null(PATH)}


def check_keys(
    config: Config, checks: dict[str, Check], optional: Collection[str] = (), unchecked: Collection[str] = ()
) -> None:
    """Refuse a key that is missing, holds a wrong value, or is neither in `checks` nor under one of `unchecked`."""
    values = dict(flatten(config))
    for key, (accepts, wanted) in checks.items():
        if key in values and not accepts(values[key]):
            raise InterventionError(f"{key} must be {wanted}, not {values[key]!r}.")
    if missing := [key for key in checks if key not in values and key not in optional]:
        raise InterventionError(f"The config must set {missing[0]}.")
    if unknown := [key for key in values if key not in checks and not is_under(key, unchecked)]:
        advice = EXPERIMENT_HEADER if unknown[0].startswith("experiment.") else "add --help to see the keys"
        raise InterventionError(f"Unknown key {unknown[0]!r}, which would have no effect: {advice}.")
