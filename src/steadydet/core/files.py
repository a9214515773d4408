"""Files that appear whole: write, sync, rename."""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO, TypeVar

from steadydet.core.errors import InputError
from steadydet.core.windows_paths import length_advice

Result = TypeVar("Result")
_PATIENCE_SECONDS, _RETRY_SECONDS = 10.0, 0.05
_FOLDER_PATIENCE_SHARE = 0.1  # A folder can be copied instead, and a closing console allows 5 s.


class FileInUseError(PermissionError):
    """Another program has had the file open for longer than we wait."""


def _patiently(path: Path, work: Callable[[], Result], share: float = 1.0) -> Result:
    """On Windows a virus scanner or a reader that has `path` open blocks `work`, mostly briefly."""
    deadline = time.monotonic() + share * _PATIENCE_SECONDS
    while True:
        try:
            return work()
        except PermissionError as error:
            if sys.platform != "win32":
                raise
            if time.monotonic() >= deadline:
                cause = f"{path.name} is open in another program, or protected"
                raise FileInUseError(error.errno, cause, str(path)) from error
        time.sleep(_RETRY_SECONDS)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    if not path.is_dir():
        # Binary mode: opening in text mode makes Microsoft's C runtime remove a last byte of 0x1A.
        with _patiently(path, lambda: path.open("r+b")) as file:
            os.fsync(file.fileno())
    elif sys.platform != "win32":  # Windows cannot open a folder, and journals renames itself.
        descriptor = os.open(path, os.O_RDONLY)
        with suppress(OSError):  # Some network file systems refuse to sync a folder.
            os.fsync(descriptor)
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for parent, _, names in os.walk(folder):
        for name in (*names, "."):
            sync(Path(parent, name))


def rename(source: Path, target: Path) -> None:
    """Windows renames no folder that has an open file. Such a one is copied, and left behind."""
    is_folder = source.is_dir()
    share = _FOLDER_PATIENCE_SHARE if is_folder else 1.0
    try:
        _patiently(target, lambda: source.replace(target), share)
    except FileInUseError:
        if not is_folder:
            raise
        _copy_folder(source, target)
    sync(target.parent)


def remove(path: Path) -> None:
    _patiently(path, lambda: path.unlink(missing_ok=True))


def _copy_folder(source: Path, target: Path) -> None:
    """All of it or nothing. Each copy is synced before another program can open it."""

    def copy_file(original: str, copy: str) -> None:
        with Path(original).open("rb") as reader, Path(copy).open("wb") as writer:
            shutil.copyfileobj(reader, writer)
            writer.flush()
            os.fsync(writer.fileno())

    try:
        shutil.copytree(source, target, copy_function=copy_file, dirs_exist_ok=True)
    except BaseException:
        shutil.rmtree(target, ignore_errors=True)
        raise


def write_fix(error: BaseException) -> str:
    """The words that start the advice after a failed write."""
    return "Close that program" if isinstance(error, FileInUseError) else "Make room"


@contextmanager
def whole_path(path: Path, partial_name: str = "", *, durable: bool = True) -> Iterator[Path]:
    """Yields a temporary path to write, which replaces `path` if the block succeeds.

    A sole writer may give a fixed `partial_name`, so that it overwrites what a kill left behind.
    A file that is not `durable` skips the sync, which can wait long behind other writes.
    """
    partial = path.with_name(partial_name or f"{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        if durable:
            sync(partial)
            rename(partial, path)
        else:
            partial.replace(path)
    finally:
        with suppress(OSError):  # A failure to tidy up must not hide the first error.
            partial.unlink(missing_ok=True)


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder to fill, which replaces `path`. The caller must be the only writer."""
    partial = path.with_suffix(".partial")
    for leftover in (partial, path):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        partial.mkdir(parents=True, exist_ok=True)
        yield partial
        try:
            sync_tree(partial)
        except FileInUseError:  # A virus scanner may let us read a file but not write it.
            _copy_folder(partial, path)
        else:
            rename(partial, path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def whole_file(path: Path) -> Iterator[TextIO]:
    """Like `whole_path`, but yields an open text file."""
    with whole_path(path) as partial, partial.open("w", encoding="utf-8", newline="\n") as file:
        yield file


def write_json(path: Path, value: object) -> None:
    with whole_file(path) as file:
        json.dump(value, file, indent=2)
        file.write("\n")


def read_versioned_json(path: Path, version: int) -> dict[str, Any]:
    try:
        return parse_versioned_json(_patiently(path, path.read_bytes), path, version)
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({error.strerror}).") from error


def parse_versioned_json(text: str | bytes, origin: Path, version: int) -> dict[str, Any]:
    """Parse one of our own stored objects, refusing those of a later release."""
    try:
        stored = json.loads(text)
        newer = stored["version"] > version
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{origin} is damaged ({error}). Restore it from a copy.") from error
    if newer:
        raise InputError(
            f"{origin} has format version {stored['version']}, and this steadydet reads up to "
            f"{version}. Upgrade steadydet."
        )
    return stored


def is_held(lock: Path) -> bool:
    """It is taken for a moment to find out, so whoever wants it should wait that long."""
    from filelock import FileLock, Timeout  # It brings asyncio, which workers can do without.

    try:
        with FileLock(lock, blocking=False):
            return False
    except OSError as error:  # In a read-only folder there is no telling.
        return isinstance(error, Timeout)


def make_folder(path: Path, option: str, inner_length: int = 0) -> None:
    """`inner_length` is that of the longest path inside it, so that no later write fails on it."""
    if advice := length_advice(path, inner_length):
        raise InputError(f"{path}: this folder is too deep for {option}.{advice}")
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{path}: cannot make this folder ({error.strerror}). Choose another with {option}."
        ) from error
