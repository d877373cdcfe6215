"""Chooses a folder's page by the results that it holds."""

from os import PathLike
from pathlib import Path

from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.command import load_command, output_in
from lightning_interventions.experiments.common.output_folder import OutputFolder
from lightning_interventions.experiments.sweep.report.results import OUTPUT as SWEEP_OUTPUT


def write_report(folder: str | PathLike[str], out: str | PathLike[str] | None = None) -> Path:
    """Write `report.html`, `figures/` and `tables/` for a folder of results, after verifying the results.

    It replaces only files that it wrote itself, and refuses if another file has one of those names.

    Args:
        folder: The folder of any command's results, or one that holds training runs.
        out: Where to write. By default it is `folder`.

    Returns:
        The path of the page.

    Example:
        >>> from lightning_interventions import repair
        >>> machine = {"transitions": {"off": {"press": None}}, "observations": {"off": {"lamp": "dark"}}}
        >>> trace = {"start": "off", "actions": ["press"], "observer": "lamp", "answer": "dark"}
        >>> _ = repair(machine, [trace], "repaired")
        >>> write_report("repaired", out="paper").as_posix()
        'paper/report.html'
    """
    results = Path(folder).expanduser()
    if not results.is_dir():
        raise InterventionError(f"{results} is not a folder.")
    destination = results if out is None else Path(out).expanduser()
    if output_in(destination) and not destination.samefile(results):
        raise InterventionError(f"{destination} holds other results: choose another folder for the report.")
    output = SWEEP_OUTPUT if SWEEP_OUTPUT.results_in(results) else output_in(results)
    output = output or load_command("panel").output  # which takes any folder of runs
    return output.write_report(OutputFolder(destination), results)
