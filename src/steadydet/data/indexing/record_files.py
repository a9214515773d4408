"""Give each record file a plain local form, and a digest of its content."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from filelock import FileLock

from steadydet.core.errors import InputError
from steadydet.core.files import whole_file, whole_path
from steadydet.core.reporter import NotesTo, Reporter
from steadydet.core.sizes import MIB, format_bytes
from steadydet.data.indexing.cache import file_digest
from steadydet.formats.remote import Location, read_head, reading
from steadydet.formats.tensorflow.tfrecord import SNIFF_BYTES, inflating, is_compressed, read_frames

_HASH_WHOLE_BELOW_BYTES = 64 * MIB  # Of all the files together.
_ANNOUNCE_ABOVE_BYTES = 16 * MIB


class RecordFile(NamedTuple):
    origin: Location  # What the user named.
    path: Path  # That file, or its copy in the cache.
    digest: str
    status: tuple[int, ...]  # When the digest was taken.


def file_status(path: Path) -> tuple[int, ...]:
    with reading(path):
        status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def local_copy(file: Location, folder: Path, reporter: Reporter) -> Path:
    if isinstance(file, Path):
        return file.absolute()
    size, stamp = file.version()

    def download(target: IO[bytes]) -> None:
        if (size or 0) > _ANNOUNCE_ABOVE_BYTES:
            reporter.note(
                f"Copying {file} ({format_bytes(size or 0)}) into the cache. This happens once."
            )
        for chunk in file.chunks():
            target.write(chunk)
            reporter.progress(f"Copying {file}: {format_bytes(target.tell())}")
        if size is not None and target.tell() < size:
            raise InputError(
                f"{file}: only {target.tell():,} of its {size:,} bytes came. Repeat the command."
            )

    return _made_once(folder / f"copy-{_key(file.text, size, stamp)}", download)


def plain_files(
    origins: Sequence[Location], folder: Path, reporter: Reporter
) -> Iterator[RecordFile]:
    """One at a time, so that a shard is still in the system's cache when it is indexed."""
    paths: list[Path] = []
    for origin in origins:
        # A line for each of a thousand shards would bury the rest.
        paths.append(
            local_copy(origin, folder, NotesTo(reporter.progress, reporter) if paths else reporter)
        )
    is_small = sum(file_status(path)[0] for path in paths) < _HASH_WHOLE_BELOW_BYTES
    for origin, path in zip(origins, paths, strict=True):
        file = _identified(origin, path, folder, reporter, remember=not is_small)
        if is_compressed(read_head(path, SNIFF_BYTES)):
            inflated = _inflated(file, folder, reporter)
            file = _identified(origin, inflated, folder, reporter, remember=True)
        yield file


def _identified(
    origin: Location, path: Path, folder: Path, reporter: Reporter, *, remember: bool
) -> RecordFile:
    """A remembered digest holds while the file keeps its place, size and times."""
    status = file_status(path)
    note = folder / f"digest-{_key(str(path.resolve()), status)}.txt"
    with suppress(OSError, ValueError):
        if remember and len(known := bytes.fromhex(note.read_text())) == 32:
            return RecordFile(origin, path, known.hex(), status)

    def show(count: int) -> None:
        if remember:
            reporter.progress(f"Reading {origin}: {count / max(status[0], 1):.0%}")

    with reading(origin):
        digest = file_digest(path, show)
    if remember:
        with suppress(OSError), whole_file(note) as text:  # Without it, we only hash again.
            text.write(digest)
    return RecordFile(origin, path, digest, status)


def _inflated(file: RecordFile, folder: Path, reporter: Reporter) -> Path:
    def inflate(target: IO[bytes]) -> None:
        with reading(file.origin):
            packed = file.path.open("rb")
        with packed:
            origin = f"{file.origin} (once inflated)"
            for _ in read_frames(inflating(packed), origin, copy=target.write):
                reporter.progress(f"Inflating {file.origin}: {packed.tell() / file.status[0]:.0%}")
        require_unchanged(file)

    return _made_once(folder / f"inflated-{file.digest[:24]}", inflate)


def require_unchanged(file: RecordFile) -> None:
    if file_status(file.path) != file.status:
        raise InputError(
            f"{file.origin} changed while it was being read. "
            "Repeat the command once it is fully written."
        )


def _made_once(path: Path, write: Callable[[IO[bytes]], None]) -> Path:
    """The file's size is kept beside it, so that a damaged one is made again."""
    # An earlier release could cut a last byte off on Windows, and its notes vouch for such files.
    note = path.with_suffix(".bytes" if sys.platform == "win32" else ".size")

    def is_whole() -> bool:
        try:
            return path.stat().st_size == int(note.read_text())
        except (OSError, ValueError):
            return False

    if is_whole():
        return path
    with FileLock(path.with_suffix(".lock")):
        if not is_whole():  # Another process may have made it while we waited.
            with whole_path(path, f"{path.stem}.partial") as partial, partial.open("wb") as file:
                write(file)
            with whole_file(note) as text:
                text.write(str(path.stat().st_size))
    return path


def _key(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
