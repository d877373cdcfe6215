"""How a user's module trains, so that a folder never answers for another rate or loss with its earlier results."""

import inspect
from collections.abc import Mapping
from functools import partial
from types import CodeType
from typing import Any

from torch import nn

_METHODS = ("forward", "training_step", "configure_optimizers")


def recipe(model: nn.Module, loss: object) -> list[Any]:
    """The modules' plain attributes, the hyperparameters, and the bytecode, since a notebook has no source file."""
    attributes = [
        {name: value for name, value in vars(module).items() if not name.startswith("_")} for module in model.modules()
    ]
    return _plain([attributes, getattr(model, "hparams", None), loss, [getattr(model, name) for name in _METHODS]])


def _plain(value: Any, depth: int = 8) -> Any:
    """JSON values that are the same in every process. Of any other object, only its kind."""
    inner = partial(_plain, depth=depth - 1)
    if value is None or isinstance(value, str | int | float):
        return repr(value)
    if depth and isinstance(value, Mapping):
        return [[inner(key), inner(item)] for key, item in value.items()]
    if depth and isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if depth and isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    if depth and isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, inner(value.co_consts)]
    if depth and (inspect.isfunction(value) or inspect.ismethod(value)):
        return inner(getattr(inspect.unwrap(value), "__code__", None))
    return (value if isinstance(value, type) else type(value)).__name__
