"""The page of a controller comparison."""

from pathlib import Path
from statistics import fmean

from lightning_interventions.experiments.common.stored import Content, reading
from lightning_interventions.experiments.controller.results import RESULTS
from lightning_interventions.report.blocks import Block, Cell, Heading, Page, Table, Text, Verdict
from lightning_interventions.report.tables import as_text

from .contenders import LABELS, by_contender
from .figures import exact_repairs


def page(folder: Path) -> Page:
    stored = RESULTS.read(folder)
    gates = [(gate["claim"], "pass" if gate["passed"] else "fail") for gate in stored["gates"]]
    recovered = [(LABELS[name], _recovered(stored, name)) for name in stored["deep_faults"]]
    receipt = [(name.replace("_", " "), count) for name, count in stored["receipt"].items()]
    blocks: list[Block] = [Verdict(_verdict(stored)), *map(Text, _notes(stored)), exact_repairs(stored)]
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
    stored = RESULTS.read(folder)
    with reading(folder / RESULTS.name):
        table = _table(stored, "unseen")
        return "\n\n".join([table.caption, as_text(table), _verdict(stored), *_notes(stored)])


def _recovered(stored: Content, name: str) -> int:
    return round(stored["deep_faults"][name]["exact"] * stored["config"]["gates.deep_faults"])


def _verdict(stored: Content) -> str:
    exact = by_contender(stored, "unseen")
    del exact["solver"]
    best = max(exact, key=lambda name: fmean(exact[name]))
    sentence = f"Apart from the solver, the best score on unseen machines is {fmean(exact[best]):.1%} ({LABELS[best]})."
    if "full" not in exact:
        return sentence
    leads = [ours - theirs for ours, theirs in zip(exact["full"], exact["search"], strict=True)]
    outcome = "beats" if min(leads) > 0 else "loses to" if max(leads) < 0 else "neither beats nor loses to"
    means = f"{fmean(exact['full']):.1%} against {fmean(exact['search']):.1%}"
    return f"{sentence} The controller {outcome} the non-learned search on every seed ({means})."


def _notes(stored: Content) -> list[str]:
    notes = []
    if violations := stored["protocol_violations"]:
        notes.append(f"This run departs from the protocol: {'; '.join(violations)}.")
    if any(later["source"]["sha256"] != stored["source"]["sha256"] for later in stored["resumes"]):
        notes.append("The source code changed during this run, so its fits may come from different code.")
    return notes


def _table(stored: Content, test: str) -> Table:
    config = stored["config"]
    metrics = {
        "damaged": ("damaged rows right", ".1%"),
        "broken": ("sound rows broken", ".2f"),
        "blind_null": ("blind row null", ".1%"),
        "blind_excess": ("blind row over chance", "+.3f"),
    }
    others = [by_contender(stored, test, metric) for metric in metrics]
    rows: list[list[Cell]] = [
        [LABELS[name], fmean(exact), *exact, *(fmean(scores[name]) for scores in others)]
        for name, exact in by_contender(stored, test).items()
    ]
    headings, formats = zip(*metrics.values(), strict=True)
    count, states, faults, withheld, traces = (
        config[f"{test}.{key}"] for key in ("count", "states", "faults", "withheld", "traces")
    )
    caption = f"{count} machines a seed: {states} states, {faults} deep faults, {withheld} withheld, {traces} traces."
    header = ("contender", "exact", *(f"seed {seed}" for seed in config["seed"]), *headings)
    return Table(test, header, rows, ("", *[".1%"] * (1 + len(config["seed"])), *formats), caption)
