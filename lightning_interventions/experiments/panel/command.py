"""`interventions panel`."""

from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from typing_extensions import override

from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.command import Command, CommandOutput
from lightning_interventions.experiments.common.output_folder import OutputFolder
from lightning_interventions.experiments.common.report_files import write_page

from .config import PanelConfig
from .formats import GATE, MANIFEST


class PanelCommand(Command):
    """A panel is always a sweep."""

    @override
    def run_sweep(self, sweep: Any) -> int:
        from .run import run_panel

        return run_panel(sweep, self.output)


class PanelOutput(CommandOutput):
    """Its page shows a verdict that is reached afresh from the records."""

    @override
    def write_report(self, folder: OutputFolder | Path, results: Path | None = None) -> Path:
        from .gate import judge

        folder = folder if isinstance(folder, OutputFolder) else OutputFolder(folder)
        results = results or folder.path
        verdict = judge(results)
        folder.adopt(GATE)
        folder.require_free([GATE.name])
        page = write_page(partial(import_module(self.page).page, verdict, results.absolute().name), results, folder)
        folder.write_json(GATE, verdict)
        return page


def _refuse_lone_job(config: PanelConfig) -> NoReturn:
    raise InterventionError("A panel is a sweep: leave hydra.mode as it is.")


COMMAND = PanelCommand(
    PanelOutput("panel", page=f"{__package__}.report.page", marker=MANIFEST),
    "run the protocol's 60 training runs, or an exploratory panel, and its gate",
    PanelConfig,
    _refuse_lone_job,
)
