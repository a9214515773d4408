"""Make each record file local and uncompressed, and take a digest of its content."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from steadydet.core.errors import InputError, reading
from steadydet.core.files import whole_file, whole_path
from steadydet.core.reporter import NotesTo, Reporter
from steadydet.core.sizes import format_bytes
from steadydet.data.indexing.cache import (
    ANNOUNCE_ABOVE_BYTES,
    HASH_WHOLE_BELOW_BYTES,
    cache_key,
    file_digest,
    file_status,
    made_once,
)
from steadydet.formats.remote import Location, read_head
from steadydet.formats.tensorflow.tfrecord import SNIFF_BYTES, inflating, is_compressed, read_frames


class RecordFile(NamedTuple):
    origin: Location  # What the user named.
    path: Path  # The same file, or its copy in the cache.
    digest: str
    status: tuple[int, ...]  # The file's size and times when the digest was taken.


def local_copy(file: Location, folder: Path, reporter: Reporter) -> Path:
    if isinstance(file, Path):
        return file.absolute()
    size, stamp = file.version()

    def download(target: IO[bytes]) -> None:
        if (size or 0) > ANNOUNCE_ABOVE_BYTES:
            reporter.note(
                f"Copying {file} ({format_bytes(size or 0)}) into the cache. This happens once."
            )
        for chunk in file.chunks():
            target.write(chunk)
            reporter.progress(f"Copying {file}: {format_bytes(target.tell())}")
        if size is not None and target.tell() < size:
            raise InputError(
                f"{file}: only {target.tell():,} of its {size:,} bytes arrived. Repeat the command."
            )

    return _cached_file(folder / f"copy-{cache_key(file.text, size, stamp)}", download)


def plain_files(
    origins: Sequence[Location], folder: Path, reporter: Reporter
) -> Iterator[RecordFile]:
    """Yields files one at a time, so that each is still in the page cache when it is indexed."""
    paths: list[Path] = []
    for origin in origins:
        # Only the first copy is announced, since a thousand such notes would bury the others.
        shard_reporter = NotesTo(reporter.progress, reporter) if paths else reporter
        paths.append(local_copy(origin, folder, shard_reporter))
    is_small = sum(file_status(path)[0] for path in paths) < HASH_WHOLE_BELOW_BYTES
    for origin, path in zip(origins, paths, strict=True):
        file = _with_digest(origin, path, folder, reporter, remember=not is_small)
        if is_compressed(read_head(path, SNIFF_BYTES)):
            inflated = _inflated(file, folder, reporter)
            file = _with_digest(origin, inflated, folder, reporter, remember=True)
        yield file


def _with_digest(
    origin: Location, path: Path, folder: Path, reporter: Reporter, *, remember: bool
) -> RecordFile:
    """With `remember`, the digest is cached for as long as the path, size and times stay."""
    status = file_status(path)
    digest_file = folder / f"digest-{cache_key(str(path.resolve()), status)}.txt"
    with suppress(OSError, ValueError):
        if remember and len(known := bytes.fromhex(digest_file.read_text())) == 32:
            return RecordFile(origin, path, known.hex(), status)

    def show(count: int) -> None:
        if remember:
            reporter.progress(f"Reading {origin}: {count / max(status[0], 1):.0%}")

    with reading(origin):
        digest = file_digest(path, show)
    if remember:
        with suppress(OSError), whole_file(digest_file) as text:  # A failure costs a new hash.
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

    return _cached_file(folder / f"inflated-{file.digest[:24]}", inflate)


def require_unchanged(file: RecordFile) -> None:
    if file_status(file.path) != file.status:
        raise InputError(
            f"{file.origin} changed while it was being read. "
            "Repeat the command once it is fully written."
        )


def _cached_file(path: Path, write: Callable[[IO[bytes]], None]) -> Path:
    """The file's size is stored beside it, so that a damaged file is noticed and made again."""
    # On Windows an earlier release could cut off a last byte, so its ".size" files are not trusted.
    size_file = path.with_suffix(".bytes" if sys.platform == "win32" else ".size")

    def is_whole(path: Path) -> bool:
        try:
            return path.stat().st_size == int(size_file.read_text())
        except (OSError, ValueError):
            return False

    def make(path: Path) -> None:
        with whole_path(path, f"{path.stem}.partial") as partial, partial.open("wb") as file:
            write(file)
        with whole_file(size_file) as text:
            text.write(str(path.stat().st_size))

    made_once(path, is_whole, make)
    return path
