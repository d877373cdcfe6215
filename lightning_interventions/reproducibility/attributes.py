"""Undoes what extra passes do to the counters, containers and random generators that an object keeps for itself."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_GENERATORS = torch.Generator | np.random.Generator | np.random.RandomState


@contextmanager
def preserve_attributes(*owners: object, tensors: bool = False) -> Iterator[None]:
    """Inside, `owners` hold copies of their containers and generators. On exit, each has its old attributes back.

    With `tensors`, those are copied too, a module's parameters and buffers among them.
    """
    copies: dict[int, Any] = {}  # what was shared stays shared

    def copied(value: Any) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        if isinstance(value, dict | list | set):
            result: Any = copies.setdefault(id(value), copy.copy(value))
            for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
                result[key] = copied(result[key])
            return result
        if tensors and isinstance(value, Tensor):
            is_parameter = isinstance(value, nn.Parameter)
            return copies.setdefault(id(value), copy.deepcopy(value) if is_parameter else value.detach().clone())
        is_generator = isinstance(value, _GENERATORS) or type(value) is random.Random
        return copies.setdefault(id(value), copy.deepcopy(value)) if is_generator else value

    originals = [(vars(owner), dict(vars(owner))) for owner in owners]
    try:
        for attributes, original in originals:
            attributes.update({name: copied(value) for name, value in original.items()})
        yield
    finally:
        for attributes, original in originals:
            attributes.clear()
            attributes.update(original)
