"""How much RAM a run can really have: container limits, the Windows commit limit, free RAM."""

import ctypes
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from steadydet.core.cores import cgroup_folders

_CGROUP_FILES = {
    # By cgroup version: the limit's file, and the statistics of memory that cannot be dropped.
    1: ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
    2: ("memory.max", ("anon", "shmem")),
}


class Limit(NamedTuple):
    name: str
    total: int
    free: int  # The bytes that any process can still take.


def ram_limits() -> list[Limit]:
    memory = psutil.virtual_memory()
    limits = [Limit("free RAM", memory.total, memory.available)]
    if commit := commit_limit():
        limits.append(commit)
    if sys.platform == "linux":
        limits += [limit for limit in cgroup_limits(Path("/")) if limit.total < memory.total]
    return limits


def tightest_limit() -> Limit:
    return min(ram_limits(), key=lambda limit: limit.free)


def cgroup_limits(root: Path) -> Iterator[Limit]:
    """Yield the limit of this process's control group, and of each group above it."""
    for version, folder in cgroup_folders(root, "memory"):
        limit_file, held_names = _CGROUP_FILES[version]
        try:
            total = int((folder / limit_file).read_text())
        except (OSError, ValueError):  # "max" means no limit.
            continue
        try:
            stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            held = sum(int(stats.get(name, 0)) for name in held_names)
        except (OSError, ValueError):
            held = 0
        yield Limit("container limit", total, max(total - held, 0))


class _MemoryStatus(ctypes.Structure):
    """Windows' MEMORYSTATUSEX. Its "page file" fields are the commit limit."""

    _fields_ = (
        ("length", ctypes.c_uint32),
        ("load", ctypes.c_uint32),
        ("total_physical", ctypes.c_uint64),
        ("free_physical", ctypes.c_uint64),
        ("total_commit", ctypes.c_uint64),
        ("free_commit", ctypes.c_uint64),
        ("address_space", ctypes.c_uint64 * 3),
    )


def commit_limit() -> Limit | None:
    """Windows refuses allocations past RAM plus the page file. Other systems give None."""
    if sys.platform == "win32":
        status = _MemoryStatus(length=ctypes.sizeof(_MemoryStatus))
        ctypes.windll.kernel32.GlobalMemoryStatusEx(ctypes.byref(status))
        return Limit("page file (commit limit)", status.total_commit, status.free_commit)
    return None
