"""Chooses a folder's page by the results that it holds."""

import sys
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from lightning_interventions.errors import InterventionError

from .html import write_page

# Each module has `page(folder) -> Page`.
PAGES = {
    "study.json": "study.report.page",
    "quantum.json": "quantum.report.page",
    "repair.json": "repair.report.page",
    "controller.json": "controller.page",
    "run.json": "train.page",
}


def write_report(folder: Path) -> Path:
    """Write `report.html`, `figures/` and `tables/` in `folder`, and return the page's path."""
    name = page_module(folder).partition(".")[0]
    if find_spec(f"lightning_interventions.experiments.{name}.command"):
        return import_module(f"lightning_interventions.experiments.{name}.command").COMMAND.write_report(folder)
    module = import_module(f"lightning_interventions.experiments.{page_module(folder)}")
    drawing = sys.modules.get(f"{__package__}.drawing")  # a page without figures need not import Matplotlib
    with drawing.style() if drawing else nullcontext():
        try:
            page = module.page(folder)
        except (KeyError, TypeError) as error:
            raise InterventionError(f"The results in {folder} are damaged, or are not ours ({error!r}).") from error
        return write_page(page, folder)


def page_module(folder: Path) -> str:
    if not folder.is_dir():
        raise InterventionError(f"{folder} is not a folder.")
    return next((module for result, module in PAGES.items() if (folder / result).exists()), "panel.report.page")
