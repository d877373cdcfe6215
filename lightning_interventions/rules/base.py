"""What every learning rule is, and the rule that changes nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import nn

from lightning_interventions.errors import InterventionError

from .parts import Parts

if TYPE_CHECKING:
    from lightning_interventions.kernels.operations import CpuKernels

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


class Rule:
    """Changes the gradients that `backward()` leaves on a model, and never its forward function.

    A rule keeps its tensors on the model's modules, so they move, save and load with the model. A new rule
    usually subclasses `FeedbackRule` or `PopulationRule`.

    Example:
        >>> import torch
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
    kernels: "CpuKernels | None" = None
    """The CPU's kernels, on the tuned path."""

    parts: Parts
    seed: int

    def attach(self, model: nn.Module, parts: Parts, seed: int) -> None:
        """Install the rule. `convert` calls this once.

        Args:
            model: The model that was given to `convert`.
            parts: Its `layers` and `populations` by name, less those that the user excluded.
            seed: The seed for whatever the rule draws.
        """
        self.parts = parts
        self.seed = seed

    def compile(self, compiler: Compiler | None) -> None:
        """Run the rule's elementwise arithmetic through `compiler`, or plainly again with None."""

    def extra_macs(self) -> int:
        """Multiply-accumulates for one example, beyond the layers' own products."""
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


class Backpropagation(Rule):
    """Autograd's exact gradient: the model is left as it is.

    Example:
        >>> from lightning_interventions.rules import convert
        >>> list(convert(nn.Linear(2, 1), Backpropagation()).state_dict())
        ['weight', 'bias']
    """


def rule_of(model: nn.Module) -> Rule:
    """The rule that `convert` gave to a model.

    Args:
        model: The module that was converted.

    Returns:
        Its rule.

    Example:
        >>> from lightning_interventions.rules import convert
        >>> type(rule_of(convert(nn.Linear(2, 1), "kp"))).__name__
        'KolenPollack'
    """
    rule = getattr(model, "learning_rule", None)
    if not isinstance(rule, Rule):
        raise InterventionError(f"This {type(model).__name__} has no learning rule: call convert() on it first.")
    return rule
