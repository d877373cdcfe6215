"""A matrix product through oneDNN, which uses AVX-512 on every processor that has it, where `mm` does on Intel's."""

import torch
from torch import Tensor


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for a matrix `right`."""
    has_onednn = left.is_cpu and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if has_onednn and left.dtype == torch.float32 and not left.requires_grad:
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right
