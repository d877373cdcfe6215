"""Checks that DFA's populations are cut off from each other."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from lightning_interventions.errors import InterventionError


def upstream(starts: Iterable[Any]) -> Iterator[Any]:
    """Each autograd node that a backward pass from `starts` would run, those included."""
    frontier, seen = list(starts), {None}
    while frontier:
        if (node := frontier.pop()) not in seen:
            seen.add(node)
            yield node
            frontier += [source for source, _ in node.next_functions]


def require_no_crossing(roots: dict[str, Tensor]) -> None:
    """Refuse if the backward pass from one of `roots` would reach another."""
    names = {tensor.grad_fn: name for name, tensor in roots.items()}
    for start, name in names.items():
        for node in upstream([start]):
            if node in names and node is not start:
                raise InterventionError(
                    f"DFA cannot serve {names[node]!r}: a shortcut would carry the error of {name!r} back "
                    "to it. Pass the shortcut's source through an activation module, such as nn.ReLU()."
                )
