"""`interventions study`."""

import re

from lightning_interventions.console import quiet_lightning
from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.checks import Config
from lightning_interventions.experiments.study.config import check_study

from .hydra_app import run_with_hydra


def main(arguments: list[str]) -> None:
    # Its two keys are the study's too, so nothing else would notice that its rate is meant for SGD.
    if any(re.match(r"\+*experiment=.*\bquickstart\b", each) for each in arguments):
        raise InterventionError(
            "experiment=quickstart is a recipe for `interventions train`. For a short study on digits, use "
            "data=digits depth=8 sparsity=0.8 noise.epochs=10."
        )
    run_with_hydra("study", arguments, check_study, _study)


def _study(config: Config) -> None:
    from lightning_interventions.experiments.study.report.summary import summary
    from lightning_interventions.experiments.study.run import configured_study

    quiet_lightning()
    print(summary(*configured_study(config)))
