"""Which of two accuracies is shown to be higher, and improvement for a unit of displacement."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from lightning_interventions.arguments import require_number
from lightning_interventions.errors import InterventionError


@dataclass(frozen=True)
class Calibration:
    """What you declare about two families near a target, to rank them at exactly that displacement.

    A candidate at distance `d` from the target is assumed to be within `slope * d + error` of its family's
    accuracy at the target. Nothing here can check that.
    """

    tolerance: float
    """The largest such distance, in units of displacement."""
    slopes: tuple[float, float]
    errors: tuple[float, float] = (0.0, 0.0)

    @property
    def allowance(self) -> float:
        slopes = sum(require_number("slopes", slope) for slope in self.slopes)
        errors = sum(require_number("errors", error) for error in self.errors)
        return slopes * require_number("tolerance", self.tolerance) + errors


@dataclass(frozen=True)
class Ranking:
    verdict: Literal["certified", "not resolved"]
    difference: float
    """The first accuracy less the second. If the ranking is certified, its sign says which is higher."""
    allowance: float
    """What the size of the difference must exceed."""


class Efficiency(NamedTuple):
    value: float
    error: float


def rank(
    first: float, second: float, radius: float | tuple[float, float], calibration: Calibration | None = None
) -> Ranking:
    """Rank two measured accuracies, given their simultaneous radius, or one for each.

    A certificate is not a measurement: two lower bounds rank nothing.

    >>> rank(0.97, 0.84, radius=0.03).verdict, rank(0.975, 0.969, radius=0.03).verdict
    ('certified', 'not resolved')
    """
    difference = require_number("first", first, at_most=1) - require_number("second", second, at_most=1)
    radii = radius if isinstance(radius, tuple | list) else (radius, radius)
    allowance = sum(require_number("radius", each) for each in radii) + (calibration.allowance if calibration else 0)
    return Ranking("certified" if abs(difference) > allowance else "not resolved", difference, allowance)


def improvement_per_displacement(
    improvement: float, displacement: float, *, improvement_error: float = 0.0, displacement_error: float = 0.0
) -> Efficiency | None:
    """The ratio and a bound on its error, or None if the displacement could be zero, where it is undefined.

    With `d` the least possible displacement, the bound is `improvement_error / d + displacement_error / d^2`.
    """
    if not -1 <= improvement <= 1:
        raise InterventionError(f"`improvement` is a difference of two fractions, so it cannot be {improvement!r}.")
    least = require_number("displacement", displacement) - require_number("displacement_error", displacement_error)
    if least <= 0:
        return None
    error = require_number("improvement_error", improvement_error) / least + displacement_error / least / least
    return Efficiency(improvement / displacement, error)
