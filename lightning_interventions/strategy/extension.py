"""Adds behaviour to objects that Lightning builds for itself, in either of its two namespaces."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def unextended(thing: Any) -> Iterator[None]:
    """Suspends `extended`."""
    extension = type(thing)
    thing.__class__ = extension.__bases__[-1]
    try:
        yield
    finally:
        thing.__class__ = extension


@contextmanager
def extended(thing: Any, mixin: type, **attributes: Any) -> Iterator[None]:
    """Inside the block, `mixin`'s methods override those of `thing`, which also has `attributes`."""
    original = type(thing)
    thing.__class__ = type(original.__name__, (mixin, original), attributes)
    try:
        yield
    finally:
        thing.__class__ = original
