"""Holds each kernel against torch before its first use on a shape.

Triton compiles on the user's machine, for a GPU and with a compiler that our tests may never have met.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, TypeVarTuple

import torch
from torch import Tensor

from lightning_interventions.kernels.interface import CompilationError

Ts = TypeVarTuple("Ts")
T = TypeVar("T")
# Of a result's largest value. Rounding to bfloat16 moves a value by up to 0.004 of itself.
_TOLERANCE = 0.02
_passed: set[tuple[Any, ...]] = set()


def cross_checked(reference: Callable[..., Any]) -> Callable[[Callable[[*Ts], T]], Callable[[*Ts], T]]:
    """The trial is on random values, so it changes nothing, and its verdict does not depend on the user's data."""

    def decorate(operation: Callable[[*Ts], T]) -> Callable[[*Ts], T]:
        @wraps(operation)
        def checked(*arguments: *Ts) -> T:
            # A graph's warm-up has made every call before its capture does, where a trial could not run.
            if (key := (operation, torch.backends.cuda.matmul.allow_tf32, *map(_layout, arguments))) not in _passed:
                _compare(operation, reference, arguments)
                _passed.add(key)
            return operation(*arguments)

        return checked

    return decorate


def _layout(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride(), argument.dtype, argument.device
    return argument


def _compare(operation: Callable[..., Any], reference: Callable[..., Any], arguments: Sequence[Any]) -> None:
    generator = torch.Generator().manual_seed(0)
    ours, theirs = list(arguments), list(arguments)
    for index, argument in enumerate(arguments):
        if isinstance(argument, Tensor):
            ours[index] = torch.empty_like(argument).copy_(torch.randn(argument.shape, generator=generator))
            theirs[index] = ours[index].to(torch.float32, copy=True)
    with torch.autocast(arguments[0].device.type, enabled=False):
        # The arguments count too, since BatchNorm writes its statistics there.
        found, expected = _tensors(operation(*ours), ours), _tensors(reference(*theirs), theirs)
    for value, exact in zip(found, expected, strict=True):
        if not (value - exact).abs().max() <= _TOLERANCE * exact.abs().max():  # a NaN fails too
            name = f"{operation.__module__.rpartition('.')[2]}.{operation.__name__}"
            raise CompilationError(f"the kernel {name} disagrees with torch on this GPU")


def _tensors(results: Any, arguments: list[Any]) -> list[Tensor]:
    results = results if isinstance(results, tuple) else (results,)
    return [each for each in (*results, *arguments) if isinstance(each, Tensor)]
