"""What every learning rule is, and the rule that changes nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from typing_extensions import override

from lightning_interventions._compat.ddp import running_ddp
from lightning_interventions.errors import InterventionError
from lightning_interventions.kernels.interface import Kernels
from lightning_interventions.reproducibility.streams import stream

from .parts import Parts, applies_weights_itself
from .processes import Processes
from .saved_state import SavedState

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


class Rule:
    """The base class of all learning rules. A rule changes the gradients that `backward()` leaves on a model.

    Whatever a rule changes as it trains belongs in `saved`, and its random draws come from `generator`, so that a
    resumed run is exact. A new rule usually subclasses `FeedbackRule`, `PopulationRule` or `StepRule`.

    Examples:
        >>> from lightning_interventions.rules import convert
        >>> class SignOfUpdate(Rule):
        ...     def attach(self, model, parts, seed):
        ...         super().attach(model, parts, seed)
        ...         for layer in parts.layers.values():
        ...             layer.weight.register_hook(lambda update: update.sign() if self.enabled else update)
        >>> layer = convert(nn.Linear(2, 1), SignOfUpdate())
        >>> layer(torch.tensor([3.0, -5.0])).backward()
        >>> layer.weight.grad
        tensor([[ 1., -1.]])
    """

    enabled = True
    """False inside `exact`."""
    elementwise_cost = 1.0
    """What compiling saves under this rule, relative to BP."""
    kernels: Kernels | None = None
    """The device's kernels, on the tuned path."""
    capturable = True
    """Whether a CUDA graph, which runs no Python, may replay the pass. A class of your own must set it itself."""
    defines_prediction = False
    """Whether the converted model computes another function than its class does."""
    has_default_seed = False
    """Whether `seed` is this process's own, which the other processes under DDP need not share."""
    is_measured = False
    """True inside a diagnostic, which one process may run alone."""

    parts: Parts
    seed: int = 0
    saved: SavedState
    """Tensors and numbers by name, which the model's `state_dict` holds. It is there from `attach` on."""

    def unserved(self, parts: Parts) -> dict[str, str]:
        """The modules for which `convert` must refuse this rule, each with the reason."""
        kinds = {name: type(module).__name__ for name, module in parts.composites.items()}
        return parts.unserved | {name: applies_weights_itself(kind) for name, kind in kinds.items()}

    def check(self, model: nn.Module, parts: Parts) -> None:
        """Raise an `InterventionError` if the rule cannot serve this model. It changes nothing."""
        if unserved := self.unserved(parts):
            reasons = "; ".join(f"{name!r}, since {reason}" for name, reason in unserved.items())
            raise InterventionError(
                f"{type(self).__name__} cannot serve {reasons}. To leave them to autograd, pass "
                f"exclude={list(unserved)}."
            )

    def attach(self, model: nn.Module, parts: Parts, seed: int) -> None:
        """Install the rule. `convert` calls this once.

        Args:
            model: The model that was given to `convert`.
            parts: Its `layers` and `populations` by name, less those that the user excluded.
            seed: The seed for whatever the rule draws.
        """
        self.parts = parts
        self.seed = seed

    def generator(self, name: str) -> torch.Generator:
        """A CPU generator for the next draws of the stream `name`. Checkpoints hold the stream's position.

        Args:
            name: Any name. Draws from one stream shift no other, nor the data's order or dropout.
        """
        self._agree_on_seed()
        key = f"draws.{name}"
        position = int(self.saved.get(key, 0))
        self.saved[key] = position + 1
        return stream(self.seed, "rule", name, position)

    def compile(self, compiler: Compiler | None) -> None:
        """Run the rule's elementwise arithmetic through `compiler`, or plainly again with None."""

    def extra_macs(self) -> int:
        """Multiply-accumulates for one example, beyond the layers' own products."""
        return 0

    def step_macs(self) -> int:
        """Multiply-accumulates that each step takes, whatever the size of its batch."""
        return 0

    def counters(self) -> dict[str, int]:
        """Work that only this rule does, counted so far."""
        return {}

    @contextmanager
    def exact(self) -> Iterator[None]:
        """Forward and backward passes made inside this block give autograd's gradient."""
        before, self.enabled = self.enabled, False
        try:
            yield
        finally:
            self.enabled = before

    def _processes(self) -> Processes | None:
        """Those that are making this forward pass together, if it runs under DDP."""
        return None if self.is_measured or (ddp := running_ddp()) is None else Processes(ddp)

    def _agree_on_seed(self) -> None:
        """DDP copies the first process's tensors when it starts, and so misses those that a pass draws later."""
        if self.has_default_seed and (processes := self._processes()):
            self.seed, self.has_default_seed = processes.first(self.seed), False


class Backpropagation(Rule):
    """`bp`: backpropagation, which is autograd's exact gradient. The model is left as it is.

    Examples:
        >>> from lightning_interventions.rules import convert
        >>> list(convert(nn.Linear(2, 1), Backpropagation()).state_dict())
        ['weight', 'bias']
    """

    @override
    def unserved(self, parts: Parts) -> dict[str, str]:
        return {}


def rule_of(model: nn.Module) -> Rule:
    """The rule that `convert` gave to a model.

    Args:
        model: The module that was converted.

    Returns:
        Its rule.

    Examples:
        >>> from lightning_interventions.rules import convert
        >>> type(rule_of(convert(nn.Linear(2, 1), "kp"))).__name__
        'KolenPollack'
    """
    rule = getattr(model, "learning_rule", None)
    if not isinstance(rule, Rule):
        for name, part in model.named_modules() if isinstance(model, nn.Module) else ():
            if isinstance(getattr(part, "learning_rule", None), Rule):
                raise InterventionError(
                    f"This {type(model).__name__} has no learning rule of its own, but its {name!r} has: give that "
                    "module, or convert the whole model instead."
                )
        raise InterventionError(f"This {type(model).__name__} has no learning rule: call convert() on it first.")
    return rule
