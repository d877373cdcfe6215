"""A user's values as numbers and hashes, which are the same in every process and show no credential."""

import hashlib
import inspect
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import is_dataclass
from functools import partial
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from lightning_interventions.redaction import is_credential_name
from lightning_interventions.reproducibility.digest import digest

# These say how long a run is, where it starts and what it shows, and may change from one start to the next.
_NOT_THE_EXPERIMENT = re.compile(
    r"(^|\.)((max|min|num|n)_epochs|epochs|(max|min)_steps|max_time|ckpt_path|loggers?|(enable_)?progress_bar)(\.|$)"
)
_ADDRESS = re.compile(r" at 0x[0-9a-f]+", re.IGNORECASE)
_MAX_DEPTH = 12


def flattened(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    is_credential = is_credential_name(name.rpartition(".")[2])
    if _NOT_THE_EXPERIMENT.search(name) or (is_credential and isinstance(value, str)):
        return  # a new key to the same service makes no new experiment
    if isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        for key, item in _items(value):
            yield from flattened(f"{name}.{key}" if name else str(key), item, depth + 1)
    elif (value is None or isinstance(value, Real)) and not is_credential:
        yield name, value if value is None or type(value) in (bool, int) else float(value)
    else:
        yield name, hashed(value, depth)


def hashed(value: Any, depth: int) -> str:
    try:
        text = _text(value, depth)
    except Exception:  # whatever a user saves as a hyperparameter, it must not stop the fit
        text = type(value).__qualname__
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _items(mapping: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    for key in mapping:
        try:
            yield key, mapping[key]
        except Exception:  # a Hydra config raises for a value that is missing, or that it cannot interpolate here
            yield key, None


def _text(value: Any, depth: int) -> str:
    """The same for equal values in every process, which `repr` is not."""
    inner = partial(_text, depth=depth + 1)
    if depth > _MAX_DEPTH:
        return type(value).__qualname__
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
        return digest([value])
    if isinstance(value, np.ndarray):
        return inner(value.tolist()) if value.dtype.hasobject else hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, Mapping):
        return str(sorted((inner(key), inner(item)) for key, item in _items(value)))
    if isinstance(value, Sequence | Set) and not isinstance(value, str | bytes | range):
        return str((sorted if isinstance(value, Set) else list)(map(inner, value)))
    if isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    if inspect.isclass(value) or inspect.isroutine(value):
        return value.__qualname__
    if is_dataclass(value) and hasattr(value, "__dict__"):
        return type(value).__qualname__ + inner(vars(value))
    if type(value).__repr__ is object.__repr__:
        return type(value).__qualname__ + inner(numeric_arguments(value))
    return _ADDRESS.sub("", str(value))


def numeric_arguments(thing: object) -> dict[str, Any]:
    """The numbers that `thing` keeps under the names of its constructor's arguments."""
    kept = getattr(thing, "__dict__", {})
    names = [name for name in inspect.signature(type(thing).__init__).parameters if name in kept]
    return {name: kept[name] for name in names if _is_numeric(kept[name]) and not is_credential_name(name)}


def _is_numeric(value: object) -> bool:
    numbers = [*value, *value.values()] if isinstance(value, dict) and value else [value]
    return all(isinstance(number, Real) for number in numbers)
