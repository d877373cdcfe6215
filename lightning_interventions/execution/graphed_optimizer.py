"""SGD's step as a second CUDA graph, which reads the gradients where the first one writes them.

In a deep, narrow network, the Python that visits each parameter takes longer than the GPU's whole step.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor
from torch.optim import SGD

from .graph import capture_cuda


class GraphedOptimizer:
    """Takes over `optimizer.step`. A replay runs the very kernels that the step would, but none of its hooks.

    A step is captured once it repeats the one before, and replayed for as long as nothing that it depends on changes.
    So a run's first steps, an epoch's short batch and a rate that changes at every step all go the ordinary way.
    """

    def __init__(self, optimizer: SGD) -> None:
        self._optimizer, self._ordinary_step = optimizer, optimizer.step
        self._gradients: dict[Any, Tensor] = {}
        self._previous: Any = None
        self._captured: Any = None
        self._replay: Callable[[], None] = lambda: None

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
        # It holds the objects that it names, so that no others can come to have their ids.
        held = (gradients, state.get("momentum_buffer"))
        now = ([*map(id, held)], options, held)
        if gradients and _is_same(now, self._previous) and not _is_same(now, self._captured):
            self._captured, (self._replay, _) = now, capture_cuda(self._ordinary_step, warm_up_steps=0)
        self._previous = now
        (self._replay if _is_same(now, self._captured) else self._ordinary_step)()


def _is_same(now: Any, earlier: Any) -> bool:
    return earlier is not None and now[:2] == earlier[:2]
