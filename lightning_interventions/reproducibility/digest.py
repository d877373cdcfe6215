"""A fingerprint of tensors' values, the same on every device and in every memory layout."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor


def digest(tensors: Iterable[Tensor]) -> str:
    """SHA-256 over each tensor's type, shape and bytes in row-major order."""
    total = hashlib.sha256()
    for tensor in tensors:
        total.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
        total.update(flat.view(torch.uint8).numpy().data)
    return total.hexdigest()
