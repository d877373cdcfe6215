"""The arithmetic that every run uses."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def strict_fp32(threads: int) -> Iterator[None]:
    """Strict fp32, which cuDNN's default of TF32 is not, on the run's own number of threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    try:
        yield
    finally:
        torch.set_num_threads(before)
