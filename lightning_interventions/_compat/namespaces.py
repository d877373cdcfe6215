"""Lightning comes as two packages with the same content, and a Trainer knows only the classes of its own."""

import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

from lightning_utilities.core import rank_zero

NAMESPACES = ("pytorch_lightning", "lightning.pytorch")


@cache
def installed_namespaces() -> tuple[Any, ...]:
    """Imports both packages, if both are installed."""
    in_use = next((name for name in NAMESPACES if name in sys.modules), NAMESPACES[0])
    import_module(in_use)
    packages, log = [], rank_zero.log
    for name in NAMESPACES:
        with suppress(ImportError):
            packages.append(import_module(name))
    rank_zero.log = log  # each import claims both packages' messages for its own logger
    return tuple(packages)


def namespace_of(thing: object) -> str:
    """The copy of Lightning that `thing`'s class, or the nearest of its bases, comes from."""
    modules = (kind.__module__ for kind in type(thing).__mro__)
    return next(name for module in modules for name in NAMESPACES if module.startswith(f"{name}."))


def lightning_part(thing: object, module: str) -> Any:
    """Lightning's `module`, from the same copy as `thing`."""
    return import_module(f"{namespace_of(thing)}.{module}")


def callbacks_of(trainer: Any, *kinds: str) -> list[Any]:
    """The Trainer's callbacks of the classes that Lightning names `kinds`."""
    classes = tuple(getattr(lightning_part(trainer, "callbacks"), kind) for kind in kinds)
    return [callback for callback in trainer.callbacks if isinstance(callback, classes)]
