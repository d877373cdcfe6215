"""Writes a page, with its figures and tables, in an output folder."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from lightning_interventions.report.blocks import Page

from .output_folder import OutputFolder
from .stored import reading

PAGE = "report.html"
_PARTS = ("figures/", "tables/")
_FIRST_RELEASE_LIST = ".report-files"


def write_page(build: Callable[[], Page], results: Path, folder: OutputFolder) -> Path:
    """Write the page that `build` makes of the stored `results`, and return its path."""
    from lightning_interventions.report.html import render

    drawing = sys.modules.get("lightning_interventions.report.drawing")  # a page without figures skips Matplotlib
    with drawing.style() if drawing else nullcontext(), reading(results):
        files = render(build())
    adopt_report(folder)
    folder.require_free(files)
    for name in folder.own_files():
        if name.startswith(_PARTS) and name not in files:  # a table of faults, say, must not outlive them
            folder.remove(name)
    for name, content in files.items():
        folder.write(name, content)
    return folder.path / PAGE


def adopt_report(folder: OutputFolder) -> None:
    """The first release listed a report's figures and tables in a file of their own."""
    if (listing := folder.path / _FIRST_RELEASE_LIST).is_file():
        names = [name for name in listing.read_text("utf-8", "replace").splitlines() if name.startswith(_PARTS)]
        folder.adopt_files(folder.path / name for name in (PAGE, *names) if ".." not in name)
        listing.unlink()
