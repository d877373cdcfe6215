"""Reads a square matrix from text, with any titles, and any names beside its rows and columns."""

import cmath
import re
from collections.abc import Sequence
from itertools import chain, compress, filterfalse, repeat, zip_longest
from typing import NamedTuple

import numpy as np

from quantum_ext.errors import QuantumError
from quantum_ext.model.graphs import require_nodes

from .cells import MAX_HEADER_LINE, NUMBER, check_mark, decimal_mark, split_cells
from .edge_table import node_name

_SIZE = r"(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[ed][+-]?\d+)?"
_COMPLEX = rf"[+-]?(?:{_SIZE} ?(?:[+-]|\+-) ?)?(?:{_SIZE})?(?:im|i|j)"
# As NumPy, MATLAB, Julia and spreadsheets write numbers. A real one in brackets may be negative, so it is refused.
_ENTRY = re.compile(rf"[+-]?{_SIZE}|{_COMPLEX}|\({_COMPLEX}\)", re.IGNORECASE)
_AS_PYTHON = str.maketrans(",di", ".ej", " m()")
_COMMENT = re.compile(r"\s*(%|#(?![,;|\t]|[A-Z/0]+[!?,;\t]))")
_EDGES = "A list of edges needs a header, such as source,target,coupling."


class Line(NamedTuple):
    number: int
    cells: list[str]


def parse_matrix(lines: Sequence[str]) -> tuple[np.ndarray, list[str] | None]:
    """The matrix, and the names of its rows if it has any.

    A line that is mostly words is skipped. That cannot hide a row, since the matrix would not be square without it.
    """
    table = _split(lines)
    rows = [line for line in table if _is_numeric(line.cells)]
    if not rows:
        raise QuantumError(f"There is no header, and no matrix of numbers. {_EDGES}")
    titles = [line for line in table if line.number < rows[0].number]
    heading = titles[-1].cells if titles else []
    is_numbered = len(rows) > 2 and _counts(rows[0].cells[1 - len(rows) :], len(rows) - 1)
    has_corner = len(rows[0].cells) == len(rows) and not _ENTRY.fullmatch(rows[0].cells[0])
    has_corner = has_corner and _counts([row.cells[0] for row in rows[1:]], len(rows) - 1)
    if is_numbered and (has_corner or len(rows[0].cells) == len(rows) - 1 or not rows[0].cells[0]):
        _refuse_edge_list(rows)
        heading, rows = rows[0].cells, rows[1:]
    require_nodes(size := len(rows))
    width = len(rows[0].cells)
    labels = [row.cells[0] for row in rows]
    is_counted = _counts(labels, size) and all(len(row.cells) == size + 1 for row in rows)
    if is_counted and not heading:
        _refuse_edge_list(rows)
    if is_counted or (all(labels) and not any(map(_ENTRY.fullmatch, labels))):
        rows = [Line(row.number, row.cells[1:]) for row in rows]
    else:
        labels = []
    if len(rows[0].cells) > size:
        _check_skipped(table, rows, width)
    return _values(rows), _names(heading, labels, size)


def _split(lines: Sequence[str]) -> list[Line]:
    """The lines that hold anything, without the blank columns."""
    kept = {number: line for number, line in enumerate(lines, 1) if line.strip() and not _COMMENT.match(line)}
    sample = [line[:1000] for line in list(kept.values())[: 2 * MAX_HEADER_LINE]]

    def numbers_found(delimiter: str) -> int:
        rows = filter(_is_numeric, (split_cells(iter([line]), delimiter) for line in sample))
        return sum(1 if _ENTRY.fullmatch(cell) else -1 for row in rows for cell in row if cell)

    delimiter = max(";\t|, ", key=numbers_found)
    table = [Line(number, split_cells(iter([line]), delimiter)) for number, line in kept.items()]
    table = [line for line in table if any(line.cells)]
    for line in table:
        while not line.cells[-1]:
            line.cells.pop()
    is_filled = list(map(any, zip_longest(*(line.cells for line in table if _is_numeric(line.cells)))))
    if all(is_filled):
        return table
    return [Line(number, list(compress(cells, chain(is_filled, repeat(True))))) for number, cells in table]


def _is_numeric(cells: list[str]) -> bool:
    # A lone i or j is more likely a heading than a number.
    numbers = sum(bool(_ENTRY.fullmatch(cell)) and not cell.isalpha() for cell in cells[:50])
    return numbers > 0 and 2 * numbers >= sum(map(bool, cells[:50])) + (not _ENTRY.fullmatch(cells[0]))


def _counts(cells: list[str], size: int) -> bool:
    """Whether the cells number `size` rows or columns, from 0 or from 1."""
    return any(cells == list(map(str, range(first, first + size))) for first in (0, 1))


def _refuse_edge_list(rows: list[Line]) -> None:
    if all(2 <= len(row.cells) <= 3 and all(map(str.isdecimal, row.cells[:2])) for row in rows):
        raise QuantumError(f"There is no header, and this could be a numbered matrix or a list of edges. {_EDGES}")


def _check_skipped(table: list[Line], rows: list[Line], width: int) -> None:
    """When rows are missing, names one that was taken for words."""
    read = {row.number for row in rows}
    for number, cells in table:
        if number not in read and len(cells) == width and any(map(_ENTRY.fullmatch, cells)):
            for cell in filterfalse(_ENTRY.fullmatch, cells[1:]):
                raise _not_a_number(cell, number)


def _not_a_number(cell: str, line: int) -> QuantumError:
    return QuantumError(f"Line {line} has {cell!r:.60}, which is not a plain, finite number such as -1.5 or 1+2j.")


def _values(rows: list[Line]) -> np.ndarray:
    mark = decimal_mark(part[0] for row in rows for cell in row.cells if "," in cell for part in NUMBER.finditer(cell))
    if (size := len(rows)) < 2:
        raise QuantumError(f"Only line {rows[0].number} holds numbers, and a matrix needs two rows. {_EDGES}")
    for line, cells in rows:
        if len(cells) != size:
            raise QuantumError(
                f"A matrix of {size:,} rows needs {size:,} numbers in each, but line {line} has {len(cells):,}: give "
                f"the whole square, with no totals, and no comma within a number if commas separate them. {_EDGES}"
            )
    matrix = np.empty((size, size), complex)
    for values, (line, cells) in zip(matrix, rows, strict=True):
        # Most entries of a large matrix are the same 0.
        known = {cell: _entry(cell, line, mark) for cell in dict.fromkeys(cells)}
        values[:] = [known[cell] for cell in cells]
    return matrix


def _entry(cell: str, line: int, mark: str) -> complex:
    if not cell:
        raise QuantumError(f"Line {line} has a blank entry: write 0 for a zero, and fill in both triangles.")
    if _ENTRY.fullmatch(cell):
        check_mark(cell, mark, f"An entry on line {line}")
        if cmath.isfinite(value := complex(cell.lower().translate(_AS_PYTHON).replace("+-", "-"))):
            return value
    raise _not_a_number(cell, line)


def _names(heading: list[str], labels: list[str], size: int) -> list[str] | None:
    columns = heading[-size:] if len(heading) in (size, size + bool(labels)) and all(heading[-size:]) else []
    columns, labels = ([node_name(name) for name in names] for names in (columns, labels))
    if columns != labels and sorted(columns) == sorted(labels):
        raise QuantumError("The rows and the columns name the nodes in different orders: put them in the same one.")
    # pandas and R number the rows of a table whose columns have names.
    return (columns if _counts(labels, size) and not _counts(columns, size) else labels) or columns or labels or None
