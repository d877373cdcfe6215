"""What the commands need of Hydra and submitit that they do not offer publicly."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .checks import private, private_import


def hydra_callbacks(config: Any) -> Any:
    """The object that calls a config's `hydra.callbacks`, which Hydra's jobs and launchers require."""
    return private_import("hydra._internal.callbacks", "Callbacks")(config)


@contextmanager
def waiting_for_every_submitit_job() -> Iterator[None]:
    """Hydra's launcher stops waiting at the first job that was killed, and keeps the others' handles to itself."""
    from submitit import Job
    from submitit.core.utils import UncompletedJobError

    results = private(Job, "results")

    def results_or_none(job: Any) -> list[Any]:
        try:
            return results(job)
        except UncompletedJobError:
            return [None]

    Job.results = results_or_none  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        Job.results = results  # type: ignore[method-assign]
