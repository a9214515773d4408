"""The GPU budget: the user's, or a safe share of what a process can really hold.

Windows' display driver model, which WSL2 also goes through, does not refuse an allocation that
the GPU has no room for: it moves memory into RAM, and steps crawl. It also backs each allocation
with committed memory, so the commit limit can end a run while the GPU is half empty.
"""

import os
import sys
from typing import NamedTuple

from steadydet.core.sizes import GIB, format_bytes
from steadydet.memory.machine import commit_limit

_DEFAULT_SHARE = 0.95
_DEFAULT_SHARE_WHERE_IT_SPILLS = 0.85
_HOST_COMMIT_BYTES = 2 * GIB  # For the loader, and for CUDA's libraries as they load.
_LOW_COMMIT_BYTES = GIB
_WSL_GPU = "/dev/dxg"


class GpuBudget(NamedTuple):
    bytes: int
    note: str = ""  # Tells the user why the budget was lowered, or why it may be too high.
    set_by_commit: bool = False


def spills_into_ram() -> bool:
    return sys.platform == "win32" or os.path.exists(_WSL_GPU)


def gpu_budget(
    requested: int | None, gpu: int, *, held: int, free: int, device_free: int | None, ranks: int
) -> GpuBudget:
    """Choose the budget of one rank. The `ranks` of a machine share its commit limit.

    `held` is what this process already has on the GPU. `free` is CUDA's figure, and `device_free`
    is NVML's.
    """
    spills = spills_into_ram()
    # CUDA's figure may include memory that the driver could move into RAM.
    if spills and device_free is not None:
        free = min(free, device_free)
    reachable = held + free
    safe = int(reachable * (_DEFAULT_SHARE_WHERE_IT_SPILLS if spills else _DEFAULT_SHARE))
    budget = GpuBudget(requested or safe)
    if budget.bytes > reachable:
        note = f"--vram is more than GPU {gpu} has free, so the budget is {format_bytes(safe)}."
        budget = GpuBudget(safe, note)
    elif spills and budget.bytes > safe:
        note = (
            f"--vram is close to all that GPU {gpu} has free, where Windows may move GPU memory "
            f"into RAM. If steps are slow, lower it to {format_bytes(safe)}."
        )
        budget = GpuBudget(budget.bytes, note)
    if commit := commit_limit():
        rank_commit = commit.free // ranks
        backed = held + rank_commit - min(_HOST_COMMIT_BYTES, rank_commit // 2)
        # The user's budget stands, because a page file that Windows manages can grow.
        if backed < budget.bytes == requested:
            note = (
                f"--vram is more than the {format_bytes(backed)} that the {commit.name} can back "
                "now. Unless the page file grows, GPU memory will run out early."
            )
            return GpuBudget(budget.bytes, note, True)
        if backed < budget.bytes:
            note = f"The budget of GPU {gpu} is {format_bytes(backed)}, of the "
            return GpuBudget(backed, f"{note}{format_bytes(reachable)} that it has free.", True)
    return budget


def commit_advice(sets_the_budget: bool) -> str:
    """A sentence to append where GPU memory ran out, if the commit limit may be the cause."""
    commit = commit_limit()
    if not commit or not (sets_the_budget or commit.free < _LOW_COMMIT_BYTES):
        return ""
    return (
        f" On Windows, GPU memory also counts against the {commit.name}, of which "
        f"{format_bytes(commit.free)} is left. Close other programs, or enlarge the page file."
    )
