"""One job of a sweep, in whichever process the launcher gives it."""

import json
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from lightning_interventions.console import duration, logger
from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.checks import Config
from lightning_interventions.experiments.common.command import Outcome
from lightning_interventions.experiments.common.provenance import as_first_read
from lightning_interventions.files import write_json

from .slots import WorkerSlots

Task = Callable[[Config], Outcome | None]
"""Does one job. It has finished unless it says otherwise."""

NOT_STARTED = Outcome("not started")
STARTED = Outcome("interrupted", "run the command again to go on")


@dataclass(frozen=True)
class Cell:
    """Its outcome goes through a file, since a launcher returns nothing once any job is interrupted or killed."""

    label: str
    number: int
    folder: Path

    @property
    def log(self) -> Path:
        return self.folder / f"{self.number}.log"

    @property
    def config(self) -> Path:
        """As composed when the sweep began: a config file may be edited before the job's turn comes."""
        return self.folder / f"{self.number}.yaml"

    @property
    def note(self) -> Path:
        return self.folder / f".{self.number}.json"

    def outcome(self) -> Outcome:
        return Outcome(*json.loads(self.note.read_bytes())) if self.note.exists() else NOT_STARTED

    def tell(self, outcome: Outcome) -> None:
        write_json(self.note, outcome)


@dataclass(frozen=True)
class CellRunner:
    """The function that the launcher calls with each job's config."""

    task: Task
    cells: dict[tuple[str, ...], Cell]
    seats: WorkerSlots | None

    def __call__(self, _: DictConfig) -> None:
        as_typed: Any = OmegaConf.to_container(HydraConfig.get().overrides.task)  # with any ${key} unresolved
        cell = self.cells[tuple(as_typed)]
        if self.seats:
            self.seats.take()
        heading, started = f"[{cell.number}/{len(self.cells)}] {cell.label}", time.monotonic()
        logger.info(f"{heading}: started")
        config = yaml.safe_load(cell.config.read_bytes())
        if config.get("fresh") and cell.outcome() == STARTED:  # a requeued job would start again for ever
            config["fresh"] = False
        cell.tell(STARTED)
        with ExitStack() as redirected:
            if self.seats:  # progress bars would garble each other
                log = redirected.enter_context(cell.log.open("a", buffering=1, encoding="utf-8"))
                redirected.enter_context(redirect_stdout(log))
                redirected.enter_context(redirect_stderr(log))
            outcome = self._attempt(config, cell)
        cell.tell(outcome)
        logger.info(
            f"{heading}: {outcome.state} in {duration(time.monotonic() - started)}; {outcome.detail}".rstrip("; ")
        )

    def _attempt(self, config: Config, cell: Cell) -> Outcome:
        try:
            with as_first_read(str(cell.folder)):
                return self.task(config) or Outcome("finished")
        except InterventionError as error:
            return Outcome("failed", str(error))
        except Exception as error:
            with cell.log.open("a", encoding="utf-8") as log:
                traceback.print_exc(file=log)
            first_line = str(error).strip().partition("\n")[0]
            return Outcome("failed", f"{type(error).__name__}: {first_line} (see {cell.log})")
        except SystemExit as stop:  # a subclass may not survive the way back from a worker
            raise SystemExit(stop.code) from None
