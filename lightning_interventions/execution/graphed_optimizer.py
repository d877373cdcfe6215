"""SGD's step as a second CUDA graph, which reads the gradients where the first one writes them.

In a deep, narrow network, the Python that visits each parameter takes longer than the GPU's whole step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

from torch import Tensor
from torch.optim import SGD

from .graph import replayed


@dataclass(frozen=True)
class _Step:
    """What a captured step depends on."""

    gradients: dict[Any, Tensor]
    first_momentum: Tensor | None
    """Resetting or loading the optimizer's state replaces it, along with all the others."""
    options: list[dict[str, Any]]

    def repeats(self, earlier: "_Step | None") -> bool:
        if earlier is None or self.options != earlier.options:
            return False
        return self.gradients is earlier.gradients and self.first_momentum is earlier.first_momentum


class GraphedOptimizer:
    """Takes over `optimizer.step`. A replay runs the very kernels that the step would, but none of its hooks.

    A step is captured once it repeats the one before, and replayed for as long as nothing that it depends on changes.
    So a run's first steps, an epoch's short batch and a rate that changes at every step all go the ordinary way.
    """

    def __init__(self, optimizer: SGD) -> None:
        self._optimizer, self._ordinary_step = optimizer, optimizer.step
        self._gradients: dict[Any, Tensor] = {}
        self._previous: _Step | None = None
        self._captured: _Step | None = None
        self._replay: Callable[[], object] = self._ordinary_step

        @wraps(optimizer.step)  # a scheduler looks for its mark
        def step(closure: Callable[[], Any]) -> Any:
            loss = closure()
            self._step()
            return loss

        vars(optimizer)["step"] = step

    def take(self, gradients: dict[Any, Tensor]) -> None:
        """Stands for the backward pass. Each replay of a graph must give the same dictionary."""
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        self._gradients = gradients

    def _step(self) -> None:
        gradients, self._gradients = self._gradients, {}
        state = self._optimizer.state.get(next(iter(gradients)), {}) if gradients else {}
        options = [{name: group[name] for name in self._optimizer.defaults} for group in self._optimizer.param_groups]
        now = _Step(gradients, state.get("momentum_buffer"), options)
        if gradients and now.repeats(self._previous) and not now.repeats(self._captured):
            self._captured, self._replay = now, replayed(self._ordinary_step, warm_up_steps=0)
        self._previous = now
        (self._replay if now.repeats(self._captured) else self._ordinary_step)()
