"""Splits a table's text into rows of named cells. Whatever it cannot account for is an error, and is never skipped."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise, zip_longest

from quantum_ext.errors import QuantumError

ENDS = ("source", "target")
VALUES = ("coupling", "rate", "energy", "dephasing")
NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
MAX_HEADER_LINE = 100

_SPELLINGS = {
    "from": "source",
    "to": "target",
    "couplings": "coupling",
    "weight": "coupling",
    "rates": "rate",
    "energies": "energy",
    "gamma": "dephasing",
}
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_ROW_NUMBERS = re.compile(r"(edge[ _]?|row[ _]?)?(id|index)|#|no\.?|row|unnamed: 0")
_NOTES = re.compile(r"(.*[ _])?(note|comment|remark|description|label|name|ref|reference|citation)s?([ _].*)?")
# Characters that editors and web pages add, and that a reader cannot see or tell from the plain ones.
_PLAIN = str.maketrans("\N{MINUS SIGN}\N{NO-BREAK SPACE}", "- ", "\ufeff\u200b\u200e\u200f\u2060")

Row = dict[str, str]
"""The cell of each of ENDS and VALUES that the table has a column for."""


def plain_lines(text: str) -> list[str]:
    return list(io.StringIO(text.translate(_PLAIN), newline=None))


def read_rows(lines: list[str], start: int, layout: "Layout") -> Iterator[tuple[int, Row]]:
    """Each row, with the number of its line. `start` and `layout` are from `find_header`."""
    for number, line in enumerate(lines[: start - 1], 1):
        layout.check_title(number, line)
    body = enumerate(lines[start:], start + 1)
    for number, line in body:
        if line.lstrip().startswith("#"):
            layout.check_comment(number, line)
            continue
        try:
            # A quoted cell may go on over the next lines.
            cells = split_cells(chain([line], (later for _, later in body)), layout.delimiter, strict=True)
        except csv.Error as error:
            raise QuantumError(f"Line {number} is not valid CSV ({error}): check its quotation marks.") from None
        if any(cells) and _columns(cells[: len(layout.columns)]) != layout.columns:
            yield number, layout.name_cells(number, cells)


class Layout:
    """What a table's header says about its rows."""

    def __init__(self, delimiter: str, headings: list[str]) -> None:
        self.delimiter, self.headings, self.columns = delimiter, headings, _columns(headings)
        self.has_weights = "coupling" in self.columns or "rate" in self.columns

    def name_cells(self, line: int, cells: list[str]) -> Row:
        self._check_length(line, cells)
        named = list(zip_longest(self.columns, cells[: len(self.columns)], fillvalue=""))
        row = {column: cell for column, cell in named if column in ENDS + VALUES}
        for place, (column, cell) in enumerate(named):
            rest = cell.partition("\n")[2]
            if rest and (column in row or rest.count(self.delimiter) >= len(self.columns) - 1):
                raise QuantumError(f"A quotation mark on line {line} takes in the next line too: {cell!r:.60}.")
            if cell and column not in row and not self._is_harmless(place, cell, row):
                heading = repr(self.headings[place]) if column else f"{place + 1}, which has no heading"
                raise QuantumError(
                    f"Line {line} has {cell!r:.60} in the column {heading}, and only {', '.join(ENDS + VALUES)} are "
                    "read: give the column one of those headings, or delete it. A column of text may be headed 'note'."
                )
        return row

    def check_title(self, line: int, text: str) -> None:
        if text.lstrip().startswith("#"):
            return self.check_comment(line, text)
        cells = _filled(text, self.delimiter)
        has_number = any(map(NUMBER.fullmatch, cells[1:]))
        is_as_long = len(cells) == len(self.columns)
        if (is_as_long and (has_number or not self.has_weights)) or (has_number and self.delimiter != " "):
            raise QuantumError(
                f"Line {line}, {text.strip()!r:.60}, lies above the header and looks like a row: move it below, or "
                "begin it with '# ' to make it a comment."
            )

    def check_comment(self, line: int, text: str) -> None:
        """`#1,b,0.5` may be a comment, or an edge from the node #1."""
        if re.match(r"\s*#+\s", text.replace("\t", "|" if self.delimiter == "\t" else " ")):
            return
        cells = split_cells(iter([text]), self.delimiter)
        values = [cell for column, cell in zip(self.columns, cells, strict=False) if column in VALUES]
        is_edge = not self.has_weights and 2 <= sum(map(bool, cells)) <= len(self.columns)
        if is_edge or re.search(r"\d", "".join(values)):
            raise QuantumError(
                f"Line {line}, {text.strip()!r:.60}, could be a row or a comment: rename a node whose name begins "
                "with #, or put a space after the # of a comment."
            )

    def _check_length(self, line: int, cells: list[str]) -> None:
        expected = len(self.columns)
        if len(cells) > expected and (any(cells[expected:]) or self._may_be_split(cells)):
            raise QuantumError(
                f"Line {line} has more cells than the header, {self.delimiter.join(cells)!r:.60}; "
                "is a comma part of a number, or is a heading missing?"
            )
        if len(cells) < expected and self.delimiter == " ":
            raise QuantumError(
                f"Line {line}, {' '.join(cells)!r:.60}, has fewer cells than the header, and spaces do not show "
                "which is blank: write 0 for a blank value, and the source again for a blank target."
            )

    def _may_be_split(self, cells: list[str]) -> bool:
        """Whether a decimal comma could have made one number into two cells."""
        return self.delimiter == "," and any(
            column in VALUES and re.fullmatch(r"[+-]?\d+,\d+(e[+-]?\d+)?", ",".join(pair), re.IGNORECASE)
            for column, pair in zip(self.columns, pairwise(cells), strict=False)
        )

    def _is_harmless(self, place: int, cell: str, row: Row) -> bool:
        """Whether a cell that is not read is known to leave the network as it is."""
        column = self.columns[place]
        if not column:  # pandas and R number the rows in a first column without a heading
            return place == 0 and cell.isdecimal()
        if column == "type":  # Gephi's
            return cell.casefold() == "directed" or (cell.casefold() == "undirected" and not row.get("rate"))
        # A number there has slipped out of its column. Without weights, so may one that has a unit.
        is_number = NUMBER.fullmatch(cell) or (not self.has_weights and NUMBER.match(cell))
        if _ROW_NUMBERS.fullmatch(column):
            return cell.isdecimal() or not is_number
        return bool(_NOTES.fullmatch(column)) and not is_number


def decimal_mark(cells: Iterable[str]) -> str:
    """One serves a whole file. 1,234 alone could be a thousand, but 0,5 anywhere settles it."""
    settles = ("," in cell and NUMBER.fullmatch(cell) and not _THOUSANDS.fullmatch(cell) for cell in cells)
    return "," if any(settles) else "."


def check_mark(cell: str, mark: str, what: str) -> None:
    if {",": ".", ".": ","}[mark] in cell:
        raise QuantumError(
            f"{what} is {cell!r}, whose mark could separate thousands or decimals: write every number with a decimal "
            "point and no other mark."
        )


def find_header(lines: list[str]) -> tuple[int, Layout] | None:
    """The number of its line, and its layout. Titles may stand above it, and NumPy writes it as a comment."""
    for number, line in enumerate(lines[:MAX_HEADER_LINE], 1):
        for delimiter in ",;\t| ":
            layout = Layout(delimiter, split_cells(iter([line.lstrip("# ")]), delimiter))
            unknown = [name for name in layout.columns if name not in ENDS + VALUES]
            is_prose = delimiter == " " and not all(map(_ROW_NUMBERS.fullmatch, unknown))
            if set(ENDS) <= set(layout.columns) and not is_prose:
                if twice := [column for column in ENDS + VALUES if layout.columns.count(column) > 1]:
                    raise QuantumError(f"Line {number} has two columns for {twice[0]}: keep one of them.")
                return number, layout
    return None


def split_cells(lines: Iterator[str], delimiter: str, *, strict: bool = False) -> list[str]:
    if delimiter == " ":
        lines = (line.strip().replace("\t", " ") + "\n" for line in lines)
    cells = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict), [])
    return [cell.strip(" \t") for cell in cells]


def _filled(line: str, delimiter: str) -> list[str]:
    return [cell for cell in split_cells(iter([line]), delimiter) if cell]


def _columns(headings: list[str]) -> list[str]:
    return [_SPELLINGS.get(name, name) for name in map(str.casefold, headings)]
