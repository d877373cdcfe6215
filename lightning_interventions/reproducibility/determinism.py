"""Deterministic kernels for the length of a run."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.utils.deterministic

from .settings import attribute_set, variable_set

WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """An operation with no deterministic kernel still runs, and torch warns about it by name."""
    with ExitStack() as undo:
        undo.enter_context(variable_set(WORKSPACE, os.environ.get(WORKSPACE, ":4096:8")))
        if not torch.are_deterministic_algorithms_enabled():  # the user's own, stricter, setting stands
            warned = torch.is_deterministic_algorithms_warn_only_enabled()
            undo.callback(torch.use_deterministic_algorithms, False, warn_only=warned)
            torch.use_deterministic_algorithms(True, warn_only=True)
            undo.enter_context(attribute_set(torch.backends.cudnn, "benchmark", False))
            # Filling new tensors helps only programs that read memory before writing it, and costs a pass each.
            undo.enter_context(attribute_set(torch.utils.deterministic, "fill_uninitialized_memory", False))
        yield
