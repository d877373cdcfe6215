"""Lightning comes as two packages with the same content, and a Trainer knows only the classes of its own."""

from importlib import import_module
from typing import Any

NAMESPACES = ("pytorch_lightning", "lightning.pytorch")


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
