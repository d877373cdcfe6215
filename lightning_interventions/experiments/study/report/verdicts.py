"""The study's findings as sentences, each computed from the stored matches and rankings."""

from collections import Counter, defaultdict

from lightning_interventions.console import counted
from lightning_interventions.experiments.study.results import BASELINE, OUTCOMES, Record
from lightning_interventions.report.blocks import Verdict

from .stored_study import Study, listing


def verdicts(study: Study, outcomes: tuple[str, ...] = tuple(OUTCOMES)) -> list[Verdict]:
    found = [] if study.targets or len(study.families) < 2 else [_no_shared_target(study)]
    is_calibrated = study.config["calibration"]["slope"] is not None  # without that, no family is ranked
    ranked = "By the declared calibration, at displacement" if is_calibrated else "Between the checkpoints matched to"
    for target in study.targets:
        found.append(_matching(study, target))
        found += _rankings(study, target, f"{ranked} {target:.3g}", outcomes)
    found += _rankings(study, None, "Between checkpoints at unequal budgets", outcomes)
    if diverged := study.results["diverged"]:
        names = listing(f"{each['label']} (seed {each['seed']})" for each in diverged)
        found.append(Verdict(f"Training diverged for {names}; no comparison uses these.", "bad"))
    return found


def _no_shared_target(study: Study) -> Verdict:
    spans = []
    for family in study.families:
        moved = [study.displacement(each) for each in study.results["candidates"] if each["family"] == family]
        spans.append(f"{family} {_span(moved) if moved else 'has no candidate'}")
    limited = " among the candidates within the limits" * any(x is not None for x in study.config["limits"].values())
    return Verdict(
        f"Equal displacement: unmatched. No displacement is within {_percent(study)} of a candidate of every "
        f"family{limited} ({'; '.join(spans)}). Set target= to search for one.",
        "bad",
    )


def _matching(study: Study, target: float) -> Verdict:
    matches = [each for each in study.results["matches"] if each["target"] == target]
    matched = [each for each in matches if each["status"] == "matched"]
    start = f"Target {target:.3g}" + " (where the listed candidates meet)" * (study.config["target"] is None)
    if len(matched) == len(matches):
        reached = f"{listing(study.families)} each have a candidate within {_percent(study)}"
        return Verdict(f"{start}: matched{_in_seeds(study, len(matched))}; {reached}.", "good")
    misses = []
    for family in study.families:
        if missed := [each for each in matches if family in each["missing"]]:
            nearest = [study.candidate(m["seed"], m["nearest"][family]) for m in missed if m["nearest"][family]]
            how = f"nearest {_span(list(map(study.displacement, nearest)))}" if nearest else "none is eligible"
            misses.append(f"{family} ({how})")
    return Verdict(
        f"{start}: unmatched{_in_seeds(study, len(matches) - len(matched))}. No candidate is within "
        f"{_percent(study)} for {listing(misses)}.",
        "bad",
    )


def _rankings(study: Study, target: float | None, start: str, outcomes: tuple[str, ...]) -> list[Verdict]:
    found = []
    for outcome in outcomes:
        pairs = defaultdict(list)
        for each in study.results["rankings"]:
            if (each["target"], each["outcome"]) == (target, outcome):
                pairs[tuple(each["families"])].append(each)
        if pairs:
            ordered = sorted(pairs.values(), key=lambda rankings: BASELINE in rankings[0]["families"])
            found.append(_ranking_sentence(study, f"{start}, under {OUTCOMES[outcome]}.", ordered))
    return found


def _ranking_sentence(study: Study, start: str, pairs: list[list[Record]]) -> Verdict:
    groups: dict[tuple[bool, int], list[str]] = defaultdict(list)
    for rankings in pairs:
        first, second = rankings[0]["families"]
        phrases = {1: f"{first} above {second}", -1: f"{second} above {first}", 0: f"{first} against {second}"}
        signs = Counter(0 if r["verdict"] != "certified" else 1 if r["difference"] > 0 else -1 for r in rankings)
        for sign, seeds in signs.items():
            groups[bool(sign), seeds].append(phrases[sign])
    parts = [
        f"{'Certified' if is_certified else 'Not resolved'}{_in_seeds(study, seeds)}: {'; '.join(own)}."
        for (is_certified, seeds), own in sorted(groups.items(), reverse=True)
    ]
    return Verdict(" ".join([start, *parts]), "good" if all(is_certified for is_certified, _ in groups) else "open")


def _in_seeds(study: Study, count: int) -> str:
    return "" if len(study.seeds) == 1 else f" in {count} of {counted(len(study.seeds), 'seed')}"


def _span(values: list[float]) -> str:
    return " to ".join(dict.fromkeys(f"{each:.3g}" for each in (min(values), max(values))))


def _percent(study: Study) -> str:
    return f"{100 * study.config['tolerance']:g}%"
