"""Settings of the whole process, changed for the length of a block."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def attribute_set(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def variable_set(name: str, value: str) -> Iterator[None]:
    """An environment variable."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before
