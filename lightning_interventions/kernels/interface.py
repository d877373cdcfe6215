"""The operations that the kernels of a CPU or of a GPU may serve. It imports neither Numba nor Triton."""

from torch import Tensor, nn


class CompilationError(RuntimeError):
    """The compiler is missing or has failed, so the caller may fall back to eager execution."""


class Kernels:
    """Each method returns None for arguments that it does not serve, and the caller then uses torch."""

    def convolve(self, layer: nn.Conv2d, x: Tensor, feedback: Tensor | None = None) -> Tensor | None:
        """`layer(x)`, with the error sent back through `feedback` if that is given."""
        return None

    def norm_relu(self, x: Tensor, shortcut: Tensor | None, norm: nn.BatchNorm2d, relu: bool) -> Tensor | None:
        """`relu(norm(x) + shortcut)`, or the same without the ReLU. In training it updates `norm`'s statistics."""
        return None

    def attend(self, joined: Tensor, heads: int) -> Tensor | None:
        """Self-attention, where each token's features are its queries, keys and values, each head by head."""
        return None

    def teach(self, instruction: Tensor, activity: Tensor, *by_unit: Tensor, overwrites: bool = False) -> Tensor | None:
        """Dynamic innovation's teaching signal, given each unit's gain, and its predictor's slope and intercept.

        If it `overwrites`, the signal may take the instruction's place in memory.
        """
        return None

    def inspect(
        self, taught: Tensor, instruction: Tensor, activity: Tensor, *by_unit: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """What an audit finds of that signal: the invariants, and each unit's batch sums of n, P and F."""
        return None

    def project(self, error: Tensor, feedback: Tensor) -> Tensor | None:
        """`error @ feedback`, for an output's error and a population's direct feedback."""
        return None
