"""The sentences and tables of quantum results, for the terminal and the page."""

from typing import Any

from lightning_interventions.console import counted
from lightning_interventions.experiments.quantum.results import BUDGETS, SCORES, CalibrationResult, Results, StudyResult
from lightning_interventions.report.blocks import Table
from lightning_interventions.report.tables import as_text


def summary(stored: Results) -> str:
    parts = [f"{about_network(stored)}\n{about_task(stored)}"]
    if stored["calibration"]:
        parts.append(about_calibration(stored["calibration"], stored["config"]))
    if stored["study"]:
        table = study_table(stored["study"], stored["config"])
        parts.append(f"{as_text(table)}\n\n{table.caption}")
    return "\n\n".join(parts)


def about_network(stored: Results) -> str:
    network = stored["network"]
    counts = {"node": len(network["nodes"]), "coupling": network["couplings"], "rate": network["rates"]}
    sizes = ", ".join(counted(count, noun) for noun, count in counts.items())
    boundary = " It lies on the Markov boundary." if network["on_markov_boundary"] else ""
    return f"Network {network['name']}: {sizes}.{boundary}"


def about_task(stored: Results) -> str:
    task = stored["task"]
    source, target = f"node {task['source']}", f"node {task['target']}"
    goal = f"a sink that drains {target} at rate {task['sink_rate']:g}" if task["sink_rate"] else target
    description = {
        "transport": f"Transport from {source} to {goal}",
        "phase": f"Phase classification on {source} and {target}",
        "conversion": f"Conversion of coherence to population on {source} and {target}",
    }[task["name"]]
    closed = "" if task["closed_form"] is None else f" (closed form {task['closed_form']:.6f})"
    return f"{description}: success {task['success']:.6f} at time {task['time']:g}{closed}."


def about_calibration(found: CalibrationResult, config: dict[str, Any]) -> str:
    delta = config["calibration.delta"]
    if found["shots_needed"] is None:
        needs = f"No number of shots ensures rejection, which needs a contrast above {2 * found['systematic']:.4g}."
    else:
        needs = f"{found['shots_needed']:,} shots in each arm reject it with probability at least {1 - delta:.9g}."
    outcome = "rejects" if found["rejects"] else "does not reject"
    return (
        f"The contrast is {found['contrast']:z.6f}. A simulated test of {found['shots']:,} shots in each arm observed "
        f"{found['observed']:z.4f} against a bound of {found['bound']:.4f}, so it {outcome} zero contrast. {needs}"
    )


def study_table(study: StudyResult, config: dict[str, Any]) -> Table:
    rows: list[list[Any]] = [["intact", "", *[None] * len(BUDGETS), *(study["intact"][name] for name in SCORES)]]
    for each in study["candidates"]:
        budgets = (each["budget"][name] for name in BUDGETS)
        rows.append([each["family"], each["setting"], *budgets, *(each[name] for name in SCORES)])
    caption = (
        "Exact is the half-diamond distance, and generator and component are upper bounds on it. The pruned network "
        "is compared with the intact one, and every other row with the pruned one."
    )
    if any(each["budget"]["exact"] is None for each in study["candidates"]):
        caption += f" Diamond norms on more than {config['study.exact_up_to']} nodes (study.exact_up_to) are left out."
    return Table("study", ("family", "setting", *BUDGETS, *SCORES), rows, ("", "", *[".4f"] * 3, *[".6f"] * 3), caption)
