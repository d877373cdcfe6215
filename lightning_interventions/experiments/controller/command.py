"""`interventions controller`."""

from lightning_interventions.experiments.common.command import Command

from .config import ControllerConfig
from .results import OUTPUT


def run(config: ControllerConfig) -> None:
    from .run import compare_controllers

    compare_controllers(config)


COMMAND = Command(OUTPUT, "fit the repair controller and its controls, and compare them", ControllerConfig, run)
