"""Running code around one object's method, where Lightning offers no hook."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .checks import private


def wrap(owner: object, method: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Make `owner.method(...)` call `around(original, ...)`. Returns the function that undoes this."""
    original, shadowed = private(owner, method), vars(owner).get(method)
    setattr(owner, method, partial(around, original))
    return partial(delattr, owner, method) if shadowed is None else partial(setattr, owner, method, shadowed)
