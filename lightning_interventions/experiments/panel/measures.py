"""The value of each of the gate's clauses. A value that is missing or not finite becomes NaN, which fails."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from lightning_interventions.evidence.paired import PairedBounds, paired_bounds
from lightning_interventions.experiments.train.protocol import GIB, INVARIANT_LIMITS

from .grid import Grid, Position
from .records import RunRecord
from .thresholds import thresholds

Record = dict[str, Any]
Reading = Callable[[Record], float]


class Pending(Exception):
    """A run that the value needs has no record yet."""


def read(*keys: str) -> Reading:
    def reading(record: Record) -> float:
        value: Any = record
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value if type(value) in (int, float) and math.isfinite(value) else math.nan

    return reading


ACCURACY, ALIGNMENT, MACS = read("test_accuracy"), read("diagnostics", "alignment"), read("counters", "macs_protocol")


@dataclass(frozen=True)
class Results:
    grid: Grid
    runs: dict[Position, RunRecord]

    def by_seed(self, reading: Reading, method: str, depth: int) -> list[float]:
        try:
            return [reading(self.runs[Position(method, depth, seed)].record) for seed in self.grid.seeds]
        except KeyError:
            raise Pending from None

    def of_all(self, reading: Reading, *methods: str) -> list[float]:
        pairs = [(method, depth) for method in methods or self.grid.methods for depth in self.grid.depths]
        return [value for pair in pairs for value in self.by_seed(reading, *pair)]

    def lead(self, method: str, other: str, depth: int) -> PairedBounds:
        return _bounds(_minus(self.by_seed(ACCURACY, method, depth), self.by_seed(ACCURACY, other, depth)))

    def gains(self, method: str) -> list[float]:
        shallowest, deepest = self.grid.depths[0], self.grid.depths[-1]
        return _minus(self.by_seed(ACCURACY, method, deepest), self.by_seed(ACCURACY, method, shallowest))

    def alignment(self, depth: int) -> float:
        return fmean(self.by_seed(ALIGNMENT, "dynamic", depth))

    def macs_over_bp(self, method: str, depth: int) -> list[float]:
        return list(map(_ratio, self.by_seed(MACS, method, depth), self.by_seed(MACS, "bp", depth)))


def _minus(first: list[float], second: list[float]) -> list[float]:
    return [a - b for a, b in zip(first, second, strict=True)]


def _bounds(differences: list[float]) -> PairedBounds:
    return paired_bounds(differences, thresholds()["confidence"])


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole > 0 else math.nan


def _fraction_above_zero(values: list[float]) -> float:
    return fmean(value if math.isnan(value) else value > 0 for value in values)


def _late_cosine(record: Record) -> float:
    epochs, history = record["config"]["epochs"], record["diagnostics"].get("feedback_cosine_history", [])
    by_epoch = {point["epoch"]: point for point in history}
    late = range(epochs - math.ceil(epochs * thresholds()["late_share"]) + 1, epochs + 1)
    return fmean(read("value")(by_epoch.get(epoch, {})) for epoch in late)


def _neutral_fraction(record: Record) -> float:
    return _ratio(read("counters", "neutral_observations")(record), read("counters", "examples")(record))


def _each(reading: Reading, *methods: str) -> Callable[[Results, int], Iterable[float]]:
    return lambda results, _: results.of_all(reading, *methods)


# Each clause's title, and its values at a depth. All of the values must pass, and the worst is shown.
MEASURES: dict[str, tuple[str, Callable[[Results, int], Iterable[float]]]] = {
    "bp_accuracy": ("Mean BP accuracy", lambda r, d: [fmean(r.by_seed(ACCURACY, "bp", d))]),
    "lowest_dynamic_accuracy": ("Lowest dynamic accuracy", lambda r, d: r.by_seed(ACCURACY, "dynamic", d)),
    "deficit_to_bp": ("Dynamic's mean deficit to BP", lambda r, d: [r.lead("bp", "dynamic", d).mean]),
    "deficit_to_bp_bound": ("Upper bound on the deficit to BP", lambda r, d: [r.lead("bp", "dynamic", d).upper]),
    "deficit_to_kp": ("Dynamic's mean deficit to KP", lambda r, d: [r.lead("kp", "dynamic", d).mean]),
    "deficit_to_kp_bound": ("Upper bound on the deficit to KP", lambda r, d: [r.lead("kp", "dynamic", d).upper]),
    "lead_over_dfa": ("Dynamic's mean lead over DFA", lambda r, d: [r.lead("dynamic", "dfa", d).mean]),
    "lead_over_dfa_bound": ("Lower bound on the lead over DFA", lambda r, d: [r.lead("dynamic", "dfa", d).lower]),
    "depth_gain": ("Dynamic's mean gain from depth", lambda r, _: [fmean(r.gains("dynamic"))]),
    "depth_gain_bound": ("Lower bound on the gain from depth", lambda r, _: [_bounds(r.gains("dynamic")).lower]),
    "seeds_that_gain": (
        "Share of seeds that gain from depth",
        lambda r, _: [_fraction_above_zero(r.gains("dynamic"))],
    ),
    "depth_gain_shortfall": (
        "BP's mean gain from depth, less dynamic's",
        lambda r, _: [fmean(_minus(r.gains("bp"), r.gains("dynamic")))],
    ),
    "alignment": ("Dynamic's mean alignment", lambda r, d: [r.alignment(d)]),
    "lowest_alignment": ("Dynamic's lowest alignment", lambda r, d: r.by_seed(ALIGNMENT, "dynamic", d)),
    "alignment_retained": (
        "Deepest over shallowest mean alignment",
        lambda r, _: [_ratio(r.alignment(r.grid.depths[-1]), r.alignment(r.grid.depths[0]))],
    ),
    "final_cosine": ("Lowest final feedback cosine", _each(read("diagnostics", "feedback_cosine"), "dynamic")),
    "late_cosine": ("Lowest mean cosine of the late epochs", _each(_late_cosine, "dynamic")),
    **{
        name: (f"Worst {name.replace('_', ' ')}", _each(read("diagnostics", name), "dynamic"))
        for name in INVARIANT_LIMITS
    },
    "predictor_examples": ("Predictor examples", _each(read("counters", "predictor_examples"), "dynamic")),
    "neutral_observations": ("Neutral observations an example", _each(_neutral_fraction, "dynamic")),
    "task_loss_queries": ("Task-loss queries", _each(read("counters", "task_loss_queries"))),
    "kp_macs": ("KP's MACs over BP's", lambda r, d: r.macs_over_bp("kp", d)),
    "dynamic_macs": ("Dynamic's MACs over BP's", lambda r, d: r.macs_over_bp("dynamic", d)),
    "projection_operations": ("Projection operations", _each(read("counters", "projection_operations"), "dynamic")),
    "peak_memory": ("Peak memory, GiB", _each(lambda record: read("counters", "peak_memory_bytes")(record) / GIB)),
    "test_evaluations": ("Test evaluations", _each(read("counters", "test_evaluations"))),
}
