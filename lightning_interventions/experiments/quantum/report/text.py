"""The sentences and tables of quantum results, for the terminal and the page."""

from pathlib import Path
from typing import Any

from lightning_interventions.console import counted
from lightning_interventions.files import read_json
from lightning_interventions.report.blocks import Table
from lightning_interventions.report.tables import as_text

FORMAT_VERSION = 1
RESULTS = "quantum.json"
BUDGETS = ("exact", "generator", "component")
FAMILIES = ("regrowth", "noise", "modulation")
SCORES = ("success", "noisy", "challenged")
Stored = dict[str, Any]


def read_results(folder: Path) -> Stored:
    return read_json(folder / RESULTS, FORMAT_VERSION)


def summary(stored: Stored) -> str:
    parts = [f"{about_network(stored)}\n{about_task(stored)}"]
    if stored["calibration"]:
        parts.append(about_calibration(stored))
    if stored["study"]:
        parts.append(f"{as_text(table := study_table(stored))}\n\n{table.caption}")
    return "\n\n".join(parts)


def about_network(stored: Stored) -> str:
    network = stored["network"]
    counts = {"node": len(network["nodes"]), "coupling": network["couplings"], "rate": network["rates"]}
    sizes = ", ".join(counted(count, noun) for noun, count in counts.items())
    boundary = " It lies on the Markov boundary." if network["on_markov_boundary"] else ""
    return f"Network {network['name']}: {sizes}.{boundary}"


def about_task(stored: Stored) -> str:
    task = stored["task"]
    source, target = f"node {task['source']}", f"node {task['target']}"
    goal = f"a sink that drains {target} at rate {task['sink_rate']:g}" if task["sink_rate"] else target
    subject = {
        "transport": f"Transport from {source} to {goal}",
        "phase": f"Phase classification on {source} and {target}",
        "conversion": f"Conversion of coherence to population on {source} and {target}",
    }[task["name"]]
    closed = "" if task["closed_form"] is None else f" (closed form {task['closed_form']:.6f})"
    return f"{subject}: success {task['success']:.6f} at time {task['time']:g}{closed}."


def about_calibration(stored: Stored) -> str:
    found, delta = stored["calibration"], stored["config"]["calibration.delta"]
    if found["shots_needed"] is None:
        needs = f"No number of shots ensures rejection, which takes a size above {2 * found['systematic']:.4g}."
    else:
        needs = f"{found['shots_needed']:,} shots in each arm ensure rejection, but for a chance of {delta:g}."
    outcome = "rejects" if found["rejects"] else "does not reject"
    return (
        f"The contrast is {found['contrast']:z.6f}. A simulated test of {found['shots']:,} shots in each arm observed "
        f"{found['observed']:z.4f} against a bound of {found['bound']:.4f}, so it {outcome} zero contrast. {needs}"
    )


def study_table(stored: Stored) -> Table:
    study = stored["study"]
    rows = [["intact", "", *[None] * len(BUDGETS), *(study["intact"][name] for name in SCORES)]]
    for each in study["candidates"]:
        budgets = (each["budget"][name] for name in BUDGETS)
        rows.append([each["family"], each["setting"], *budgets, *(each[name] for name in SCORES)])
    caption = (
        "Exact is the half-diamond distance, and the next two columns bound it. The pruned network is measured from "
        "the intact one, and the rest from the pruned one."
    )
    if any(each["budget"]["exact"] is None for each in study["candidates"]):
        caption += f" A diamond norm past study.exact_up_to={stored['config']['study.exact_up_to']} is left out."
    return Table("study", ("family", "setting", *BUDGETS, *SCORES), rows, ("", "", *[".4f"] * 3, *[".6f"] * 3), caption)
