"""Writes a page as one self-contained HTML file, with its figures and tables beside it."""

import base64
import warnings
from pathlib import Path

import jinja2

from lightning_interventions.files import atomic_write

from .blocks import Figure, Page, Table
from .tables import alignments, as_csv, shown_rows

LISTING = ".report-files"


def render(page: Page) -> dict[str, bytes]:
    """The content of `report.html`, and of each file in `figures/` and `tables/`."""
    files = {f"tables/{block.name}.csv": as_csv(block) for block in page.blocks if isinstance(block, Table)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a browser draws the SVG's text in its own fonts
        for figure in (block for block in page.blocks if isinstance(block, Figure)):
            from .drawing import rendered

            files |= {f"figures/{figure.name}.{kind}": content for kind, content in rendered(figure.drawing).items()}
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    html = templates.get_template("page.html").render(
        title=page.title,
        blocks=[(type(block).__name__, block) for block in page.blocks],
        alignments=alignments,
        shown_rows=shown_rows,
        encoded=lambda figure: base64.b64encode(files[f"figures/{figure.name}.svg"]).decode(),
    )
    return files | {"report.html": html.encode(errors="replace")}


def write_page(page: Page, folder: Path) -> Path:
    files = render(page)
    _remove_outdated(folder, set(files))
    for name, content in (files | {LISTING: "\n".join(list(files)[:-1]).encode()}).items():
        with atomic_write(folder / name) as file:
            file.write(content)
    return folder / "report.html"


def _remove_outdated(folder: Path, current: set[str]) -> None:
    """An earlier page's table of faults, say, must not outlive them. Files that a user added stay."""
    listing = folder / LISTING
    outdated = set(listing.read_text(encoding="utf-8").splitlines()) - current if listing.exists() else set()
    for file in (*folder.glob("tables/*"), *folder.glob("figures/*")):
        if file.relative_to(folder).as_posix() in outdated:
            file.unlink()
