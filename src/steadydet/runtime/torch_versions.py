"""Calls that differ between the versions of torch that steadydet supports."""

from contextlib import suppress
from typing import Any

import torch


def empty_pinned_cache() -> None:
    """Give back the pinned RAM that CUDA's host allocator keeps for reuse."""
    if hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache()
    else:  # torch 2.11 has only the private call.
        torch._C._host_emptyCache()


def end_failed_capture(index: int, pool: Any) -> None:
    """After a failed graph capture, the allocator of torch 2.11 and 2.12 thinks that it goes on.

    It would then never free an upload, or its cache. Later versions have ended it, and raise here.
    """
    if torch.cuda.is_initialized():
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(index, pool)
