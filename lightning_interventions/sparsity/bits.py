"""Applying masks, and storing them at one bit a weight."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

PIECE = 1 << 18
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Cache-sized views that cover `tensor` in logical order. The cuts depend on its shape alone."""
    if tensor.numel() <= PIECE:
        yield tensor
    elif (row := tensor[0].numel()) <= PIECE:
        yield from tensor.split(PIECE // row)
    else:
        for part in tensor:
            yield from pieces(part)


def zero_outside(tensor: Tensor, mask: Tensor) -> None:
    """Set `tensor` to +0.0, in place, wherever the bool `mask` is False."""
    if tensor.is_sparse:
        tensor.copy_(tensor.coalesce())
        tensor.values().mul_(mask[tuple(tensor.indices())])
        return
    # Multiplying the bits is as fast as multiplying the floats, and leaves no NaN or -0.0 behind.
    bits, factor = tensor.data.view(_INTEGERS[tensor.element_size()]), mask.view(torch.uint8)
    if tensor.is_cpu and tensor.numel() > 4 * PIECE:
        # The CPU widens the mask into a temporary, which is several times faster while it fits the cache.
        for part, part_factor in zip(pieces(bits), pieces(factor), strict=True):
            part.mul_(part_factor)
    else:
        bits.mul_(factor)


def is_zero_outside(tensor: Tensor, mask: Tensor) -> bool:
    if tensor.shape != mask.shape:
        return False
    pairs = zip(pieces(tensor.detach()), pieces(mask), strict=True)
    return not any(count_true(values.bool() > active.to(values.device)) for values, active in pairs)


def count_true(mask: Tensor) -> int:
    return int(np.count_nonzero(mask.numpy()) if mask.is_cpu else mask.count_nonzero())


def pack(mask: Tensor) -> Tensor:
    return torch.from_numpy(np.packbits(mask.cpu().numpy()))


def unpack(bits: Tensor, shape: Sequence[int]) -> Tensor:
    flat = np.unpackbits(bits.cpu().numpy(), count=torch.Size(shape).numel())
    return torch.from_numpy(flat.view(bool)).reshape(tuple(shape))
