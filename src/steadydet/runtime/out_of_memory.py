"""Recognise running out of memory."""

import gc
import sys
from collections.abc import Callable
from typing import TypeVar

import torch

from steadydet.core.sizes import MIB

GPU, RAM, PINNED, PAGE_FILE = "GPU memory", "RAM", "pinned memory", "the page file (commit limit)"
Result = TypeVar("Result")
_ROOM_FOR_A_HANDLE = 256 * MIB
_SIGNS = (
    (PAGE_FILE, ("paging file is too small", "winerror 1455", "error 1455")),
    # `load_state_dict` wraps any error in its own, and so also an `Exhausted`.
    (RAM, ("host_allocation_failed", "ran out of ram")),
    (GPU, ("cusolver_status_alloc_failed", "cufft_alloc_failed", "cuda failure 2 'out of memory'")),
    (GPU, ("kiogpucommandbuffercallbackerroroutofmemory",)),
    (GPU, ("cuda out of memory", "cuda error: out of memory", "mps backend out of memory")),
    (GPU, ("cublas_status_alloc_failed", "cudnn_status_alloc_failed", "allocation_failed")),
    (GPU, ("cuda_error_out_of_memory", "cuda driver error: out of memory")),
    (GPU, ("unable to find a valid cudnn algorithm", "unable to find an engine")),
    (RAM, ("can't allocate memory", "cannot allocate memory", "not enough memory", "bad_alloc")),
    (RAM, ("bad allocation", "could not create a primitive\n")),
)


class Exhausted(Exception):
    """Replaces an out-of-memory error, whose traceback would keep the tensors alive."""

    def __init__(self, memory: str) -> None:
        super().__init__(f"ran out of {memory}")
        self.memory = memory


def exhausted_memory(error: BaseException) -> str | None:
    """Which memory ran out, or None if this error is about something else."""
    text = str(error).lower() + "\n"
    memory = next((kind for kind, signs in _SIGNS if any(sign in text for sign in signs)), None)
    if memory is None and isinstance(error, torch.OutOfMemoryError | MemoryError):
        memory = RAM if isinstance(error, MemoryError) else GPU
    if memory is None and "_status_not_initialized" in text and _gpu_is_full():
        memory = GPU  # cuBLAS and cuDNN report a full GPU and a broken installation alike.
    # Windows refuses an allocation when commit runs out, however much RAM is free.
    return PAGE_FILE if memory == RAM and sys.platform == "win32" else memory


def _gpu_is_full() -> bool:
    return torch.cuda.is_available() and torch.cuda.mem_get_info()[0] < _ROOM_FOR_A_HANDLE


def attempt(work: Callable[[], Result]) -> Result:
    """Run `work`, turning any out-of-memory error into `Exhausted`."""
    try:
        return work()
    except Exhausted as error:
        memory: str | None = error.memory
    except (RuntimeError, MemoryError, OSError) as error:
        if (memory := exhausted_memory(error)) is None:
            raise
    assert memory is not None
    gc.collect()  # Reference cycles between frames can still hold the failed work's tensors.
    raise Exhausted(memory)
