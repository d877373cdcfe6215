"""What the classical chain and quantum experiments share: histories of records, and classical instruments."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from quantum_ext import inputs
from quantum_ext.errors import QuantumError

MAX_HISTORIES = 2**20

History = tuple[Hashable, ...]


def by_record(value: Any, name: str) -> Mapping[Hashable, Any]:
    if not isinstance(value, Mapping) or not value:
        raise QuantumError(f"{name} must be a dict with a matrix for each record.")
    return value


def as_transitions(matrices: Any, name: str, size: int | None = None, *, complete: bool) -> dict[Hashable, np.ndarray]:
    """A nonnegative matrix for each record. If `complete`, the probabilities from each node must sum to 1."""
    checked = {}
    for record, value in by_record(matrices, name).items():
        matrix = checked[record] = inputs.as_matrix(value, label := f"{name}[{record!r}]", size, real=True)
        inputs.check_nonnegative(matrix, label)
        size = len(matrix)
    totals = np.sum([matrix.sum(0) for matrix in checked.values()], axis=0)
    if complete and abs(totals[node := np.abs(totals - 1).argmax()] - 1) > inputs.TOLERANCE:
        raise QuantumError(
            f"{name} is not complete: from node {node}, its probabilities sum to {totals[node]:.12g}, not 1."
        )
    return checked
