"""Undoes what extra passes do to the counters and random generators that an object keeps for itself."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch


@contextmanager
def preserve_attributes(owner: object) -> Iterator[None]:
    """On exit, restore `owner`'s numbers and generators, also those in its dicts, and the generators in its lists."""
    with ExitStack() as restore:
        for values in (vars(owner), *(value for value in vars(owner).values() if isinstance(value, dict))):
            restore.callback(values.update, {key: item for key, item in values.items() if type(item) in (int, float)})
            for value in values.values():
                for item in value if isinstance(value, list) else [value]:
                    _remember_generator(item, restore)
        yield


def _remember_generator(value: object, restore: ExitStack) -> None:
    if isinstance(value, torch.Generator):
        restore.callback(value.set_state, value.get_state())
    elif isinstance(value, np.random.RandomState):
        restore.callback(value.set_state, value.get_state(legacy=False))
    elif isinstance(value, np.random.Generator):
        restore.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif type(value) is random.Random:
        restore.callback(value.setstate, value.getstate())
