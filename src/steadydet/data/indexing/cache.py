"""The cache: build each store or file once, and find it again by its source's fingerprint."""

import hashlib
import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar

from filelock import FileLock
from platformdirs import user_cache_path

from steadydet.core.errors import explained, reading
from steadydet.core.files import make_folder, whole_folder
from steadydet.core.problems import Problems
from steadydet.core.reporter import Reporter
from steadydet.core.sizes import MIB, format_bytes
from steadydet.data.indexing.store_builder import StoreBuilder
from steadydet.data.pixels.embedded import ImageFile
from steadydet.data.pixels.image_copy import open_bytes
from steadydet.data.store import STORE_VERSION, Store
from steadydet.formats.readers.coco import read_coco
from steadydet.formats.records import ObjectRecord

Result = TypeVar("Result")
ANNOUNCE_ABOVE_BYTES = 16 * MIB
HASH_WHOLE_BELOW_BYTES = 64 * MIB  # A larger source is recognised by its path, size and times.
_INNER_LENGTH = 104  # The length of the longest path inside the cache.


def cache_folder(chosen: Path | None) -> Path:
    folder = chosen or Path(os.environ.get("STEADYDET_CACHE") or user_cache_path("steadydet"))
    folder = Path(os.path.expanduser(folder))
    make_folder(folder, "--cache-dir", _INNER_LENGTH)
    return folder.absolute()


def open_store(
    source: Path, cache: Path, reporter: Reporter, *, crowds_are_objects: bool = False
) -> Store:
    """The store of a COCO file."""
    size, *times = file_status(source)
    with reading(source):
        digest = file_digest(source) if size < HASH_WHOLE_BELOW_BYTES else None
        key = digest[:24] if digest else cache_key(str(source.resolve()), size, *times)

    def build(folder: Path) -> None:
        if size > ANNOUNCE_ABOVE_BYTES:
            reporter.note(f"Indexing {source} ({format_bytes(size)}). This happens once.")
        problems = Problems()
        records = read_coco(source, problems)
        if crowds_are_objects:
            records = (
                r._replace(crowd=False) if isinstance(r, ObjectRecord) else r for r in records
            )
        StoreBuilder(folder, source, problems).build(records, digest or file_digest(source))

    return cached_store(cache, key, crowds_are_objects, build)


def cached_store(
    cache: Path, key: str, crowds_are_objects: bool, build: Callable[[Path], None]
) -> Store:
    """`build` fills an empty folder. It is called only if the cache has no store of this key."""

    def rebuild(folder: Path) -> Store | None:
        shutil.rmtree(folder, ignore_errors=True)
        if folder.exists():  # Windows cannot remove a damaged store that a process has mapped.
            return None
        with whole_folder(folder) as partial:
            build(partial)
        return Store(folder)

    name = f"store-v{STORE_VERSION}-{key}{'-uncrowded' * crowds_are_objects}"
    folder, number = cache / name, 1
    with writing_to(cache):
        while not (store := made_once(folder, _reopen, rebuild)):
            folder = cache / f"{name}-{(number := number + 1)}"
    return store


def made_once(
    path: Path, reuse: Callable[[Path], Result], make: Callable[[Path], Result]
) -> Result:
    """The result of `reuse` if it is true, and otherwise of `make`, which runs under a lock."""
    if result := reuse(path):
        return result
    with FileLock(path.with_suffix(".lock")):
        return reuse(path) or make(path)  # Another process may have made it during the wait.


def writing_to(
    cache: Path, failure: str = "cannot write the label index here"
) -> AbstractContextManager[None]:
    fix = "Free some space, or choose another folder with --cache-dir."
    return explained(cache, failure, fix)


def file_status(path: Path) -> tuple[int, ...]:
    with reading(path):
        status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def cache_key(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def _reopen(folder: Path) -> Store | None:
    try:
        return Store(folder)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def file_digest(path: ImageFile, on_read: Callable[[int], None] = lambda count: None) -> str:
    digest = hashlib.sha256()
    with open_bytes(path) as file:
        while chunk := file.read(MIB):
            digest.update(chunk)
            on_read(file.tell())
    return digest.hexdigest()
