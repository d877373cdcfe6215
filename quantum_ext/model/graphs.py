"""Edge lists as adjacency matrices, and adjacency matrices as couplings."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np

from quantum_ext import inputs, memory
from quantum_ext.errors import QuantumError


def require_nodes(size: int) -> None:
    memory.require(64 * size**2, f"A network of {size:,} nodes", "number the nodes from 0 without gaps, or use fewer")


def adjacency_of(edges: Iterable[Any], size: int | None, directed: bool) -> np.ndarray:
    if size is not None:
        inputs.check_type(size, Integral, "size", "a whole number")
    weights: dict[tuple[int, int], float] = {}
    for index, edge in enumerate(inputs.as_tuple(edges, "edges")):
        source, target, weight = _parse(edge, f"edges[{index}]", size)
        for pair in [(source, target)] if directed else [(source, target), (target, source)]:
            if weights.setdefault(pair, weight) != weight:
                raise QuantumError(
                    f"edges[{index}] gives the edge {pair} the weight {weight:g}, "
                    f"but an earlier one gave it {weights[pair]:g}."
                )
    if size is None:
        size = 1 + max(map(max, weights), default=-1)
    if size < 1:
        raise QuantumError(f"A network needs at least one edge, or a whole size of at least 1, but size is {size!r}.")
    require_nodes(int(size))
    adjacency = np.zeros((size, size))
    for pair, weight in weights.items():
        adjacency[pair] = weight
    return adjacency


def _parse(edge: Any, name: str, size: int | None) -> tuple[int, int, float]:
    try:
        source, target, weight = edge if len(edge) == 3 else (*edge, 1.0)
        nodes = int(source), int(target)
    except (TypeError, ValueError, OverflowError):
        raise QuantumError(
            f"{name} is {edge!r}, but an edge is (source, target) or (source, target, weight), with numbered nodes."
        ) from None
    if nodes != (source, target) or min(nodes) < 0 or (size is not None and max(nodes) >= size):
        numbering = "from 0" if size is None else f"0 to {size - 1}"
        raise QuantumError(f"{name} joins {source!r} and {target!r}, but the nodes are numbered {numbering}.")
    if source == target:
        raise QuantumError(f"{name} joins node {nodes[0]} to itself; give it an energy or dephasing instead.")
    # NetworkX gives an edge's attributes as a dict.
    weight = weight.get("weight", 1.0) if isinstance(weight, dict) else weight
    return *nodes, inputs.as_number(weight, f"The weight of {name}")


def undirected(adjacency: np.ndarray) -> np.ndarray:
    """Each edge in both directions. If both are given, the one of larger size counts."""
    mirror = adjacency.T
    mirror_counts = (np.abs(mirror) > np.abs(adjacency)) | ((mirror == -adjacency) & (mirror > 0))
    return np.where(mirror_counts, mirror, adjacency)
