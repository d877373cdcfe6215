"""Starts a Triton kernel, which Triton compiles on its first use."""

from typing import Any

from lightning_interventions.kernels.interface import CompilationError


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    try:
        kernel[grid](*arguments, **constants)
    except Exception as error:  # it comes from Triton, its assembler or the C compiler
        raise CompilationError(f"{type(error).__name__}: {error}") from error
