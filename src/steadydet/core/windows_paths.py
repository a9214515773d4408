"""Paths that Windows refuses, and what to tell the user about them."""

import os
import re
import sys

DEVICE_NAME = re.compile(r"(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\.|$)", re.I)
_FORBIDDEN = re.compile(r'[<>:"|?*]')
_LONGEST_PATH = 259  # MAX_PATH, without the closing null.
_UNLIMITED_PREFIX = "\\\\?\\"


def limits_length() -> bool:
    """True on Windows, unless an administrator has turned long paths on."""
    if sys.platform == "win32":
        import winreg

        settings = r"SYSTEM\CurrentControlSet\Control\FileSystem"
        try:
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, settings) as key:
                return not winreg.QueryValueEx(key, "LongPathsEnabled")[0]
        except OSError:
            return True
    return False


def length_advice(path: object, inner_length: int = 0) -> str:
    """A sentence to append to a message, or nothing if the path is short enough.

    `inner_length` is the length of the longest path to be made inside `path`. Without this advice,
    the user would see only "not found", which is how Windows reports a path that is too long.
    """
    if not isinstance(path, str | os.PathLike) or not limits_length():
        return ""
    absolute = os.path.abspath(path)
    if len(absolute) + inner_length <= _LONGEST_PATH or absolute.startswith(_UNLIMITED_PREFIX):
        return ""
    subject = "Paths in this folder reach" if inner_length else "The path has"
    length = len(absolute) + inner_length
    return (
        f" {subject} {length} characters, and Windows allows {_LONGEST_PATH}. "
        "Use a shorter folder, or turn on LongPathsEnabled as docs/windows.md shows."
    )


def not_a_device(name: str) -> str:
    """Prefix a name such as `aux`, which Windows takes for a device and not a file."""
    return f"_{name}" if sys.platform == "win32" and DEVICE_NAME.match(name) else name


def name_advice(name: str) -> str:
    """A sentence to append to a message, or nothing if this system allows the file name."""
    if sys.platform == "win32" and (DEVICE_NAME.match(name) or _FORBIDDEN.search(name)):
        return f" Windows may allow no file named {name}: rename it, also in the labels."
    return ""
