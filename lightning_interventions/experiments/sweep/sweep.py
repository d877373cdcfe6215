"""Checks all of a sweep's jobs, launches them, and tells what came of each."""

import signal
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig

from lightning_interventions.console import logger
from lightning_interventions.errors import EXIT_FAILED, EXIT_INTERRUPTED, InterventionError
from lightning_interventions.experiments.common.checks import Config
from lightning_interventions.experiments.common.hydra_values import resolved, uninterpolated
from lightning_interventions.files import atomic_write, require_writable
from lightning_interventions.report.blocks import Table
from lightning_interventions.report.tables import as_csv, as_text

from .job import NOT_STARTED, STARTED, Cell, CellRunner, Outcome, Task
from .launchers import ComposedAlready, launcher_name, outliving_crashes, prepare_launcher

MAX_CELLS = 100_000
Job = tuple[str, ...]
"""A job's overrides."""


class Sweep:
    """Stands in for Hydra's sweeper, which stops at the first failure and says nothing of the other jobs."""

    def __init__(self, check: Callable[[Config], None], task: Task) -> None:
        self.check, self.task = check, task
        self.status = 0
        """The command's exit status."""

    def attach(self, hydra_context: HydraContext, task_function: object, config: DictConfig) -> "Sweep":
        if config.hydra.sweeper._target_ != f"{BasicSweeper.__module__}.{BasicSweeper.__name__}":
            raise InterventionError("A sweep runs over lists of values: leave hydra/sweeper as it is.")
        self.context, self.config = hydra_context, config
        return self

    def sweep(self, arguments: list[str]) -> None:
        configs = {job: self._compose(job) for job in self._expand(arguments)}
        for config in configs.values():
            self.check(config)
        hardware, *others = (config.get("hardware", {}) for config in configs.values())
        if hardware.get("devices", 1) != 1 or any(other != hardware for other in others):
            raise InterventionError("A sweep gives each run one device: choose one hardware, with hardware.devices=1.")
        self.run(configs, _labels(list(configs)))

    def run(self, configs: dict[Job, Config], labels: dict[Job, str]) -> None:
        if any(config["out"] is not None for config in configs.values()):
            raise InterventionError("A sweep's runs cannot share out=: use runs= for their parent folder.")
        self.launch(configs, labels, Path(self.config.hydra.sweep.dir).expanduser().absolute())

    def launch(self, configs: dict[Job, Config], labels: dict[Job, str], folder: Path) -> None:
        seats = prepare_launcher(self.config.hydra, list(configs.values()), folder)
        require_writable(folder)
        self.config.hydra.sweep.dir = uninterpolated(str(folder))
        cells = {job: Cell(labels[job], number, folder) for number, job in enumerate(configs, 1)}
        for job, cell in cells.items():
            cell.config.write_text(yaml.safe_dump(configs[job], sort_keys=False), encoding="utf-8")
        if seats or launcher_name(self.config.hydra) == "SlurmLauncher":
            share = f", {len(seats.visibilities)} at a time on {seats.threads} thread(s) each" if seats else ""
            logger.info(f"Running {len(cells)} job(s){share}; their logs are in {folder}")
        runner = CellRunner(self.task, cells, seats)
        loader: Any = ComposedAlready()
        context = HydraContext(loader, self.context.callbacks)
        launcher = Plugins.instance().instantiate_launcher(context, runner, self.config)
        _forget(cells)
        # During a fit, the strategy takes both signals over in order to save first.
        handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            self._launch_until_done(launcher, cells, folder)
        except (KeyboardInterrupt, SystemExit) as stop:
            self.status = getattr(stop, "code", None) or EXIT_INTERRUPTED
        finally:
            signal.signal(signal.SIGTERM, handler)
        self._conclude(cells, folder)

    def _compose(self, job: Job) -> Config:
        return resolved(self.context.config_loader.load_sweep_config(self.config, list(job)))

    def _expand(self, arguments: list[str]) -> list[Job]:
        from_config = [f"{key}={value}" for key, value in (self.config.hydra.sweeper.params or {}).items()]
        overrides = OverridesParser.create(self.context.config_loader).parse_overrides([*from_config, *arguments])
        count = 1
        for override in {override.get_key_element(): override for override in overrides}.values():
            if override.is_discrete_sweep():
                count *= sum(1 for _ in zip(range(MAX_CELLS + 1), override.sweep_iterator(), strict=False))
        if not 0 < count <= MAX_CELLS:
            raise InterventionError(f"A sweep takes from 1 to {MAX_CELLS:,} jobs: check its lists and ranges.")
        (jobs,) = BasicSweeper.split_arguments(overrides, max_batch_size=None)
        return list(map(tuple, jobs))

    def _launch_until_done(self, launcher: Any, cells: dict[Job, Cell], folder: Path) -> None:
        def launch(jobs: list[Job]) -> list[Job]:
            """Returns the jobs whose processes died under them."""
            with outliving_crashes(self.config.hydra):
                launcher.launch(list(map(list, jobs)), 0)
            return [job for job in jobs if cells[job].outcome() == STARTED]

        is_one_pool, waiting = launcher_name(self.config.hydra) == "JoblibLauncher", list(cells)
        while waiting:
            dead = launch(waiting)
            if is_one_pool and len(dead) > 1:  # one worker's death ends them all, so try each alone
                dead = [job for job in dead if launch([job])]
            for job in dead:
                cells[job].tell(Outcome("failed", "Its process was killed or cancelled; was memory short?"))
            left = [job for job in waiting if cells[job].outcome() == NOT_STARTED]
            if left == waiting or not is_one_pool:
                for job in left:
                    cells[job].tell(Outcome("failed", f"Its process ended before the job began (see {folder})."))
                return
            waiting = left

    def _conclude(self, cells: dict[Job, Cell], folder: Path) -> None:
        table = Table("cells", ("cell", "outcome", "detail"), [(c.label, *c.outcome()) for c in cells.values()])
        with atomic_write(folder / "cells.csv") as file:
            file.write(as_csv(table))
        _forget(cells)
        counts = Counter(row[1] for row in table.rows)
        print(f"\n{as_text(table)}\n\n{', '.join(f'{count} {state}' for state, count in counts.items())}")
        self.status = self.status or (EXIT_FAILED if counts["failed"] else 0)


def _forget(cells: dict[Job, Cell]) -> None:
    for cell in cells.values():
        cell.note.unlink(missing_ok=True)


def _labels(jobs: Sequence[Job]) -> dict[Job, str]:
    """Each job by the overrides that tell it from the others."""
    shared = set(jobs[0]).intersection(*jobs) if len(jobs) > 1 else set()
    return {job: " ".join(override for override in job if override not in shared) or "the defaults" for job in jobs}
