"""The page of a controller comparison."""

from pathlib import Path
from statistics import fmean
from typing import Any

from lightning_interventions.files import read_json
from lightning_interventions.report.blocks import Block, Cell, Figure, Heading, Page, Table, Text, Verdict
from lightning_interventions.report.drawing import COLOURS, new_figure
from lightning_interventions.report.tables import as_text

FORMAT_VERSION = 1
RESULTS = "controller.json"
LABELS = {
    "solver": "solver (the ceiling)",
    "search": "non-learned search",
    "gradient": "gradient of agreement",
    "log_gradient": "gradient of likelihood",
    "full": "controller",
    "shuffled": "shuffled control",
    "one_step": "one-step",
    "commutative": "commutative",
    "unsigned": "unsigned",
    "fixed_cycle": "fixed-cycle",
    "widened": "widened",
}
Stored = dict[str, Any]


def page(folder: Path) -> Page:
    stored = read_json(folder / RESULTS, FORMAT_VERSION)
    gates = [(gate["claim"], "pass" if gate["passed"] else "fail") for gate in stored["gates"]]
    recovered = [(LABELS[name], _recovered(stored, name)) for name in stored["deep_faults"]]
    receipt = [(name.replace("_", " "), count) for name, count in stored["receipt"].items()]
    blocks: list[Block] = [Verdict(_verdict(stored)), *map(Text, _departures(stored)), _figure(stored)]
    for name in ("unseen", "larger"):
        blocks += [Heading(f"{name.capitalize()} machines"), _table(stored, name)]
    blocks += [
        Heading("Single deep faults"),
        Table("deep_faults", ("repair", f"recovered of {stored['config']['gates.deep_faults']}"), recovered),
        Heading("Mechanics gates"),
        Table("gates", ("gate", "result"), gates),
        Heading("Parameters of each arm"),
        Table(
            "receipt", ("component", "parameters"), [*receipt, ("total", sum(stored["receipt"].values()))], ("", ",")
        ),
    ]
    return Page("Repair controller", blocks)


def summary(folder: Path) -> str:
    stored = read_json(folder / RESULTS, FORMAT_VERSION)
    table = _table(stored, "unseen")
    return "\n\n".join([table.caption, as_text(table), _verdict(stored), *_departures(stored)])


def _recovered(stored: Stored, name: str) -> int:
    return round(stored["deep_faults"][name]["exact"] * stored["config"]["gates.deep_faults"])


def _by_contender(stored: Stored, test: str, metric: str = "exact") -> dict[str, list[float]]:
    """Each contender's scores, in the order of the seeds."""
    scores: dict[str, list[float]] = {}
    for result in stored["results"]:
        scores.setdefault(result["contender"], []).append(result["scores"][test][metric])
    return scores


def _verdict(stored: Stored) -> str:
    exact = _by_contender(stored, "unseen")
    del exact["solver"]
    best = max(exact, key=lambda name: fmean(exact[name]))
    sentence = (
        f"Apart from the solver, the most exact repairs of unseen machines: {LABELS[best]}, {fmean(exact[best]):.1%}."
    )
    if "full" not in exact:
        return sentence
    leads = [ours - theirs for ours, theirs in zip(exact["full"], exact["search"], strict=True)]
    outcome = "beats" if min(leads) > 0 else "loses to" if max(leads) < 0 else "neither beats nor loses to"
    means = f"{fmean(exact['full']):.1%} against {fmean(exact['search']):.1%}"
    return f"{sentence} The controller {outcome} the non-learned search on every seed ({means})."


def _departures(stored: Stored) -> list[str]:
    found = stored["protocol_violations"]
    return [f"This run departs from the protocol: {'; '.join(found)}."] if found else []


def _table(stored: Stored, test: str) -> Table:
    config = stored["config"]
    metrics = {
        "damaged": ("damaged rows right", ".1%"),
        "broken": ("sound rows broken", ".2f"),
        "blind_null": ("blind row null", ".1%"),
        "blind_excess": ("blind row over chance", "+.3f"),
    }
    others = [_by_contender(stored, test, metric) for metric in metrics]
    rows: list[list[Cell]] = [
        [LABELS[name], fmean(exact), *exact, *(fmean(scores[name]) for scores in others)]
        for name, exact in _by_contender(stored, test).items()
    ]
    headings, formats = zip(*metrics.values(), strict=True)
    count, states, faults, withheld, traces = (
        config[f"{test}.{key}"] for key in ("count", "states", "faults", "withheld", "traces")
    )
    caption = f"{count} machines a seed: {states} states, {faults} deep faults, {withheld} withheld, {traces} traces."
    header = ("contender", "exact", *(f"seed {seed}" for seed in config["seed"]), *headings)
    return Table(test, header, rows, ("", *[".1%"] * (1 + len(config["seed"])), *formats), caption)


def _figure(stored: Stored) -> Figure:
    figure, panels = new_figure(2, sharey=True)
    for axes, test in zip(panels, ("unseen", "larger"), strict=True):
        for place, (name, exact) in enumerate((scores := _by_contender(stored, test)).items()):
            colour = COLOURS[0] if name in stored["config"]["arms"] else COLOURS[-1]
            axes.barh(place, 100 * fmean(exact), color=colour, alpha=0.35)
            axes.plot([100 * each for each in exact], [place] * len(exact), "o", color=colour, clip_on=False)
        axes.set_yticks(range(len(scores)), [LABELS[name] for name in scores])
        axes.set(xlim=(0, 100), xlabel="repaired exactly (%)", title=f"{stored['config'][f'{test}.states']} states")
    panels[0].invert_yaxis()
    return Figure("exact_repairs", figure, "Bars are means and dots are seeds. Fitted arms are blue.")
