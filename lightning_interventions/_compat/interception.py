"""Runs our code around the methods and properties of objects that Lightning builds for itself."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from .checks import private

Proceed = Callable[[], Any]
"""Runs the original method, with the arguments that Lightning gave, and returns its result."""
Around = Callable[[Proceed], Any]


@contextmanager
def intercepted(thing: Any, **arounds: Around) -> Iterator[None]:
    """Inside the block, each named method or property of `thing` calls its `around` instead."""
    original = type(thing)
    overrides = {name: _override(private(original, name), around) for name, around in arounds.items()}
    thing.__class__ = type(original.__name__, (original,), overrides | {"__module__": original.__module__})
    try:
        yield
    finally:
        thing.__class__ = original


@contextmanager
def suspended(thing: Any) -> Iterator[None]:
    """Inside the block, an intercepted `thing` is Lightning's own again."""
    subclass = type(thing)
    (thing.__class__,) = subclass.__bases__
    try:
        yield
    finally:
        thing.__class__ = subclass


def _override(inherited: Any, around: Around) -> Any:
    if isinstance(inherited, property):
        return property(_override(inherited.fget, around))
    return lambda *args, **kwargs: around(partial(inherited, *args, **kwargs))
