"""`interventions controller`."""

from lightning_interventions.experiments.common.command import Command

from .config import ControllerConfig
from .results import RESULTS


def run(config: ControllerConfig) -> None:
    from .run import compare_controllers

    compare_controllers(config)


COMMAND = Command(
    "controller",
    "fit the repair controller and its controls, and compare them",
    ControllerConfig,
    run,
    page=f"{__package__}.page",
    marker=RESULTS,
)
