"""A panel as a sweep: it runs the cells that have no record, and then the gate."""

import shlex
from dataclasses import dataclass, fields
from pathlib import Path

from lightning_interventions.console import duration, logger
from lightning_interventions.errors import EXIT_FAILED, InterventionError
from lightning_interventions.experiments.common import checks
from lightning_interventions.experiments.common.checks import PATH, SWITCH, Config
from lightning_interventions.experiments.common.provenance import source_revision
from lightning_interventions.experiments.panel.report.gate_text import gate_text
from lightning_interventions.experiments.sweep.job import Outcome
from lightning_interventions.experiments.sweep.launchers import launcher_name, prepare_launcher
from lightning_interventions.experiments.sweep.sweep import Job, Sweep
from lightning_interventions.experiments.train.command import COMMAND as TRAIN
from lightning_interventions.experiments.train.config import TrainConfig
from lightning_interventions.files import lock_folder

from .estimate import estimate_seconds
from .grid import Position
from .manifest import CHARTER, PanelManifest
from .setup import Options, Panel, open_panel, require_revision

CHECKS = {
    "exploratory": SWITCH,
    "stage": checks.one_of("main", "frozen"),
    "prerequisites": checks.or_null(PATH),
    "frozen": checks.or_null(PATH),
    "dry_run": SWITCH,
}


def _split(config: Config) -> tuple[Config, Config]:
    """The panel's own keys, and a training run's."""
    own = {field.name for field in fields(Options)}
    return {key: config[key] for key in own & config.keys()}, {key: config[key] for key in config if key not in own}


def check_panel(config: Config) -> None:
    own, training = _split(config)
    checks.check_keys(own, CHECKS)
    TrainConfig.parse(training)
    if training["fresh"]:
        raise InterventionError("A panel never replaces a record: for a new start, choose another out=.")
    if own["exploratory"] and (own["stage"] != "main" or own["prerequisites"] or own["frozen"]):
        raise InterventionError("stage, prerequisites and frozen belong to the protocol, not to an exploratory panel.")
    if own["stage"] == "frozen" and own["frozen"]:
        raise InterventionError("stage=frozen makes the ten records that frozen= reuses: give only one.")


def _refuse_lone_job(config: Config) -> Outcome:
    raise InterventionError("A panel is a sweep: leave hydra.mode as it is.")


@dataclass(frozen=True)
class _CellJob:
    folder: Path
    charter: PanelManifest

    def __call__(self, config: Config) -> Outcome:
        if not self.charter.is_exploratory:  # hours may have passed, and a record of other code would be final
            require_revision(self.charter, source_revision([]))
        return TRAIN.run(TrainConfig.parse(_split(config)[1] | {"runs": str(self.folder / "cells"), "out": None}))


class PanelSweep(Sweep):
    def __init__(self) -> None:
        super().__init__(check_panel, _refuse_lone_job)

    def run(self, configs: dict[Job, Config], labels: dict[Job, str]) -> None:
        options = Options(**_split(next(iter(configs.values())))[0])
        panel = open_panel(options, [_split(config)[1] for config in configs.values()])
        if (panel.folder / CHARTER).exists() and not options.dry_run:
            lock_folder(panel.folder).release()  # the estimate would wait for the cards of a panel that is running
        ended, positions = panel.ended(), set(panel.charter.grid.positions())
        to_run = positions - ended.keys()
        jobs = {job: config for job, config in configs.items() if Position.of(config) in to_run}
        logs = panel.folder / "sweeps" / Path(self.config.hydra.sweep.dir).name
        logger.info(f"Panel     {panel.charter.kind}: {panel.charter.grid}\nFolder    {panel.folder}")
        logger.info(f"Cells     {len(positions)}: {len(ended)} with a record, {len(jobs)} to run")
        if jobs:
            logger.info(f"Estimate  {self._estimate([_split(config)[1] for config in jobs.values()], logs)}")
        if options.dry_run:
            return
        lock = lock_folder(panel.folder)
        try:
            panel.store()
            self.task = _CellJob(panel.folder, panel.charter)
            if jobs:
                self.launch(jobs, {job: str(Position.of(config)) for job, config in jobs.items()}, logs)
                panel.store()
        finally:
            lock.release()
        if self.status in (0, EXIT_FAILED):
            self._judge(panel)

    def _estimate(self, configs: list[Config], logs: Path) -> str:
        if launcher_name(self.config.hydra) == "SlurmLauncher":
            return "none, since the cluster's devices cannot be timed from here; each job's log has its own"
        seats = prepare_launcher(self.config.hydra, configs, logs)
        seconds, device = estimate_seconds(configs, seats.threads if seats else None)
        at_once = len(seats.visibilities) if seats else 1
        return f"about {duration(seconds / at_once)}, {at_once} at a time, from steps timed on {device}"

    def _judge(self, panel: Panel) -> None:
        from lightning_interventions.report.folder import write_report

        from .gate import EXIT_STATUSES, write_gate

        result = write_gate(panel.folder)
        print(f"\n{gate_text(result)}\n\nReport    {write_report(panel.folder)}")
        if panel.charter.kind == "protocol":
            self.status = EXIT_STATUSES[result["verdict"]]
        elif result["faults"] or result["missing"]:
            self.status = EXIT_FAILED
        elif panel.charter.kind == "frozen stage":
            print(f"Now run the panel with frozen={shlex.quote(str(panel.folder))}")
