"""What every learning rule is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from lightning_interventions.errors import InterventionError

from .layers import Parts

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


class Rule:
    """Changes the gradients that `backward()` leaves on a model, and never its forward function.

    A rule keeps its tensors on the model's modules, so they move, save and load with the model.
    """

    enabled = True
    elementwise_cost = 1.0
    """What compiling saves under this rule, relative to BP."""
    parts: Parts
    seed: int

    def attach(self, model: nn.Module, parts: Parts, seed: int) -> None:
        """Install the rule. `convert` calls this once."""
        self.parts = parts
        self.seed = seed

    def compile(self, compiler: Compiler | None) -> None:
        """Run the rule's elementwise arithmetic through `compiler`, or plainly again with None."""

    def extra_macs(self) -> int:
        """Multiply-accumulates an example, beyond the layers' own products."""
        return 0

    def counters(self) -> dict[str, int]:
        """Work that only this rule does, counted so far."""
        return {}

    @contextmanager
    def exact(self) -> Iterator[None]:
        """Passes begun inside this block give autograd's gradient."""
        before, self.enabled = self.enabled, False
        try:
            yield
        finally:
            self.enabled = before


def rule_of(model: nn.Module) -> Rule:
    """The rule that `convert` gave to `model`."""
    rule = getattr(model, "learning_rule", None)
    if not isinstance(rule, Rule):
        raise InterventionError(f"This {type(model).__name__} has no learning rule: call convert() on it first.")
    return rule
