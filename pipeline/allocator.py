"""Keeps the memory that one step or block frees for the next, as PyTorch does on a GPU."""

import ctypes
import os
import platform

# From glibc's malloc.h.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_MIB = 2**20


def keep_freed_memory() -> None:
    """glibc hands it back to the system, and every page then costs a fault when it is used again.

    Pieces of 32 MiB or more are still handed back. A user's own `MALLOC_` settings win.
    """
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, 32 * _MIB)
    mallopt(_TRIM_THRESHOLD, 1024 * _MIB)
    mallopt(_TOP_PAD, 64 * _MIB)  # the size of a thread's heaps, so that empty ones stay too
