"""When a callback acts: once, or repeatedly between two times."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

from lightning_interventions.errors import InterventionError

from .clock import Clock, Time, When, parse_time

State = dict[str, Any]
"""A callback's progress through one run, in types that any checkpoint can hold."""


@dataclass(frozen=True)
class EventSchedule:
    """Events at `at`, then `every` so often up to `until`. It keeps its place in the `progress` passed in."""

    at: Time
    until: Time | None = None
    every: Time | None = None
    opens: bool = True
    """Whether `at` itself is an event."""
    closes: Literal["always", "on a tick", "never"] = "on a tick"
    """Whether `until` is one."""
    at_least: int = 0
    """So many repeats come before `until`, closer together than `every` if need be."""

    @classmethod
    def parse(cls, at: When, until: When | None = None, every: When | None = None, **kind: Any) -> "EventSchedule":
        table = cls(
            parse_time("at", at),
            None if until is None else parse_time("until", until),
            None if every is None else parse_time("every", every),
            **kind,
        )
        if table.every is not None and table.every.value == 0:
            raise InterventionError("`every` must be above zero.")
        if (end := table.until) and end.value <= (table.at.value if end.unit == table.at.unit else 0):
            raise InterventionError(f"`until` ({end}) must come after `at` ({table.at}).")
        return table

    @property
    def exist(self) -> bool:
        """Whether there is any event at all."""
        return self.opens or self.every is not None or self.closes == "always"

    def check(self, owner: str, clock: Clock, progress: State) -> None:
        """Raise an error for times that this run cannot honour."""
        if progress.get("done"):
            return
        for time in (self.at, self.until, self.every):
            if time is None:
                continue
            if time.unit == "ep" and time.value.denominator > 1 and clock.updates_per_epoch is None:
                raise InterventionError(f"{owner}: {time} needs the loader's length, which is unknown.")
            if time is not self.every:
                _require_reachable(owner, time, clock)
        if self.until is not None:
            until = clock.resolve(self.until)
            at = clock.convert(self.at, until.unit)
            must_fit = self.closes == "never" and not self.at_least
            every = clock.convert(self.every, until.unit) if self.every and must_fit else 0
            if at is not None and every is not None and at + every >= until.value:
                raise InterventionError(f"{owner} will never act: in this run {self.until} comes too early.")

    def upcoming(self, clock: Clock, progress: State) -> list[Time]:
        """The times at which the next event falls due; it takes the first of them."""
        if progress.get("done"):
            return []
        if "origin" not in progress:
            return [self.at] if self.opens else []
        times = [self.until] if self.until is not None and self.closes == "always" else []
        if self.opens and not progress["ticks"]:
            return [self.at, *times]
        if self.every is not None:
            every = self._interval(clock, progress)
            times.append(Time(Fraction(progress["origin"][every.unit]) + progress["ticks"] * every.value, every.unit))
        return times

    def due(self, clock: Clock, progress: State) -> bool:
        if progress.get("done") or not self.exist or not clock.reached(self.at):
            return False
        if "origin" not in progress:
            progress.update(origin=self._origin(clock), ticks=0 if self.opens else 1)
        over = self.until is not None and clock.reached(self.until)
        due = any(clock.reached(time) for time in self.upcoming(clock, progress))
        if over and (not due or self.closes == "never"):
            progress["done"] = True
            return False
        # A repeat that merely coincides with the run's end would leave no step to recover in.
        return due and (over or not clock.final or not progress["ticks"])

    def advance(self, clock: Clock, progress: State) -> None:
        """Note that the event which was due has happened."""
        progress["ticks"] += 1
        if self.every is not None:
            every = self._interval(clock, progress)
            elapsed = clock.now(every.unit) - Fraction(progress["origin"][every.unit])
            progress["ticks"] = math.floor(elapsed / every.value) + 1
        progress["done"] = clock.reached(self.until) if self.until is not None else self.every is None

    def unfinished(self, progress: State) -> bool:
        """Whether the first event, or a last one that is sure to come, is still ahead."""
        if progress.get("done") or not self.exist:
            return False
        return self.closes == "always" or progress.get("ticks", 0) < (1 if self.opens else 2)

    def has_more(self, clock: Clock, progress: State) -> bool:
        """Whether another event is known to come before the run ends."""
        if self.unfinished(progress):
            return True
        end = self.until or clock.end
        if clock.final or end is None or not (upcoming := self.upcoming(clock, progress)):
            return False
        next_event, last = min(map(clock.updates_until, upcoming)), clock.updates_until(end)
        if clock.updates_per_epoch is None and upcoming[0].unit == (end := clock.resolve(end)).unit:
            next_event, last = upcoming[0].value, end.value
        return next_event < last < math.inf or (self.until is not None and next_event == last < math.inf)

    def fraction_done(self, clock: Clock, progress: State) -> Fraction:
        """How far the run is from `at` to `until`, from 0 to 1."""
        if self.until is None or clock.reached(self.until):
            return Fraction(self.until is not None)
        until = clock.resolve(self.until)
        origin = Fraction(progress["origin"][until.unit])
        return (clock.now(until.unit) - origin) / (until.value - origin)

    def _interval(self, clock: Clock, progress: State) -> Time:
        assert self.every is not None
        every = clock.resolve(self.every)
        if not self.at_least or self.until is None:
            return every
        until = clock.resolve(self.until)
        longest = Time((until.value - Fraction(progress["origin"][until.unit])) / (self.at_least + 1), until.unit)
        return min(every, longest, key=clock.updates_in) if longest.value > 0 else every

    def _origin(self, clock: Clock) -> dict[str, str]:
        origin = {"step": str(clock.step), "ep": str(clock.epoch)}
        at = clock.resolve(self.at)
        # Repeats count from the stated time, unless the callback has joined a run that was already past it.
        if clock.updates_until(at) > -1:
            origin[at.unit] = str(at.value)
        return origin


def _require_reachable(owner: str, time: Time, clock: Clock) -> None:
    resolved = clock.resolve(time)
    for limit in clock.limits:
        # Where an epoch's steps can vary, the other scale gives only an estimate. `max_steps` overrules it.
        if limit.unit != resolved.unit and not clock.regular and clock.max_steps is not None:
            continue
        position = clock.convert(resolved, limit.unit)
        if position is not None and position > limit.value:
            last = clock.convert(limit, resolved.unit)
            end = limit if last is None else Time(last, resolved.unit)
            raise InterventionError(f"{owner}: training ends at {end}, so it will never reach {time}.")
