"""Tells whether a loader has given the same batch again, at a cost that does not grow with the batch."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_interventions.reproducibility.digest import digest

MAX_VALUES = 4096
MAX_LEAVES = 512
MAX_DEPTH = 8


class Fingerprint:
    """Samples the values at once, since a step may change them, and hashes them when asked, which waits for a GPU."""

    def __init__(self, batch: Any) -> None:
        self._samples = [_sample(leaf) for leaf in islice(leaves(batch), MAX_LEAVES)]

    @cached_property
    def _hash(self) -> str:
        samples, self._samples = self._samples, []
        texts = [digest([sample]) if isinstance(sample, Tensor) else sample for sample in samples]
        return hashlib.sha256(repr(texts).encode()).hexdigest()[:16]

    def __str__(self) -> str:
        return self._hash


def leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """The tensors, arrays, numbers and texts in collections and objects."""
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not (value.is_nested or value.is_meta or value.is_quantized):
            yield value
    elif value is None or isinstance(value, np.ndarray | Number | str | bytes):
        yield value
    elif depth < MAX_DEPTH and not callable(value):
        contents = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", {})
        for item in contents.values() if isinstance(contents, Mapping) else contents:
            yield from leaves(item, depth + 1)


def is_plain(value: Any) -> bool:
    """Whether `torch.load(weights_only=True)` will take it."""
    if type(value) in (dict, OrderedDict):
        return all(map(is_plain, [*value, *value.values()]))
    if type(value) in (list, tuple, set):
        return all(map(is_plain, value))
    return value is None or type(value) in (Tensor, bool, int, float, str, bytes)


def _sample(leaf: Any) -> Tensor | str:
    if isinstance(leaf, Tensor):
        return _grid(leaf.detach(), leaf.numel()).clone()
    if isinstance(leaf, np.ndarray):
        sample = _grid(leaf, leaf.size)
        return str(sample.tolist() if sample.dtype.hasobject else sample.tobytes())
    return repr(leaf[:MAX_VALUES] if isinstance(leaf, str | bytes) else leaf)


def _grid(array: Any, size: int) -> Any:
    if size <= MAX_VALUES:
        return array
    per_axis = max(int(MAX_VALUES ** (1 / array.ndim)), 1)
    return array[tuple(slice(None, None, -(-length // per_axis)) for length in array.shape)]
