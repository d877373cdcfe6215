"""A user's module as JSON values. A notebook has no source file, so its code is taken as bytecode.

`first_step` shows what the module does at first; only the code shows what it does in a later epoch.
"""

import inspect
from collections.abc import Mapping
from functools import partial
from types import CodeType
from typing import Any

from torch import nn

_METHODS = ("forward", "training_step", "configure_optimizers")
_LIBRARIES = ("torch", "pytorch_lightning", "lightning", "lightning_fabric")


def definition(model: nn.Module, loss: object) -> list[Any]:
    """The modules' plain attributes, the hyperparameters and the main methods, which a folder's candidates share."""
    attributes = [
        {name: value for name, value in vars(module).items() if not name.startswith("_")} for module in model.modules()
    ]
    return _plain([attributes, getattr(model, "hparams", None), loss, [getattr(model, name) for name in _METHODS]])


def all_methods(model: nn.Module) -> list[Any]:
    """The methods of every class of the user's that `model` is made of. They count as source code."""
    classes = dict.fromkeys(kind for module in model.modules() for kind in type(module).__mro__)
    own = (kind for kind in classes if kind.__module__.partition(".")[0] not in _LIBRARIES)
    return _plain([{name: each for name, each in vars(kind).items() if inspect.isfunction(each)} for kind in own])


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
