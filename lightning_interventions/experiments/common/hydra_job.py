"""Runs a job as Hydra does, so that `hydra.job.chdir`, `hydra.callbacks` and the like apply."""

from collections.abc import Callable
from typing import Any

from hydra.core.utils import env_override, run_job
from hydra.types import HydraContext
from omegaconf import DictConfig


def run_as_hydra_job(
    job: Callable[[], Any], shown: DictConfig, environment: dict[str, str], callbacks: Any, in_sweep: bool = False
) -> Any:
    """Return or raise what `job` does. Hydra, which may save its config, gets only one `without_credentials`."""
    errors = []

    def task(_: DictConfig) -> Any:
        try:
            with env_override(environment):
                return job()
        except Exception as error:
            errors.append(error)  # asked for it, Hydra would print the job's overrides first
            raise

    no_loader: Any = None
    context, name = HydraContext(no_loader, callbacks), shown.hydra.job.config_name
    if in_sweep:
        ended = run_job(task, shown, "hydra.sweep.dir", "hydra.sweep.subdir", context)
    else:
        callbacks.on_run_start(config=shown, config_name=name)
        ended = run_job(task, shown, "hydra.run.dir", None, context)
        callbacks.on_run_end(config=shown, config_name=name, job_return=ended)
    if errors:
        raise errors[0]
    return ended.return_value
