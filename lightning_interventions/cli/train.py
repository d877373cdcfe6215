"""`interventions train`."""

from lightning_interventions.experiments.train.config import check_settings
from lightning_interventions.experiments.train.job import train_job

from .hydra_app import run_with_hydra


def main(arguments: list[str]) -> None:
    run_with_hydra("train", arguments, check_settings, train_job)
