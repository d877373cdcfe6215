"""What Hydra's launchers need in order to run long jobs safely."""

from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any
from unittest.mock import patch

from omegaconf import DictConfig

from lightning_interventions.experiments.common.checks import Config

from .slots import WorkerSlots, share_host

# For each launcher, the values that replace the plugin's own defaults: (its default, ours).
DEFAULTS: dict[str, dict[str, tuple[Any, Any]]] = {
    # A job that outlasts its time limit saves, and must be requeued.
    "SlurmLauncher": {"max_num_timeout": (0, 1000)},
    # Every job starts at once, so the wait for a seat counts against its hour.
    "LocalLauncher": {"timeout_min": (60, 60 * 24 * 365)},
    # Quick skips would teach joblib to hand one worker a long run of real jobs.
    "JoblibLauncher": {"batch_size": ("auto", "1")},
}


class ComposedAlready:
    """Stands in for the config loader, with which a launcher would read the config files again for each job."""

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        config = deepcopy(master_config)
        config.hydra.overrides.task = list(sweep_overrides)
        return config


def launcher_name(hydra: DictConfig) -> str:
    return str(hydra.launcher._target_).rpartition(".")[2]


def prepare_launcher(hydra: DictConfig, configs: list[Config], folder: Path) -> WorkerSlots | None:
    """Adjusts `hydra.launcher`, and returns the seats if jobs are to run side by side on this host."""
    name, launcher = launcher_name(hydra), hydra.launcher
    typed = {override.partition("=")[0].lstrip("+") for override in hydra.overrides.hydra}
    for key, (theirs, ours) in DEFAULTS.get(name, {}).items():
        if launcher[key] == theirs and f"hydra.launcher.{key}" not in typed:
            launcher[key] = ours
    if name == "LocalLauncher":
        return share_host(configs, None, folder)
    if name != "JoblibLauncher":
        return None
    seats = share_host(configs, launcher.n_jobs if launcher.n_jobs > 0 else None, folder)
    launcher.n_jobs = len(seats.visibilities)
    return seats if launcher.n_jobs > 1 else None  # joblib runs a lone worker's jobs in this process


@contextmanager
def outliving_crashes(hydra: DictConfig) -> Iterator[None]:
    """Lets a launch return although a job's process was killed, for want of memory say."""
    if launcher_name(hydra) not in ("LocalLauncher", "SlurmLauncher"):
        with suppress(BrokenExecutor):
            yield
        return
    from submitit import Job
    from submitit.core.utils import UncompletedJobError

    results = Job.results

    def results_or_none(job: Any) -> list[Any]:
        try:
            return results(job)
        except UncompletedJobError:  # the launcher would stop waiting for the other jobs
            return [None]

    with patch.object(Job, "results", results_or_none):
        yield
