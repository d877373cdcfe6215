"""What the candidates' numbers show: the radius, the matches and the rankings. Imports no torch."""

from collections import defaultdict
from dataclasses import asdict, replace
from itertools import combinations
from statistics import fmean

from lightning_interventions.evidence.matching import match, shared_targets
from lightning_interventions.evidence.paired import PairedBounds, paired_bounds
from lightning_interventions.evidence.radii import accuracy_radius
from lightning_interventions.evidence.ranking import Calibration, rank

from .config import StudyConfig
from .results import BASELINE, OUTCOMES, Record, value


def conclusions(candidates: list[Record], examples: int, config: StudyConfig) -> Record:
    count = sum(map(_accuracies, candidates))
    radius = accuracy_radius(count, examples, config.delta)
    by_seed: dict[int, list[Record]] = {seed: [] for seed in config.seeds}
    for candidate in candidates:
        by_seed[candidate["seed"]].append(candidate)

    families = list(config.families)
    rankings, contrasts = _as_run(by_seed, families, radius)
    matches, shared = [], []
    for seed, own in by_seed.items():
        eligible = {name: [c for c in own if c["family"] == name and _is_allowed(c, config)] for name in families}
        moved = {name: [c["budget"][config.match_on] for c in each] for name, each in eligible.items()}
        ranges = shared_targets(moved, config.tolerance) if len(moved) > 1 else []
        shared.append({"seed": seed, "ranges": ranges})
        for target in config.targets or [(low + high) / 2 for low, high in ranges]:
            found = match(moved, target, config.tolerance)
            nearest = {name: None if i is None else eligible[name][i]["name"] for name, i in found.nearest.items()}
            status = "unmatched" if found.missing else "matched"
            matches.append(
                {"seed": seed, "target": target, "status": status, "nearest": nearest, "missing": found.missing}
            )
            chosen = [eligible[name][index] for name, index in (found.chosen or {}).items()]
            rankings += [
                _ranking(*pair, outcome, radius, target, _calibration(config, target))
                for outcome in OUTCOMES
                for pair in combinations(chosen, 2)
            ]
    return {
        "accuracies": count,
        "radius": radius,
        "shared_targets": shared,
        "matches": matches,
        "rankings": rankings,
        "across_seeds": _across_seeds(rankings, len(by_seed), contrasts, examples, config),
    }


def _accuracies(candidate: Record) -> int:
    """Every estimate that a statement may use. One radius covers a certificate's fractions at all noise levels."""
    stages = sum(len(candidate[stage] or ()) for stage in ("acute", "challenged", "removed", "profile"))
    certificate = candidate["certificate"]
    return stages + (0 if certificate["refused"] else 1 + len(certificate["at"]))


def _is_allowed(candidate: Record, config: StudyConfig) -> bool:
    spent = candidate["budget"] | candidate["budget"]["cost"]
    return all(limit is None or spent[key] <= limit for key, limit in config.limits)


def _calibration(config: StudyConfig, target: float) -> Calibration | None:
    slope, error = config.calibration.slope, config.calibration.error
    return None if slope is None else Calibration(config.tolerance * target, (slope, slope), (error, error))


def _as_run(by_seed: dict[int, list[Record]], names: list[str], radius: float) -> tuple[list[Record], int]:
    """Rankings of each family's best listed setting, whatever its budget, and how many there were to choose from."""
    settings: dict[str, dict[str, list[Record]]] = {name: defaultdict(list) for name in (*names, BASELINE)}
    for candidate in (each for own in by_seed.values() for each in own if each["origin"] == "listed"):
        settings[candidate["family"]][candidate["name"]].append(candidate)
    whole = [[seeds for seeds in own.values() if len(seeds) == len(by_seed)] for own in settings.values()]
    rankings = []
    for outcome in OUTCOMES:
        best = [max(own, key=lambda seeds: fmean(value(c, outcome) for c in seeds)) for own in whole if own]
        for first, second in combinations(best, 2):
            rankings += [_ranking(*pair, outcome, radius) for pair in zip(first, second, strict=True)]
    return rankings, len(OUTCOMES) * sum(len(first) * len(second) for first, second in combinations(whole, 2))


def _ranking(
    first: Record,
    second: Record,
    outcome: str,
    radius: float,
    target: float | None = None,
    calibration: Calibration | None = None,
) -> Record:
    accuracies = [value(first, outcome), value(second, outcome)]
    return {
        "target": target,
        "seed": first["seed"],
        "outcome": outcome,
        "families": [first["family"], second["family"]],
        "candidates": [first["name"], second["name"]],
        "accuracies": accuracies,
    } | asdict(rank(accuracies[0], accuracies[1], radius, calibration))


def _across_seeds(
    rankings: list[Record], seeds: int, listed_contrasts: int, examples: int, config: StudyConfig
) -> list[Record]:
    """Paired bounds for each contrast that every seed has, with `delta` divided among both sides of all of them."""
    groups = defaultdict(list)
    for each in rankings:
        if each["target"] in (None, *config.targets):
            groups[each["target"], each["outcome"], *each["families"]].append(each["difference"])
    at_targets = len(config.targets) * len(OUTCOMES) * len(list(combinations(config.families, 2)))
    found = []
    for (target, outcome, *names), differences in groups.items():
        if len(differences) == seeds > 1:
            bounds = _bounds(differences, examples, 1 - config.delta / (2 * (listed_contrasts + at_targets)))
            slack = 0 if target is None or not (declared := _calibration(config, target)) else declared.allowance
            verdict = "supported" if bounds.lower > slack or bounds.upper < -slack else "not resolved"
            found.append({"target": target, "outcome": outcome, "families": names, "verdict": verdict} | asdict(bounds))
    return found


def _bounds(differences: list[float], examples: int, confidence: float) -> PairedBounds:
    """Accuracies are counts, so seeds can tie by chance. That is taken as one seed off by one example, not as proof."""
    bounds = paired_bounds(differences, confidence)
    if max(differences) - min(differences) > 0.5 / examples:
        return bounds
    least = paired_bounds([1 / examples, *[0] * (len(differences) - 1)], confidence)
    radius = least.upper - least.mean
    return replace(bounds, lower=bounds.mean - radius, upper=bounds.mean + radius)
