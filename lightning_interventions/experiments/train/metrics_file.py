"""`metrics.csv`, which has no repeated or missing row after a resume."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only
from typing_extensions import override

from lightning_interventions._compat.logging_step import logging_step
from lightning_interventions.errors import InterventionError
from lightning_interventions.files import atomic_write


def log_row(trainer: Trainer, section: str, values: Mapping[str, float]) -> None:
    """Log exactly, from a batch's hook: `self.log` waits for its interval, and rounds counts to float32."""
    row = {"epoch": trainer.current_epoch} | {f"{section}/{name}": value for name, value in values.items()}
    for logger in trainer.loggers:
        logger.log_metrics(row, step=logging_step(trainer))


class MetricsFile(Logger, Callback):
    """Give it to the Trainer both as a logger and as a callback.

    The rows travel in the checkpoint, so a resume drops those that were logged after it.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.rows: list[dict[str, float]] = []
        self._columns: list[str] = []

    @property
    @override
    def name(self) -> str:
        return ""

    @property
    @override
    def version(self) -> None:
        return None

    @override
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The config is in the record."""

    @override
    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {"step": step or 0} | {key: v if isinstance(v, int) else float(v) for key, v in metrics.items()}
        self.rows.append(row)
        if row.keys() <= set(self._columns):
            try:
                with self.path.open("ab") as file:
                    file.write(self._lines([row]))
            except OSError as error:
                raise InterventionError(f"Cannot write {self.path}: {error.strerror}.") from error
        else:
            self._columns = list(dict.fromkeys(["step", "epoch", *(key for row in self.rows for key in row)]))
            with atomic_write(self.path) as file:
                file.write(self._lines([{column: column for column in self._columns}, *self.rows]))

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows, self._columns = list(state_dict["rows"]), []

    def _lines(self, rows: Sequence[Mapping[str, Any]]) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue().encode()
