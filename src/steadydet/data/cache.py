"""Build a label file's store once, and find it again by the file's fingerprint."""

import hashlib
import os
import shutil
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from steadydet.core.errors import InputError
from steadydet.core.files import make_folder, rename
from steadydet.core.problems import Problems, Say
from steadydet.core.sizes import MIB, format_bytes
from steadydet.data.store import STORE_VERSION, Store
from steadydet.data.store_builder import StoreBuilder
from steadydet.formats.coco import read_coco
from steadydet.formats.records import ObjectRecord

_ANNOUNCE_ABOVE_BYTES = 16 * MIB
_HASH_WHOLE_BELOW_BYTES = 64 * MIB


def cache_folder(chosen: Path | None) -> Path:
    folder = chosen or Path(os.environ.get("STEADYDET_CACHE") or user_cache_path("steadydet"))
    folder = Path(os.path.expanduser(folder))
    make_folder(folder, "--cache-dir")
    return folder.absolute()


def open_store(source: Path, cache: Path, say: Say, *, crowds_are_objects: bool = False) -> Store:
    try:
        digest, fingerprint = _identify(source)
    except OSError as error:
        raise InputError(f"{source}: cannot read it ({error.strerror}). Check the path.") from error
    folder = cache / f"store-v{STORE_VERSION}-{fingerprint[:24]}{'-uncrowded' * crowds_are_objects}"
    if store := _reopen(folder):
        return store
    try:
        with FileLock(folder.with_suffix(".lock")):
            if store := _reopen(folder):  # Another process built it while we waited.
                return store
            if (size := source.stat().st_size) > _ANNOUNCE_ABOVE_BYTES:
                say(f"Indexing {source} ({format_bytes(size)}). This happens once.")
            _build(source, folder, digest or _file_digest(source), crowds_are_objects)
    except OSError as error:
        raise InputError(
            f"{cache}: cannot write the label index here ({error.strerror}). "
            "Free some space, or choose another folder with --cache-dir."
        ) from error
    return Store(folder)


def _identify(source: Path) -> tuple[str | None, str]:
    """The content's digest where that is cheap, and a key that changes with the content."""
    status = source.stat()
    if status.st_size < _HASH_WHOLE_BELOW_BYTES:
        digest = _file_digest(source)
        return digest, digest
    facts = (str(source.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return None, hashlib.sha256(repr(facts).encode()).hexdigest()


def _reopen(folder: Path) -> Store | None:
    try:
        return Store(folder)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _build(source: Path, folder: Path, digest: str, crowds_are_objects: bool) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(exist_ok=True)
    try:
        problems = Problems()
        records = read_coco(source, problems)
        if crowds_are_objects:
            records = (
                r._replace(crowd=False) if isinstance(r, ObjectRecord) else r for r in records
            )
        StoreBuilder(partial, source, problems).build(records, digest)
        shutil.rmtree(folder, ignore_errors=True)
        rename(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(MIB):
            digest.update(chunk)
    return digest.hexdigest()
