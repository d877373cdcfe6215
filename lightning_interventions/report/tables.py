"""A table as text cells, for the terminal, and as CSV."""

import csv
import io
from itertools import zip_longest

from tabulate import tabulate

from .blocks import Cell, Table

MISSING = "\N{EN DASH}"


def shown_rows(table: Table) -> list[list[str]]:
    return [[_shown(cell, spec) for cell, spec in zip_longest(row, table.formats)] for row in table.rows]


def alignments(table: Table) -> list[str]:
    has_text = [any(isinstance(row[column], str) for row in table.rows) for column in range(len(table.header))]
    return ["left" if is_text else "right" for is_text in has_text]


def as_text(table: Table) -> str:
    colalign = alignments(table) if table.rows else None
    return tabulate(shown_rows(table), table.header, colalign=colalign, disable_numparse=True)


def as_csv(table: Table) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([_inert(cell) for cell in row] for row in (table.header, *table.rows))
    return text.getvalue().encode("utf-8-sig", "backslashreplace")  # without the mark, Excel garbles other scripts


def _shown(cell: Cell, spec: str | None) -> str:
    if cell is None or isinstance(cell, str):
        return MISSING if cell is None else cell
    return format(cell, spec or (".4g" if isinstance(cell, float) else ""))


def _inert(cell: Cell) -> Cell:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell
