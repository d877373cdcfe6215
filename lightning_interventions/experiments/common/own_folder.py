"""Where a verb's results go, and what keeps it from writing over files that are not its own."""

from collections.abc import Sequence
from pathlib import Path

from lightning_interventions.console import logger
from lightning_interventions.errors import InterventionError
from lightning_interventions.files import read_json, set_aside

from .checks import Config, changes, folder_name

REPORT = ("report.html", "tables", "figures")
MARKS = ("run.json", "panel.json", "study.json", "quantum.json", "repair.json", "controller.json")


def result_folder(config: Config, label: str, keys: Config | None) -> Path:
    """`out`, or else a folder in `runs` whose name differs whenever `keys` do."""
    derived = Path(config["runs"], label if keys is None else folder_name(label, keys))
    return Path(config["out"] or derived).expanduser().absolute()


def require_own(folder: Path, results: str, others: Sequence[str] = ()) -> None:
    """Refuse a folder without `results` that has a report, another verb's results, or one of `others`."""
    if not (folder / results).exists():
        for name in (*others, *REPORT, *MARKS):
            if (folder / name).exists():
                raise InterventionError(f"{folder} holds {name} but no {results}: choose another out=.")


def start_afresh(folder: Path, own: Sequence[str]) -> None:
    """Sets aside the report and then `own`. End that with the file which marks the folder as the verb's."""
    report = REPORT if (folder / REPORT[0]).exists() else ()  # without the page, `figures` is the user's
    logger.info(f"The earlier results are now in {set_aside(folder, (*report, *own))}")


def is_finished(folder: Path, results: str, format_version: int, keys: Config) -> bool:
    """Whether `results` is stored, with `keys` as its `config`. Other results are refused."""
    if not (folder / results).exists():
        return False
    if changed := changes(read_json(folder / results, format_version)["config"], keys):
        raise InterventionError(
            f"{folder} holds other results ({'; '.join(changed)}): choose another out=, "
            "or add fresh=true to set them aside."
        )
    logger.info("These results are already stored; add fresh=true to repeat them.")
    return True
