"""Finds weights that a model multiplies by itself, where a rule on its layers would be bypassed."""

import re
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_interventions.errors import InterventionError

from .crossings import upstream

_PRODUCT = re.compile(r"(Mm|Mv|Addmm|Addmv|Bmm|Baddbmm|Linear|Convolution)Backward")
_VIEW = re.compile(
    r"(T|Transpose|Permute|View|UnsafeView|ReshapeAlias|Expand|Unsqueeze|Slice|Split|Clone|ToCopy)Backward"
)


def require_no_bypass(output: Any, parameters: dict[str, Tensor]) -> None:
    """Refuse if one of `parameters` enters one of autograd's own products on the way to `output`."""
    factors = set()
    for node in upstream([leaf.grad_fn for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]):
        for source, _ in node.next_functions if _PRODUCT.match(type(node).__name__) else ():
            while _VIEW.match(type(source).__name__):
                source = source.next_functions[0][0]
            factors.add(getattr(source, "variable", None))
    if names := [name for name, parameter in parameters.items() if parameter in factors and parameter.dim() > 1]:
        raise InterventionError(
            f"The rule cannot serve {', '.join(map(repr, names))}: the model multiplies by it without calling a "
            f"Linear or Conv layer. To leave that to autograd, pass exclude={names}."
        )
