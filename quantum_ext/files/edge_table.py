"""Reads a network from a table with a row for each edge, and optionally one for each node."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import Any

import numpy as np

from quantum_ext.errors import QuantumError

MAX_NODES = 8192
_SPELLINGS = {
    "source": ("source", "from"),
    "target": ("target", "to"),
    "coupling": ("coupling", "couplings", "weight"),
    "rate": ("rate", "rates"),
    "energy": ("energy", "energies"),
    "dephasing": ("dephasing", "gamma"),
}
_COLUMNS = {spelling: column for column, spellings in _SPELLINGS.items() for spelling in spellings}
_ROW_NUMBERS = ("", "id", "index")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
Row = dict[str, str]


def parse_edge_table(text: str) -> dict[str, Any]:
    """The arguments of `Network`, and `nodes`."""
    rows = dict(_rows(text))
    if not rows:
        raise QuantumError("There are no rows below the header.")
    numbers = _Numbers(rows)
    ends = {line: _ends(line, row) for line, row in rows.items()}
    places = {name: place for place, name in enumerate(_ordered([name for pair in ends.values() for name in pair]))}
    size = len(places)
    arrays: dict[str, np.ndarray] = {name: np.zeros((size, size)) for name in ("coupling", "rate")}
    arrays |= {name: np.zeros(size) for name in ("energy", "dephasing")}
    given: dict[tuple[str, tuple[int, ...]], int] = {}
    for line, row in rows.items():
        source, target = (places[name] for name in ends[line])
        values = {column: numbers.read(line, column) for column in arrays if row.get(column)}
        if source != target and not row.keys() & {"coupling", "rate"}:
            values["coupling"] = 1.0
        if not values:
            raise QuantumError(f"Line {line} gives no value: write a 0 to declare a node or edge without one.")
        pair = min(source, target), max(source, target)
        indices = {"coupling": pair, "rate": (target, source), "energy": (source,), "dephasing": (source,)}
        for column, value in values.items():
            if not value:  # spreadsheets fill blanks with 0
                continue
            index = indices[column]
            _check_value(line, column, value, is_node=source == target)
            earlier = given.setdefault((column, index), line)
            # A coupling is often listed in both directions; a repeated rate might be meant to add.
            if earlier != line and (column == "rate" or arrays[column][index] != value):
                raise QuantumError(f"Lines {earlier} and {line} both give this {column}: keep one of them.")
            arrays[column][index] = value
    return {
        "couplings": arrays["coupling"] + arrays["coupling"].T,
        "rates": arrays["rate"],
        "energies": arrays["energy"],
        "dephasing": arrays["dephasing"],
        "nodes": list(places),
    }


def node_name(label: Any) -> str:
    """pandas writes the node 1 as 1.0 in a column that has blanks."""
    name = unicodedata.normalize("NFC", str(label).strip())
    return whole[1] if (whole := re.fullmatch(r"0*([0-9]+)(\.0*)?", name)) else name


def _rows(text: str) -> Iterator[tuple[int, Row]]:
    lines = list(io.StringIO(text, newline=None))
    start, delimiter, header = _header(lines)
    body = (line if not line.lstrip().startswith("#") else "" for line in islice(lines, start, None))
    reader = _reader(body, delimiter)
    for cells in reader:
        line, cells = start + reader.line_num, [cell.strip() for cell in cells]
        if any(cells[len(header) :]):
            raise QuantumError(f"Line {line} has more cells than the header; is a comma part of a number?")
        if not any(cells) or list(map(_heading, cells[: len(header)])) == header:
            continue
        row = {}
        for column, cell in zip_longest(header, cells[: len(header)], fillvalue=""):
            if column in _SPELLINGS:
                row[column] = cell
            elif column not in _ROW_NUMBERS and _NUMBER.fullmatch(cell):
                raise QuantumError(f"The column {column!r} has numbers, but is none of {', '.join(_SPELLINGS)}.")
        yield line, row


def _reader(lines: Any, delimiter: str) -> Any:
    if delimiter == " ":
        lines = (line.strip().replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _heading(cell: str) -> str:
    name = cell.strip().casefold()
    return _COLUMNS.get(name, name)


def _header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Its line, its delimiter and its columns. Titles may stand above it."""
    for number, line in enumerate(lines[:100], 1):
        for delimiter in ",;\t| ":
            cells = next(csv.reader([line.lstrip("# ").rstrip("\n")], delimiter=delimiter, skipinitialspace=True), [])
            header = list(map(_heading, cells))
            is_prose = delimiter == " " and not set(header) <= {*_SPELLINGS, *_ROW_NUMBERS}
            if {"source", "target"} <= set(header) and not is_prose:
                if twice := [column for column in _SPELLINGS if header.count(column) > 1]:
                    raise QuantumError(f"Line {number} has two columns for {twice[0]}: keep one of them.")
                return number, delimiter, header
    raise QuantumError(
        "There is no header: begin a list of edges with source,target,coupling,rate, or save matrices as .json or .npz."
    )


def _ends(line: int, row: Row) -> tuple[str, str]:
    if not row["source"]:
        raise QuantumError(f"Line {line} has no source.")
    if row["target"].startswith("#"):
        raise QuantumError(f"Line {line} names the node {row['target']!r}, but # begins a comment: rename it.")
    return node_name(row["source"]), node_name(row["target"] or row["source"])


def _ordered(mentions: list[str]) -> list[str]:
    names = list(dict.fromkeys(mentions))
    if len(names) > MAX_NODES:
        raise QuantumError(f"There are {len(names):,} nodes, and the limit is {MAX_NODES:,}.")
    folded: dict[str, str] = {}
    for name in names:
        if (other := folded.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip(".,;"), name)) != name:
            raise QuantumError(f"{other!r} and {name!r} may be one node or two: spell them alike, or rename one.")
    return sorted(names, key=lambda name: (len(name), name)) if all(map(str.isdecimal, names)) else names


def _check_value(line: int, column: str, value: float, is_node: bool) -> None:
    if is_node != (column in ("energy", "dephasing")):
        needs = "a target other than its source" if is_node else "a row of its own, with the target left empty"
        raise QuantumError(f"The {column} on line {line} needs {needs}.")
    if value < 0 and column in ("rate", "dephasing"):
        raise QuantumError(f"The {column} on line {line} is {value:g}; it must not be negative.")


class _Numbers:
    """One decimal mark serves a whole file."""

    def __init__(self, rows: dict[int, Row]) -> None:
        self.rows = rows
        cells = [cell for row in rows.values() for column, cell in row.items() if column not in ("source", "target")]
        # 1,234 alone could be a thousand, but 0,5 anywhere settles it.
        self.has_commas = any(
            "," in cell and _NUMBER.fullmatch(cell) and not _GROUPED.fullmatch(cell) for cell in cells
        )

    def read(self, line: int, column: str) -> float:
        cell = self.rows[line][column].replace("\N{MINUS SIGN}", "-")
        if not _NUMBER.fullmatch(cell) or not math.isfinite(value := float(cell.replace(",", "."))):
            raise QuantumError(f"The {column} on line {line} is {cell!r}, which is not a plain, finite number.")
        if ("." if self.has_commas else ",") in cell:
            raise QuantumError(
                f"The {column} on line {line} is {cell!r}, whose mark could part thousands or decimals: write every "
                "number with a decimal point and no other mark."
            )
        return value
