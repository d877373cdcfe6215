"""Deterministic kernels for the length of a run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """An operation with no deterministic kernel still runs, and torch warns about it by name."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if torch.are_deterministic_algorithms_enabled():  # the user's own, stricter, setting stands
        yield
        return
    memory: Any = torch.utils.deterministic
    before = (torch.backends.cudnn.benchmark, memory.fill_uninitialized_memory)
    torch.use_deterministic_algorithms(True, warn_only=True)
    # Filling new tensors helps only programs that read memory before writing it, and costs a pass each.
    torch.backends.cudnn.benchmark = memory.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.backends.cudnn.benchmark, memory.fill_uninitialized_memory = before
