"""Helpers for the hooks that rules install."""

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

Owner = TypeVar("Owner")
Result = TypeVar("Result")

_call_plainly: Callable[..., Any] | None = None


def untraced(function: Callable[..., Result], *args: Any) -> Result:
    """`function(*args)` as plain Python, also inside `torch.compile`."""
    global _call_plainly
    if _call_plainly is None:  # not on import, since this loads the compiler
        _call_plainly = torch.compiler.disable(lambda function, *args: function(*args))
    return _call_plainly(function, *args)


class WhileOwned(Generic[Owner]):
    """A hook on the whole process, which is installed only while an object that needs it is alive."""

    def __init__(self, install: Callable[[], Callable[[], None]]) -> None:
        """`install` returns the function that undoes it."""
        self.owners: weakref.WeakSet[Owner] = weakref.WeakSet()
        self._install = install
        self._count = 0

    def add(self, owner: Owner) -> None:
        self._count += 1
        if self._count == 1:
            self._uninstall = self._install()
        self.owners.add(owner)
        weakref.finalize(owner, self._release)

    def _release(self) -> None:
        self._count -= 1
        if not self._count:
            self._uninstall()
