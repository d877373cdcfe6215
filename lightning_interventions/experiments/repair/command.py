"""`interventions repair`: its config, and what it prints."""

from typing import Any

from pydantic import model_validator

from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.command import Command, Outcome
from lightning_interventions.experiments.common.config import CommandConfig, PathText, Positive
from lightning_interventions.experiments.common.report_files import PAGE

from .results import MACHINE, OUTPUT


class RepairConfig(CommandConfig):
    machine: PathText
    traces: PathText
    seconds: Positive

    @model_validator(mode="before")
    @classmethod
    def _names_both_files(cls, values: Any) -> Any:
        if isinstance(values, dict) and None in (values.get("machine"), values.get("traces")):
            raise InterventionError("Name both files: interventions repair machine=machine.json traces=traces.jsonl")
        return values


def run(config: RepairConfig) -> Outcome | None:
    from .run import repair

    result = repair(config.machine, config.traces, config.out, seconds=config.seconds, runs=config.runs)
    print(f"{result}\n\nMachine   {result.folder}/{MACHINE}\nReport    {result.folder}/{PAGE}")
    return None if result.account["complete"] else Outcome("failed", "the search reached its limit")


COMMAND = Command(OUTPUT, "repair a finite machine from traces", RepairConfig, run)
