"""Write files so that they appear whole or not at all: write, sync, rename."""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO, TypeVar

from steadydet.core.errors import InputError, SteadydetError, explained, first_line, reading
from steadydet.core.windows_paths import length_advice

Result = TypeVar("Result")
_PATIENCE_SECONDS, _RETRY_SECONDS = 10.0, 0.05
# A folder gets a shorter wait: it can be copied instead, and a closing console allows only 5 s.
_FOLDER_PATIENCE_SHARE = 0.1


class FileInUseError(PermissionError):
    """Another program has had the file open for longer than we wait."""


def _retry_if_in_use(
    path: Path, operation: Callable[[], Result], wait_share: float = 1.0
) -> Result:
    """On Windows, a virus scanner or a reader can block access to `path`, usually briefly."""
    deadline = time.monotonic() + wait_share * _PATIENCE_SECONDS
    while True:
        try:
            return operation()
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
        with _retry_if_in_use(path, lambda: path.open("r+b")) as file:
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
    """Windows cannot rename a folder with an open file, so then it is copied and `source` stays."""
    is_folder = source.is_dir()
    wait_share = _FOLDER_PATIENCE_SHARE if is_folder else 1.0
    try:
        _retry_if_in_use(target, lambda: source.replace(target), wait_share)
    except FileInUseError:
        if not is_folder:
            raise
        _copy_folder(source, target)
    sync(target.parent)


def remove(path: Path) -> None:
    _retry_if_in_use(path, lambda: path.unlink(missing_ok=True))


def _copy_folder(source: Path, target: Path) -> None:
    """A failed copy leaves nothing. Each file is synced before another program can open it."""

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

    A sole writer may give a fixed `partial_name`, to overwrite the leftover of a killed process.
    `durable=False` skips the sync, which can wait long behind other writes.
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
    with reading(path):
        return parse_versioned_json(_retry_if_in_use(path, path.read_bytes), path, version)


def parse_versioned_json(text: str | bytes, origin: Path, version: int) -> dict[str, Any]:
    """Parse JSON that steadydet wrote. A format version above `version` is refused."""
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
    """Tests the lock by briefly acquiring it, so other callers need a short timeout."""
    from filelock import FileLock, Timeout  # Imported late, to keep asyncio out of workers.

    try:
        with FileLock(lock, blocking=False):
            return False
    except OSError as error:  # A lock in a read-only folder cannot be tested, and counts as free.
        return isinstance(error, Timeout)


def make_folder(path: Path, option: str, inner_length: int = 0) -> None:
    """Refuses a folder so deep that Windows has no room for `inner_length` more characters."""
    if advice := length_advice(path, inner_length):
        raise InputError(f"{path}: this folder is too deep for {option}.{advice}")
    with explained(path, "cannot make this folder", f"Choose another with {option}."):
        path.mkdir(parents=True, exist_ok=True)


def unwritable_folder(folder: Path, error: OSError) -> SteadydetError:
    """The error to raise after a failed write in the folder that --out names."""
    return SteadydetError(
        f"Cannot write in {folder} ({error.strerror or first_line(error)}). "
        f"{write_fix(error)}, or choose another --out."
    )
