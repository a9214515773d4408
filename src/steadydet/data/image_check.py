"""Before any work starts, make sure that every image is there and is the size its labels say."""

import hashlib
import json
import os
from dataclasses import asdict
from pathlib import Path

import numpy as np

from steadydet.core.errors import InputError
from steadydet.core.files import write_json
from steadydet.core.instances import Ints
from steadydet.core.problems import Problems, Say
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
    notes = store.folder / f"{name}.json"
    if not notes.exists():
        if len(store) > _ANNOUNCE_ABOVE_IMAGES:
            say(f"Reading the headers of {len(store):,} images. This happens once.")
        problems = Problems()
        frames = np.zeros((len(store), 4), np.int64)
        for image in range(len(store)):
            frames[image] = _frame(store, source, locator, image, problems)
        try:
            write_column(store.folder, f"{name}-{os.getpid()}", frames)
            column = {"column": f"{name}-{os.getpid()}", "problems": asdict(problems)}
            write_json(notes, column)
        except OSError:  # A read-only or full cache only costs reading the headers again.
            problems.report(source, say)
            return frames
    saved = json.loads(notes.read_bytes())
    Problems(**saved["problems"]).report(source, say)
    return read_column(store.folder, saved["column"], "q").reshape(-1, 4)


def _fingerprint(store: Store, source: Path, locator: ImageLocator) -> str:
    digest = hashlib.sha256(repr(locator).encode())
    missing, first_missing = 0, 0
    for image in range(len(store)):
        try:
            status = locator.path(store.image_name(image)).stat()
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
    declared = store.declared_size(image) or header.upright_size()
    stored = (header.width, header.height)
    if declared == header.upright_size():
        if header.orientation != 1 and declared == stored:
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
