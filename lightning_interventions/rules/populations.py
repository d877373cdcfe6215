"""The base of rules that act on populations, the outputs of a model's activations."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_interventions.errors import InterventionError

from .base import Rule
from .layers import Parts


@dataclass(frozen=True)
class Population:
    """One call of one module: a model may use the same ReLU several times in a pass."""

    module: nn.Module
    module_name: str
    call: int

    @property
    def name(self) -> str:
        return f"{self.module_name}#{self.call}" if self.call else self.module_name

    def get(self, what: str) -> Any:
        """The tensor stored as `what`, or None."""
        return getattr(self.module, f"{what}_{self.call}", None)

    def store(self, what: str, value: Tensor) -> None:
        self.module.register_buffer(f"{what}_{self.call}", value)

    def require_shape(self, stored: torch.Size, cells: torch.Size) -> None:
        if stored != cells:
            raise InterventionError(
                f"The rule keeps a value for each cell of {self.name!r}, whose shape has changed from "
                f"{tuple(stored)} to {tuple(cells)}: keep the input's size fixed."
            )


class PopulationRule(Rule):
    """Sizes its tensors on the first training pass, since only then are the populations' shapes known."""

    stored: tuple[str, ...] = ()
    """The names under which the rule stores tensors in a `Population`."""

    def on_population(self, population: Population, activity: Tensor) -> Tensor:
        """Called for each population of a training pass. Later layers see what it returns."""
        raise NotImplementedError

    def on_output(self, output: Any) -> Any:
        """Called at the end of a training pass. The model returns what it returns."""
        return output

    @override
    def attach(self, model: nn.Module, parts: Parts, seed: int) -> None:
        super().attach(model, parts, seed)
        self._calls: Counter[str] | None = None
        for name, module in parts.populations.items():
            module.register_forward_hook(partial(self._after_activation, name))
        model.register_forward_pre_hook(self._begin_pass)
        model.register_forward_hook(self._end_pass)
        model.register_load_state_dict_pre_hook(self._make_room)

    def populations(self) -> Iterator[Population]:
        """The populations in which the rule has stored something."""
        for name, module in (self.parts.populations | self.parts.layers).items():
            for buffer, _ in module.named_buffers(recurse=False):
                what, _, call = buffer.rpartition("_")
                if what in self.stored[:1]:
                    yield Population(module, name, int(call))

    @property
    def active(self) -> bool:
        return self.enabled and torch.is_grad_enabled()

    def visit(self, name: str, module: nn.Module, activity: Tensor) -> Tensor:
        if self._calls is None:
            raise InterventionError(
                f"{name!r} ran outside a call of the converted model, where {type(self).__name__} cannot follow "
                "it: convert the module that you call, and call it as model(x), not model.forward(x)."
            )
        self._calls[name] += 1
        return self.on_population(Population(module, name, self._calls[name] - 1), activity)

    def _begin_pass(self, model: nn.Module, args: Any) -> None:
        self._calls = Counter()

    def _after_activation(self, name: str, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return self.visit(name, module, output) if self.active and output.requires_grad else output

    def _end_pass(self, model: nn.Module, args: Any, output: Any) -> Any:
        self._calls = None
        return self.on_output(output) if self.active else output

    def _make_room(self, model: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
        """Lets a model that has not run yet load the tensors of one that has."""
        device = next(model.parameters()).device
        homes = self.parts.populations | self.parts.layers
        for key, value in state.items():
            home, _dot, buffer = key.removeprefix(prefix).rpartition(".")
            is_ours = key.startswith(prefix) and home in homes and buffer.rpartition("_")[0] in self.stored
            if is_ours and not hasattr(homes[home], buffer):
                homes[home].register_buffer(buffer, torch.empty_like(value, device=device))
