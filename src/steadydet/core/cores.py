"""The cores that this process may use, and the control groups that limit it."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """The number of physical cores, capped by CPU affinity and by a container's quota."""
    import psutil  # Imported late: loader workers import this module but never count cores.

    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform == "linux":
        cores = min(cores, len(os.sched_getaffinity(0)))
    for version, folder in cgroup_folders(root, "cpu"):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        try:
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            cores = min(cores, max(round(quota / period), 1))
    return cores


def cgroup_folders(root: Path, controller: str) -> Iterator[tuple[int, Path]]:
    """Each folder that may hold a limit on this process, with its cgroup version."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        # Inside a container the mount is often the group itself, so every ancestor is tried.
        path = PurePosixPath(group.lstrip("/"))
        for part in (path, *path.parents):
            yield (1 if controllers else 2), mount / part
