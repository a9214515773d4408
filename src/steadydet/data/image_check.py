"""Before any work starts, make sure that every image is there and is the size its labels say."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np

from steadydet.core.errors import InputError
from steadydet.core.files import sync, write_json
from steadydet.core.instances import Ints
from steadydet.core.problems import Problems, Say
from steadydet.data.box_check import edge_problems
from steadydet.data.columns import read_column, write_column
from steadydet.data.images import Header, UnreadableImageError, read_header
from steadydet.data.locate import ImageLocator
from steadydet.data.store import Store

_ANNOUNCE_ABOVE_IMAGES = 5_000


def check_images(store: Store, source: Path, locator: ImageLocator, say: Say) -> Ints:
    """For each image: its labels' width and height, the orientation to apply, and its decode cost.

    Headers are read once, and again only when a file's size or time changes.
    """
    name = f"frames-{_fingerprint(store, source, locator)}"
    if locator.dropped:
        _refuse_folding(store, source, locator)
    notes = store.folder / f"{name}.json"
    try:
        saved = json.loads(notes.read_bytes())
        problems = Problems(**saved["problems"])
        frames = read_column(store.folder, saved["column"], "q").reshape(len(store), 4)
    except (OSError, ValueError, KeyError, TypeError):  # Not saved yet, or damaged.
        if len(store) > _ANNOUNCE_ABOVE_IMAGES:
            say(f"Reading the headers of {len(store):,} images. This happens once.")
        problems = Problems()
        frames = np.zeros((len(store), 4), np.int64)
        for image in range(len(store)):
            frames[image] = _frame(store, source, locator, image, problems)
        column = f"{name}-{os.getpid()}"
        with suppress(OSError):  # A read-only or full cache only costs reading the headers again.
            write_column(store.folder, column, frames)
            sync(store.folder / f"{column}.q")
            write_json(notes, {"column": column, "problems": asdict(problems)})
    problems.report(source, say)
    return frames


def _refuse_folding(store: Store, source: Path, locator: ImageLocator) -> None:
    """Dropping stale folders from the names must not turn two images into one file."""
    keys = file_keys(store, locator, np.arange(len(store)))
    order = np.argsort(keys, kind="stable")
    for place in np.flatnonzero(np.diff(keys[order]) == 0):
        first, second = (store.image_name(image) for image in order[place : place + 2])
        if first != second:
            raise InputError(
                f"{source}, images[{order[place + 1]}]: {first} and {second} would both be read "
                f"from {locator.path(first)}. Restore their folders, name the folder above them "
                "with --images DIR, or rewrite paths with --remap OLD=NEW."
            )


def file_keys(store: Store, locator: ImageLocator, images: Ints) -> Ints:
    """Numbers that are equal, within this process, for images that are read from one path."""
    paths = (locator.path(store.image_name(image)) for image in images)
    return np.fromiter((hash(os.path.normpath(path)) for path in paths), np.int64)


def _fingerprint(store: Store, source: Path, locator: ImageLocator) -> str:
    digest = hashlib.sha256(repr(locator).encode())
    missing, first_missing = 0, 0
    for image in range(len(store)):
        if not (name := store.image_name(image)):
            raise InputError(f'{source}, images[{image}] has no "file_name". Add it.')
        try:
            status = locator.path(name).stat()
            digest.update(b"%d %d," % (status.st_size, status.st_mtime_ns))
        except (OSError, ValueError):
            first_missing = first_missing if missing else image
            missing += 1
    if missing:
        name = store.image_name(first_missing)
        fix = "Put the file there, or remove its entry."
        if missing > 1:
            fix = "Name the image folder with --images DIR, or rewrite paths with --remap OLD=NEW."
        raise InputError(
            f"{source}, images[{first_missing}]: the image {name} is missing; it is not at "
            f"{locator.path(name)} ({missing:,} of {len(store):,} missing). {fix}"
        )
    return digest.hexdigest()[:24]


def _frame(
    store: Store, source: Path, locator: ImageLocator, image: int, problems: Problems
) -> tuple[int, int, int, int]:
    name = store.image_name(image)
    path, place = locator.path(name), f"{source}, images[{image}]"
    try:
        header = read_header(path)
    except UnreadableImageError as error:
        raise InputError(
            f"{place}: cannot read the image {path}: {error}. Replace it, or remove its entry."
        ) from None
    given, stored = store.declared_size(image), (header.width, header.height)
    declared = given or header.upright_size()
    if given is None:  # The store could not check these boxes.
        boxes = store.objects(image, masks=False).xywh
        for kind, faulty in edge_problems(boxes, np.array(declared)).items():
            for _ in np.flatnonzero(faulty):
                problems.add(kind, name)
    if declared == header.upright_size():
        if header.orientation != 1 and given in (None, stored):
            problems.add(
                "images whose size does not show if the labels follow their EXIF orientation "
                "are turned as a viewer shows them",
                name,
            )
        return *declared, header.orientation, header.bytes_per_pixel
    if declared == stored:
        return *declared, 1, header.bytes_per_pixel
    raise InputError(f"{place}: {_size_mismatch(path, declared, header)}")


def _size_mismatch(path: Path, declared: tuple[int, int], header: Header) -> str:
    return (
        f"the labels say {declared[0]} x {declared[1]} pixels, but {path} is "
        f"{header.width} x {header.height}, so they would land in the wrong place. "
        "Use the image that was labelled, or correct its width and height."
    )
