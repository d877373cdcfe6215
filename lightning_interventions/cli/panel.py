"""`interventions panel`."""

from lightning_interventions.experiments.panel.run import PanelSweep

from .hydra_app import run_with_hydra


def main(arguments: list[str]) -> None:
    sweep = PanelSweep()
    run_with_hydra("panel", arguments, sweep.check, sweep.task, sweep)
