"""What autograd's graph tells about where a backward pass will go."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from lightning_interventions._compat.autograd import tensors_in
from lightning_interventions.errors import InterventionError

Edge = tuple[Any, int]
"""A tensor's place in the graph: the node that made it, and which of that node's outputs it is."""

_PRODUCT = re.compile(r"(Mm|Mv|Addmm|Addmv|Bmm|Baddbmm|Linear|Convolution)Backward")
_VIEW = re.compile(
    r"(T|Transpose|Permute|View|UnsafeView|ReshapeAlias|Expand|Unsqueeze|Slice|Split|Clone|ToCopy)Backward"
)


def edge_of(tensor: Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


def upstream(starts: Iterable[Edge], stop: Callable[[Edge], bool] = lambda edge: False) -> Iterator[Edge]:
    """Each edge that a backward pass from `starts` would reach, those included, going no further where `stop`."""
    frontier, seen = list(starts), set()
    while frontier:
        if (edge := frontier.pop())[0] is not None and edge not in seen:
            seen.add(edge)
            yield edge
            if not stop(edge):
                frontier += edge[0].next_functions


def require_no_bypass(output: Any, parameters: dict[str, Tensor]) -> None:
    """Raise if one of `parameters` enters one of autograd's own products, where a rule on layers would miss it."""
    factors = set()
    for node, _ in upstream(map(edge_of, tensors_in(output))):
        for source, _ in node.next_functions if _PRODUCT.match(type(node).__name__) else ():
            while _VIEW.match(type(source).__name__):
                source = source.next_functions[0][0]
            factors.add(getattr(source, "variable", None))
    if names := [name for name, parameter in parameters.items() if parameter in factors and parameter.dim() > 1]:
        raise InterventionError(
            f"The rule cannot serve {', '.join(map(repr, names))}: the model multiplies by it without calling a "
            f"Linear or Conv layer. To leave that to autograd, pass exclude={names}."
        )
