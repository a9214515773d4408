"""Remove old checkpoints so that their space is really freed."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import psutil

_GOOGLE_DRIVE = "fuse.drive"  # The type of Colab's mount.


def discard(path: Path) -> None:
    """Remove a file or a folder. If a reader on Windows blocks that, the next call tries again.

    Google Drive moves a removed file to its bin, where it still fills the quota, so there it is
    emptied first. Elsewhere that would only crash a reader that has mapped the file.
    """
    if not path.exists():
        return
    if _is_on_google_drive(path):
        for file in path.iterdir() if path.is_dir() else [path]:
            with suppress(OSError):
                os.truncate(file, 0)
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def _is_on_google_drive(path: Path) -> bool:
    mounts = psutil.disk_partitions(all=True) if psutil.LINUX else []
    drives = (mount.mountpoint for mount in mounts if mount.fstype == _GOOGLE_DRIVE)
    return any(path.resolve().is_relative_to(drive) for drive in drives)
