"""Makes an optimizer's next update that of a fresh one."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer


class FreshStates:
    """The state with which optimizers were built. Most have none until their first step, but Adagrad's has.

    Zeroing would be no reset: NAdam, Rprop, Adagrad and damped SGD start from something other than zero.
    """

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self._states = {
            optimizer: apply_to_collection(dict(optimizer.state), Tensor, _Stored.of)
            for optimizer in _with_inner(optimizers)
        }

    def reset(self, optimizers: Iterable[Optimizer]) -> None:
        for optimizer in _with_inner(optimizers):
            optimizer.state.clear()
            for parameter, state in self._states.get(optimizer, {}).items():
                optimizer.state[parameter] = apply_to_collection(state, _Stored, _Stored.tensor)


@dataclass
class _Stored:
    """Kept on the CPU, since it is rarely needed."""

    values: Tensor
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "_Stored":
        return cls(tensor.detach().to("cpu", copy=True), tensor.device)

    def tensor(self) -> Tensor:
        return self.values.to(self.device, copy=True)


def _with_inner(optimizers: Iterable[Optimizer]) -> Iterator[Any]:
    for optimizer in optimizers:
        yield optimizer
        if hasattr(optimizer, "optim"):  # ZeroRedundancyOptimizer wraps the real one
            yield optimizer.optim
