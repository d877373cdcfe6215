"""What the pipeline asks of an intervention callback."""

from contextlib import ExitStack
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from .schedule import State

if TYPE_CHECKING:
    from .coordinator import Coordinator


class Stage(IntEnum):
    """The order of events that fall on the same step."""

    PRUNE_TO_SPARSITY = 0
    PRUNE_A_FRACTION = 1
    REGROW = 2
    MODULATE = 3
    OTHER = 4


class Participant:
    """Every method does nothing by default. All that a run changes must go in `state`."""

    stage = Stage.OTHER
    occurrence = 1
    """Tells apart participants whose arguments are equal."""
    leads = False
    """Whether this is the one participant that passes the Trainer's hooks on to the pipeline."""

    def __init__(self, **arguments: Any) -> None:
        shown = (f"{name}={_stable_repr(value)}" for name, value in arguments.items() if value is not None)
        self.identity = f"{type(self).__name__}({', '.join(shown)})"
        self.state: State = {}

    def __repr__(self) -> str:
        return self.identity

    @property
    def key(self) -> str:
        return self.identity if self.occurrence == 1 else f"{self.identity} #{self.occurrence}"

    @property
    def changes_masks(self) -> bool:
        return self.stage <= Stage.REGROW

    def attach(self, run: "Coordinator", cleanup: ExitStack) -> None:
        """Find what to act on, as a fit or an evaluation starts."""

    def check(self, run: "Coordinator") -> None:
        """Refuse what this fit cannot honour, before its first batch."""

    def prepare(self, run: "Coordinator") -> None:
        """Look at the model before any of this moment's events."""

    def waits(self, run: "Coordinator") -> bool:
        """Whether an event is due but has no gradient to go by yet."""
        return False

    def act(self, run: "Coordinator") -> None:
        """Do what is due."""

    def wants_gradients(self, run: "Coordinator") -> bool:
        return False

    def observe(self, run: "Coordinator", optimizer: Optimizer, gradients: dict[str, Tensor]) -> None:
        """See one step's dense gradients, by weight name. An overflowed or skipped step is not shown."""

    def report(self, totals: dict[str, float]) -> None:
        """Add to the figures that are logged."""


def _stable_repr(value: Any) -> str:
    """The same text in every process, so that a resumed callback finds its state."""
    return getattr(value, "__qualname__", type(value).__qualname__) if callable(value) else repr(value)
