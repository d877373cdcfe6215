"""Each method's results at each depth, and their paired differences, over the seeds that have ended."""

import math
from collections import defaultdict
from dataclasses import asdict
from statistics import fmean
from typing import Any

from lightning_interventions.evidence.paired import paired_bounds

from .grid import Grid, Position
from .measures import ACCURACY, ALIGNMENT, MACS, Record, read
from .records import RunRecord
from .thresholds import thresholds

COSTS = {
    "macs_protocol": MACS,
    "wall_seconds": read("wall_seconds"),
    **{name: read("counters", name) for name in ("macs_executed", "projection_operations", "peak_memory_bytes")},
}


def summarise(grid: Grid, runs: dict[Position, RunRecord]) -> dict[str, Any]:
    finished: dict[tuple[str, int], dict[int, Record]] = defaultdict(dict)
    for position in grid.positions():
        if position in runs and math.isfinite(ACCURACY(runs[position].record)):
            finished[position.method, position.depth][position.seed] = runs[position].record
    subject = "dynamic" if "dynamic" in grid.methods else grid.methods[-1]
    differences = [
        {"method": subject, "other": other, "depth": depth, **asdict(paired_bounds(paired, thresholds()["confidence"]))}
        for (other, depth), records in finished.items()
        if other != subject and (paired := _paired(finished.get((subject, depth), {}), records))
    ]
    return {"groups": [_group(*key, records) for key, records in finished.items()], "differences": differences}


def _paired(ours: dict[int, Record], theirs: dict[int, Record]) -> list[float]:
    pairs = [(record, theirs[seed]) for seed, record in ours.items() if seed in theirs]
    return [ACCURACY(a) - ACCURACY(b) for a, b in pairs if a["data"]["fingerprint"] == b["data"]["fingerprint"]]


def _group(method: str, depth: int, by_seed: dict[int, Record]) -> dict[str, Any]:
    records = list(by_seed.values())
    cosines = defaultdict(list)
    for record in records:
        for point in record["diagnostics"].get("feedback_cosine_history", []):
            cosines[point["epoch"]].append(math.nan if point["value"] is None else point["value"])
    return {
        "method": method,
        "depth": depth,
        "seeds": list(by_seed),
        "accuracy": [ACCURACY(record) for record in records],
        "alignment": [ALIGNMENT(record) for record in records],
        "feedback_cosine": {"epochs": list(cosines), "means": [fmean(values) for values in cosines.values()]},
        **{name: fmean(map(reading, records)) for name, reading in COSTS.items()},
    }
