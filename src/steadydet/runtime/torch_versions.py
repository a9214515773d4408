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
    """Tell the allocator that a failed graph capture is over.

    In torch 2.11 and 2.12 it would otherwise never free an upload or its cache again. Later
    versions end the capture themselves, and raise the error that is ignored here.
    """
    if torch.cuda.is_initialized():
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(index, pool)
