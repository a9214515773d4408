"""Tune glibc's heap, so that a run's memory use is predictable. Other allocators are left alone."""

import ctypes
import functools
import os
import sys
from typing import Any

from steadydet.core.host_settings import is_dedicated, set_for_good
from steadydet.core.sizes import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_NEVER = 2**31 - 1


def use_huge_pages() -> None:
    """Win back part of the time that fresh pages cost. torch reads this at its first allocation."""
    if can_keep_freed():
        set_for_good("THP_MEM_ALLOC_ENABLE", "1")


def make_allocation_predictable() -> None:
    """Give each large tensor separate pages, so that a step's peak is the same every time.

    By default glibc moves ever larger blocks into its heap, where gaps add a tenth or more to the
    peak, differently in each step.
    """
    keep_freed(False)


def restore_allocation() -> None:
    """glibc cannot report its thresholds, so set those that its own tuning ends at."""
    if (mallopt := _glibc("mallopt")) and not is_dedicated():
        mallopt(_M_MMAP_THRESHOLD, int(os.environ.get("MALLOC_MMAP_THRESHOLD_") or 32 * MIB))
        mallopt(_M_TRIM_THRESHOLD, int(os.environ.get("MALLOC_TRIM_THRESHOLD_") or 64 * MIB))


def can_keep_freed() -> bool:
    return _glibc("mallopt") is not None


def keep_freed(keep: bool) -> None:
    """Reuse freed tensors' pages instead of asking for fresh ones. Faster, but it leaves gaps."""
    if mallopt := _glibc("mallopt"):
        mallopt(_M_MMAP_THRESHOLD, 32 * MIB if keep else 2 * MIB)  # 32 MiB is glibc's maximum.
        mallopt(_M_TRIM_THRESHOLD, _NEVER if keep else 32 * MIB)


def shrink_kernel_caches() -> None:
    """Shrink oneDNN's two kernel caches, for a run that changes its scale every batch.

    Such a run seldom reuses a kernel, and the default 1,024 entries hold over 100 MiB. Evaluation's
    kernels still fit. Call this early: oneDNN reads the sizes at the first convolution.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        set_for_good(name, "128")


def release_free_memory() -> None:
    """Return freed blocks to the system. glibc would keep them, and the run would seem to leak."""
    if trim := _glibc("malloc_trim"):
        trim(0)


@functools.cache
def _glibc(name: str) -> Any:
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
