"""Keeps freed tensor memory in the process."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel, for the rest of the process.

    Otherwise every step maps its activations afresh, and faulting those pages in can cost as much
    as the convolutions. No result changes. glibc cannot report the earlier settings, so this cannot be undone:
    only a command, which owns its process, may call it.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
