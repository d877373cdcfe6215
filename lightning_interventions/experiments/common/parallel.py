"""Runs jobs side by side in worker processes, which end with the command. Imports no torch."""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from typing import Any, NoReturn, TypeVar

from lightning_interventions.errors import InterventionError

from .orphans import end_with

Job = TypeVar("Job")
Result = TypeVar("Result")


def _give_up(job: object) -> NoReturn:
    raise InterventionError("A worker process was killed, perhaps for want of memory: try fewer workers.")


def run_in_parallel(
    function: Callable[[Job], Result],
    jobs: Sequence[Job],
    workers: int,
    if_killed: Callable[[Job], Result] = _give_up,
) -> Iterator[tuple[Job, Result]]:
    """Yield each job with its result, as it ends. Jobs start in order, and successive calls share their workers.

    Args:
        function: Does one job. It may be a closure. An exception in it stops the other jobs, and is raised here.
        jobs: Each is pickled for its worker.
        workers: How many run at a time. With 1, they run in this process.
        if_killed: Gives the result of a job whose process dies even when no other job runs beside it.
    """
    if workers == 1:
        yield from ((job, function(job)) for job in jobs)
        return
    waiting = dict(enumerate(jobs))

    def run(numbers: list[int]) -> Iterator[tuple[Job, Result]]:
        calls: list[Any] = [(_numbered, (function, number, jobs[number]), {}) for number in numbers]
        for number, result in _pool(workers)(calls):
            yield waiting.pop(number), result

    while waiting:
        try:
            yield from run(list(waiting))
        except BrokenExecutor:  # one worker's death ends them all, so try alone each job that was running
            for number in list(waiting)[:workers]:
                try:
                    yield from run([number])
                except BrokenExecutor:
                    yield jobs[number], if_killed(waiting.pop(number))


def warm_up(workers: int, function: Callable[[], object]) -> Iterator[Any]:
    """Start the workers with a job each, such as importing torch, and return at once. Exhaust the result later."""
    return _pool(workers)([(function, (), {})] * workers) if workers > 1 else iter(())


def stop_workers() -> None:
    """An idle worker would keep its memory, and the modules that it imported even after their files are edited."""
    from joblib.externals.loky import get_reusable_executor

    get_reusable_executor(reuse=True).shutdown(kill_workers=True)


def _pool(workers: int) -> Any:
    from joblib import Parallel

    return Parallel(
        workers,
        backend="loky",
        return_as="generator_unordered",
        batch_size=1,  # quick jobs would teach joblib to hand one worker a long run of slow ones
        max_nbytes=None,
        initializer=_start_worker,
        initargs=(os.getpid(),),
    )


def _numbered(function: Callable[[Job], Result], number: int, job: Job) -> tuple[int, Result]:
    return number, function(job)


def _start_worker(command: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command answers Ctrl-C
    end_with(command)
