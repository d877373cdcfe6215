"""Reads a network from a table with a row for each edge, and optionally one for each node."""

import math
import re
import unicodedata
from collections import Counter
from typing import Any

import numpy as np

from quantum_ext.errors import QuantumError
from quantum_ext.model.graphs import require_nodes

from .cells import ENDS, NUMBER, VALUES, Row, check_mark, decimal_mark

MAX_NODES = 8192
_NODE_VALUES = ("energy", "dephasing")
_MISSING = ("NA", "N/A", "n/a", "NaN", "nan", "<NA>", "NULL", "null", "None", "-", "--", "\N{EM DASH}", "?")
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|count:?", re.IGNORECASE)


def parse_edge_table(rows: dict[int, Row]) -> dict[str, Any]:
    """The arguments of `Network`, and `nodes`."""
    if not rows:
        raise QuantumError("There are no rows below the header.")
    ends = {line: _ends(line, row) for line, row in rows.items()}
    nodes = _nodes(ends)
    places, size = {name: place for place, name in enumerate(nodes)}, len(nodes)
    require_nodes(size)
    arrays = {column: np.zeros(size if column in _NODE_VALUES else (size, size)) for column in VALUES}
    mark = decimal_mark(row.get(column, "") for row in rows.values() for column in VALUES)
    given: dict[tuple[str, tuple[int, ...]], int] = {}
    for line, row in rows.items():
        source, target = (places[node_name(label)] for label in ends[line])
        pair = min(source, target), max(source, target)
        indices = {"coupling": pair, "rate": (target, source), "energy": (source,), "dephasing": (source,)}
        for column, value in _values(line, row, mark, is_node=source == target).items():
            index = indices[column]
            earlier = given.setdefault((column, index), line)
            # A coupling is often listed in both directions; a repeated rate might be meant to add.
            if earlier != line and (arrays[column][index] != value or (column == "rate" and value)):
                raise QuantumError(f"Lines {earlier} and {line} both give this {column}: keep one of them.")
            arrays[column][index] = value
    return {
        "couplings": arrays["coupling"] + arrays["coupling"].T,
        "rates": arrays["rate"],
        "energies": arrays["energy"],
        "dephasing": arrays["dephasing"],
        "nodes": nodes,
    }


def node_name(label: Any) -> str:
    """pandas writes the node 1 as 1.0 in a column that has blanks."""
    name = unicodedata.normalize("NFC", str(label).strip())
    return whole[1] if (whole := re.fullmatch(r"0*([0-9]+)(\.0*)?", name)) else name


def _ends(line: int, row: Row) -> tuple[str, str]:
    if not row["source"]:
        raise QuantumError(f"Line {line} has no source.")
    for column in ENDS:
        if re.search(r"^#|#\s", row[column]):
            raise QuantumError(f"Line {line} names the node {row[column]!r}, but # begins a comment: rename it.")
        if re.search(r"[\x00-\x1f\x7f]", row[column]):
            raise QuantumError(f"The {column} on line {line} is {row[column]!r:.60}: remove its control character.")
        if row[column] in _MISSING:
            raise QuantumError(
                f"The {column} on line {line} is {row[column]!r}, which may stand for a missing value: leave a "
                "node's target blank, or rename the node."
            )
    return row["source"], row["target"] or row["source"]


def _nodes(ends: dict[int, tuple[str, str]]) -> list[str]:
    """The names in order, once it is clear that each stands for one node."""
    mentions = Counter(label for pair in ends.values() for label in dict.fromkeys(pair))
    spellings: dict[str, str] = {}
    for label in mentions:
        plain = " ".join(unicodedata.normalize("NFKC", node_name(label)).casefold().rstrip(".,;").split())
        other = spellings.setdefault(plain, label)
        # 1 and 1.0 are one node, but 0 and 00 may be two strings of bits.
        if node_name(other) != node_name(label) or (plain.isdecimal() and label.split(".")[0] != other.split(".")[0]):
            raise QuantumError(f"{other!r} and {label!r} may be one node or two: spell them alike, or rename one.")
    for line, (source, _) in ends.items():
        if mentions[source] == 1 and _TOTAL.fullmatch(source):
            raise QuantumError(f"Line {line}, {source!r}, looks like a summary: delete it, or rename the node.")
    names = list(map(node_name, spellings.values()))
    if len(names) > MAX_NODES:
        raise QuantumError(f"There are {len(names):,} nodes, and the limit is {MAX_NODES:,}.")
    return sorted(names, key=lambda name: (len(name), name)) if all(map(str.isdecimal, names)) else names


def _values(line: int, row: Row, mark: str, is_node: bool) -> dict[str, float]:
    values = {column: _number(line, column, row[column], mark) for column in VALUES if row.get(column)}
    if not is_node and not row.keys() & {"coupling", "rate"}:
        values["coupling"] = 1.0
    for column, value in values.items():
        if value and is_node != (column in _NODE_VALUES):
            needs = "a target other than its source" if is_node else "a row of its own, with the target left empty"
            raise QuantumError(f"The {column} on line {line} needs {needs}.")
        if value < 0 and column in ("rate", "dephasing"):
            raise QuantumError(f"The {column} on line {line} is {value:g}; it must not be negative.")
    own = {column: value for column, value in values.items() if is_node == (column in _NODE_VALUES)}
    if not (values if is_node else own):
        raise QuantumError(
            f"Line {line} gives no value for {row['source']!r:.60}: write a 0 to declare a node or edge without one."
        )
    # Spreadsheets fill blanks with 0, so a 0 counts as given only in a row that has nothing else.
    return {column: value for column, value in own.items() if value} or own


def _number(line: int, column: str, cell: str, mark: str) -> float:
    if not NUMBER.fullmatch(cell) or not math.isfinite(value := float(cell.replace(",", "."))):
        raise QuantumError(f"The {column} on line {line} is {cell!r:.60}, which is not a plain, finite number.")
    check_mark(cell, mark, f"The {column} on line {line}")
    return value
