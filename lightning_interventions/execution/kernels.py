"""Compiles a rule's small tensor functions for a GPU.

One kernel serves every layer of its shape, so compile time does not grow with depth.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_interventions._compat.inductor import compile_traced
from lightning_interventions.kernels.interface import CompilationError

_compiled: dict[Any, Callable[..., Any]] = {}


def compile_kernel(
    function: Callable[..., Any], batch_size: int, memory_format: torch.memory_format
) -> Callable[..., Any]:
    """`function` without autograd, compiled where its first argument is a full batch.

    It may branch on shapes and on arguments that are not tensors.
    An epoch's one short batch would double the compile time, so it runs uncompiled.
    """

    def kernel(*args: Any) -> Any:
        if args[0].shape[0] != batch_size:
            return function(*args)
        tensors = [
            value.contiguous(memory_format=memory_format) if value.dim() == 4 else value
            for value in args
            if isinstance(value, Tensor)
        ]
        # Looking the kernel up here costs a third of what torch.compile's guards and wrappers do.
        signature = [(value.shape, value.dtype) if isinstance(value, Tensor) else value for value in args]
        settings = (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled())
        key = (function, memory_format, tensors[0].device, *settings, *signature)
        if key not in _compiled:
            _compiled[key] = _compile(function, args, tensors)
        return _compiled[key](*tensors)

    return kernel


def _compile(function: Callable[..., Any], args: tuple[Any, ...], tensors: list[Tensor]) -> Callable[..., Any]:
    def of_tensors(*traced: Tensor) -> Any:
        supply = iter(traced)
        return function(*(next(supply) if isinstance(value, Tensor) else value for value in args))

    options = {
        # The thread count is written into the generated code, so it must be part of the cache's key.
        "cpp.threads": torch.get_num_threads(),
        # These kernels wait for memory, so recomputing a value is cheaper than storing it.
        "realize_reads_threshold": 64,
        "realize_acc_reads_threshold": 64,
        "realize_opcount_threshold": 256,
        "size_asserts": False,
    }
    examples = [torch.empty_like(tensor) for tensor in tensors]  # distinct, even if two arguments are one
    try:
        return compile_traced(of_tensors, examples, options)
    except Exception as error:
        raise CompilationError(f"{type(error).__name__}: {error}") from error
