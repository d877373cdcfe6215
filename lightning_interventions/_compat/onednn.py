"""A matrix product through oneDNN, which uses AVX-512 on every processor that has it, where `mm` does on Intel's."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for a matrix `right`."""
    suits = left.is_cpu and left.dtype == torch.float32 and not left.requires_grad and torch.backends.mkldnn.enabled
    return (_checked_product() if suits else torch.matmul)(left, right)


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


@cache
def _checked_product() -> Callable[[Tensor, Tensor], Tensor]:
    """oneDNN's product if this torch has the private operator and it multiplies correctly, else the public one."""
    left = torch.arange(6, dtype=torch.float32, device="cpu").view(2, 3)
    try:
        is_right = _onednn_product(left, left.T).tolist() == [[5, 14], [14, 50]]
    except (AttributeError, RuntimeError):
        is_right = False
    return _onednn_product if is_right else torch.matmul
