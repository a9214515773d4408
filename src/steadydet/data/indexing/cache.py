"""Build a label file's store once, and find it again by the file's fingerprint."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from steadydet.core.errors import InputError
from steadydet.core.files import make_folder, whole_folder
from steadydet.core.problems import Problems
from steadydet.core.reporter import Reporter
from steadydet.core.sizes import MIB, format_bytes
from steadydet.data.indexing.store_builder import StoreBuilder
from steadydet.data.store import STORE_VERSION, Store
from steadydet.formats.readers.coco import read_coco
from steadydet.formats.records import ObjectRecord
from steadydet.formats.remote import reading

_ANNOUNCE_ABOVE_BYTES = 16 * MIB
_HASH_WHOLE_BELOW_BYTES = 64 * MIB
_INNER_LENGTH = 104  # Of the longest path in the cache, which is in a store.


def cache_folder(chosen: Path | None) -> Path:
    folder = chosen or Path(os.environ.get("STEADYDET_CACHE") or user_cache_path("steadydet"))
    folder = Path(os.path.expanduser(folder))
    make_folder(folder, "--cache-dir", _INNER_LENGTH)
    return folder.absolute()


def open_store(
    source: Path, cache: Path, reporter: Reporter, *, crowds_are_objects: bool = False
) -> Store:
    with reading(source):
        digest, fingerprint = _identify(source)

    def build(folder: Path) -> None:
        if (size := source.stat().st_size) > _ANNOUNCE_ABOVE_BYTES:
            reporter.note(f"Indexing {source} ({format_bytes(size)}). This happens once.")
        problems = Problems()
        records = read_coco(source, problems)
        if crowds_are_objects:
            records = (
                r._replace(crowd=False) if isinstance(r, ObjectRecord) else r for r in records
            )
        StoreBuilder(folder, source, problems).build(records, digest or file_digest(source))

    return cached_store(cache, fingerprint[:24], crowds_are_objects, build)


def cached_store(
    cache: Path, key: str, crowds_are_objects: bool, build: Callable[[Path], None]
) -> Store:
    """`build` fills an empty folder. It is called only if the cache has no store of this key."""
    name = f"store-v{STORE_VERSION}-{key}{'-uncrowded' * crowds_are_objects}"
    folder, number = cache / name, 1
    while not (store := _reopen(folder) or _built(folder, build)):
        folder = cache / f"{name}-{(number := number + 1)}"
    return store


def _built(folder: Path, build: Callable[[Path], None]) -> Store | None:
    """None if a damaged store stays in the way, as on Windows while any process has it mapped."""
    with writing_to(folder.parent), FileLock(folder.with_suffix(".lock")):
        if store := _reopen(folder):  # Another process built it while we waited.
            return store
        shutil.rmtree(folder, ignore_errors=True)
        if folder.exists():
            return None
        with whole_folder(folder) as partial:
            build(partial)
    return Store(folder)


@contextmanager
def writing_to(cache: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{cache}: cannot write the label index here ({error.strerror}). "
            "Free some space, or choose another folder with --cache-dir."
        ) from error


def _identify(source: Path) -> tuple[str | None, str]:
    """The content's digest where that is cheap, and a key that changes with the content."""
    status = source.stat()
    if status.st_size < _HASH_WHOLE_BELOW_BYTES:
        digest = file_digest(source)
        return digest, digest
    facts = (str(source.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return None, hashlib.sha256(repr(facts).encode()).hexdigest()


def _reopen(folder: Path) -> Store | None:
    try:
        return Store(folder)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def file_digest(path: Path, on_read: Callable[[int], None] = lambda count: None) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(MIB):
            digest.update(chunk)
            on_read(file.tell())
    return digest.hexdigest()
