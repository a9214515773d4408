"""The memory that we hold and the kernel cannot drop: anonymous, shared and pinned."""

import contextlib
import sys
from pathlib import Path

import psutil


def process_bytes(process: psutil.Process) -> int:
    try:
        if sys.platform == "linux":
            lines = Path(f"/proc/{process.pid}/status").read_bytes().splitlines()
            counted = [line for line in lines if line.startswith((b"RssAnon:", b"RssShmem:"))]
            if counted:
                return sum(int(line.split()[1]) for line in counted) * 1024
        # Elsewhere the resident size, which also counts libraries, errs on the safe side.
        return process.memory_info().rss
    except (OSError, psutil.Error):  # It has just ended.
        return 0


def children() -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return psutil.Process().children(recursive=True)
    return []


def held_bytes() -> int:
    """Over this process and all its descendants."""
    return sum(map(process_bytes, [psutil.Process(), *children()]))
