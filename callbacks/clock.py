"""Times as users write them, and where a Trainer stands among them."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral
from typing import Any, Literal, cast

from lightning_interventions._compat.callbacks import adds_batch_norm_epoch
from lightning_interventions.errors import InterventionError

When = int | str
"""A count of optimizer steps, epochs as in "10ep", or a percentage of the run as in "75%"."""

Unit = Literal["step", "ep", "%"]


@dataclass(frozen=True)
class Time:
    value: Fraction
    unit: Unit

    def __str__(self) -> str:
        return f"step {self!r}" if self.unit == "step" else repr(self)

    def __repr__(self) -> str:
        return str(self.value) if self.unit == "step" else f"'{float(self.value):.12g}{self.unit}'"


def parse_time(argument: str, when: When) -> Time:
    if isinstance(when, Integral) and not isinstance(when, bool) and int(when) >= 0:
        return Time(Fraction(int(when)), "step")
    if isinstance(when, str) and (match := re.fullmatch(r"(\d+(?:\.\d+)?)(ep|%)", when)):
        time = Time(Fraction(match[1]), cast(Unit, match[2]))
        if time.unit == "%" and time.value > 100:
            raise InterventionError(f"`{argument}` is {time}, a time that training will never reach.")
        return time
    raise InterventionError(
        f'`{argument}` must be a step such as 100, epochs such as "10ep" or a percentage such as "75%"; not {when!r}.'
    )


@dataclass(frozen=True)
class Clock:
    """A moment between two batches, on both of a Trainer's scales.

    Each time is compared on its own scale, so it stays exact when the two drift apart, as they do under
    manual optimisation. An *update* is one step of every optimizer.
    """

    step: int
    epoch: Fraction
    updates_per_epoch: int | None
    steps_per_update: int
    max_steps: int | None
    max_epochs: int | None
    regular: bool = True
    """Whether the number of steps in an epoch is known for certain."""
    final: bool = False
    """Whether the run's last batch is over."""

    @classmethod
    def before(cls, trainer: Any, batch_idx: int) -> "Clock":
        automatic = trainer.lightning_module.automatic_optimization
        scheduled = any(hasattr(callback, "get_accumulate_grad_batches") for callback in trainer.callbacks)
        batches, window = trainer.num_training_batches, 1 if scheduled else trainer.accumulate_grad_batches
        per_epoch = None if batches == math.inf else math.ceil(batches / window)
        epoch = Fraction(trainer.current_epoch)
        if per_epoch is not None:
            # A batch inside an accumulation window counts from the window's start.
            start = batch_idx - batch_idx % trainer.accumulate_grad_batches
            epoch += Fraction(start // window, per_epoch)
        added = adds_batch_norm_epoch(trainer)
        max_epochs = trainer.max_epochs - added
        return cls(
            step=trainer.global_step,
            epoch=epoch,
            updates_per_epoch=per_epoch,
            steps_per_update=1 if automatic else max(len(trainer.optimizers), 1),
            max_steps=trainer.max_steps if trainer.max_steps >= 0 else None,
            max_epochs=max_epochs if max_epochs >= 0 else None,
            regular=automatic and not scheduled,
            final=added and trainer.current_epoch == max_epochs,
        )

    def now(self, unit: Unit) -> Fraction:
        return Fraction(self.step) if unit == "step" else self.epoch

    def reached(self, time: Time) -> bool:
        time = self.resolve(time)
        return self.now(time.unit) >= time.value

    def resolve(self, time: Time) -> Time:
        """`time` in steps or epochs."""
        if time.unit != "%":
            return time
        end = self.end
        if end is None or (end.unit == "ep" and self.updates_per_epoch is None):
            raise InterventionError(
                f"{time} needs the run's length, which is unknown. Set `max_steps`, or count in steps."
            )
        return Time(end.value * time.value / 100, end.unit)

    @property
    def limits(self) -> list[Time]:
        given: list[tuple[int | None, Unit]] = [(self.max_steps, "step"), (self.max_epochs, "ep")]
        return [Time(Fraction(limit), unit) for limit, unit in given if limit is not None]

    @property
    def end(self) -> Time | None:
        """The limit that will stop the run."""
        limits = self.limits
        if len(limits) == 2 and self.updates_per_epoch is not None:
            return min(limits, key=self.updates_until)
        return limits[0] if limits else None

    def updates_until(self, time: Time) -> Fraction | float:
        """With a loader of unknown length, an epoch's start is always next from within the epoch before."""
        time = self.resolve(time)
        ahead = time.value - self.now(time.unit)
        if time.unit == "step":
            return ahead / self.steps_per_update
        if self.updates_per_epoch is None:
            return math.inf if ahead > 1 else ahead
        return ahead * self.updates_per_epoch

    def updates_in(self, span: Time) -> Fraction | float:
        if span.unit == "step":
            return span.value / self.steps_per_update
        return math.inf if self.updates_per_epoch is None else span.value * self.updates_per_epoch

    def convert(self, time: Time, unit: Unit) -> Fraction | None:
        """`time` on the scale of `unit`, or None if that takes the loader's length and it is unknown."""
        time = self.resolve(time)
        if time.unit == unit:
            return time.value
        if self.updates_per_epoch is None:
            return None
        per_update = self.steps_per_update if unit == "step" else Fraction(1, self.updates_per_epoch)
        return self.now(unit) + Fraction(self.updates_until(time)) * per_update
