"""`interventions repair`."""

from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.checks import FOLDERS, PATH, POSITIVE, Config, check_keys
from lightning_interventions.experiments.sweep.job import Outcome

from .hydra_app import run_with_hydra

CHECKS = {"machine": PATH, "traces": PATH, "seconds": POSITIVE, **FOLDERS}


def main(arguments: list[str]) -> None:
    run_with_hydra("repair", arguments, _check, _repair)


def _check(config: Config) -> None:
    if None in (config["machine"], config["traces"]):
        raise InterventionError("Name both files: interventions repair machine=machine.json traces=traces.jsonl")
    check_keys(config, CHECKS)


def _repair(config: Config) -> Outcome | None:
    from lightning_interventions.experiments.repair.run import MACHINE, repair

    result = repair(config["machine"], config["traces"], config["out"], seconds=config["seconds"], runs=config["runs"])
    print(f"{result}\n\nMachine   {result.folder}/{MACHINE}\nReport    {result.folder}/report.html")
    return None if result.account["complete"] else Outcome("failed", "the search reached its limit")
