"""Measure the memory that the kernel cannot drop from a process: anonymous, shared and pinned."""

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
        # Elsewhere, use the resident size. It also counts libraries, so it errs on the safe side.
        return process.memory_info().rss
    except (OSError, psutil.Error):  # The process has just ended.
        return 0


def children() -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return psutil.Process().children(recursive=True)
    return []


def held_bytes() -> int:
    """The bytes that this process and all its descendants hold."""
    return sum(map(process_bytes, [psutil.Process(), *children()]))
