"""Keep glibc's heap from hiding what a run needs. Other allocators are left alone."""

import ctypes
import functools
import os
import sys
from typing import Any

from steadydet.core.sizes import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_NEVER = 2**31 - 1


def make_allocation_predictable() -> None:
    """Give each large tensor pages of its own, so that a step's peak is the same every time.

    By default glibc moves ever larger blocks into its heap, where gaps add a tenth or more to the
    peak, differently in each step. Huge pages win back part of the time that fresh pages cost;
    torch reads that switch at its first allocation.
    """
    if can_keep_freed():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        keep_freed(False)


def can_keep_freed() -> bool:
    return _glibc("mallopt") is not None


def keep_freed(keep: bool) -> None:
    """Reuse freed tensors' pages rather than ask for fresh ones: faster, but with gaps."""
    if mallopt := _glibc("mallopt"):
        mallopt(_M_MMAP_THRESHOLD, 32 * MIB if keep else 2 * MIB)  # glibc allows no more.
        mallopt(_M_TRIM_THRESHOLD, _NEVER if keep else 32 * MIB)


def shrink_kernel_caches() -> None:
    """For a run that changes its scale every batch. oneDNN's two caches of 1,024 kernels then
    seldom hit, and hold over 100 MiB. An evaluation's kernels still fit in the smaller ones.

    They read their sizes at the process's first convolution.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")


def release_free_memory() -> None:
    """glibc keeps freed blocks, and as they scatter over the heap a run seems to leak."""
    if trim := _glibc("malloc_trim"):
        trim(0)


@functools.cache
def _glibc(name: str) -> Any:
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
