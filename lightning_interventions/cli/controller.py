"""`interventions controller`."""

from lightning_interventions.console import quiet_lightning
from lightning_interventions.experiments.common.checks import Config
from lightning_interventions.experiments.controller.config import check_controller

from .hydra_app import run_with_hydra


def main(arguments: list[str]) -> None:
    run_with_hydra("controller", arguments, check_controller, _compare)


def _compare(config: Config) -> None:
    from lightning_interventions.experiments.controller.page import summary
    from lightning_interventions.experiments.controller.run import compare_controllers
    from lightning_interventions.report.folder import write_report

    quiet_lightning()
    folder = compare_controllers(config)
    print(f"{summary(folder)}\n\nReport    {write_report(folder)}")
