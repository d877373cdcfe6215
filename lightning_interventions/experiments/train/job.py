"""A training run as a command's job. It imports torch only when it runs."""

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from lightning_interventions.console import is_first_rank, quiet_lightning
from lightning_interventions.experiments.common.checks import Config
from lightning_interventions.experiments.common.provenance import as_first_read
from lightning_interventions.experiments.sweep.job import Outcome

from .config import run_folder
from .run_files import RECORD
from .summary import summary


def train_job(config: Config) -> Outcome:
    from .run import train

    quiet_lightning()
    had_ended = (run_folder(config) / RECORD).exists() and not config["fresh"]
    sweep = HydraConfig.get().sweep.dir if _is_in_sweep() else None
    with as_first_read(sweep):
        record, folder = train(config, images_key=sweep)
    if is_first_rank():
        print(summary(record, folder))
    if record["status"] != "finished":
        return Outcome("failed", f"Diverged. {record['reason']}")
    accuracy = f"test accuracy {record['test_accuracy']:.4f}"
    return Outcome("skipped", f"already finished, {accuracy}") if had_ended else Outcome("finished", accuracy)


def _is_in_sweep() -> bool:
    return not OmegaConf.is_missing(HydraConfig.get().job, "num")
