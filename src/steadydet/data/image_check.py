"""Before any work starts, make sure that every image is there and is the size its labels say."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from steadydet.core.errors import InputError
from steadydet.core.files import sync, write_json
from steadydet.core.geometry.instances import Ints
from steadydet.core.problems import Problems
from steadydet.core.reporter import Reporter
from steadydet.core.windows_paths import length_advice, name_advice
from steadydet.data.box_check import edge_problems
from steadydet.data.columns import read_column, write_column
from steadydet.data.locate import ImageLocator
from steadydet.data.pixels.decode import (
    TWELVE_BITS,
    UnreadableImageError,
    brightest_deep_value,
    read_header,
)
from steadydet.data.store import Store
from steadydet.formats.readers.coco import is_by_label_studio
from steadydet.formats.writers.file_names import last_part

MISSING = "missing images stop training"
UNREADABLE = "corrupt images stop training"
WRONG_SIZE = "images that are not the size their labels declare stop training"
CASE_TWINS = "images whose names differ only in case are read from one file"
_ANNOUNCE_ABOVE_IMAGES = 5_000


class _UnusableError(Exception):
    """The arguments are the kind of problem, the detail that `check` lists, and a full message."""


def check_images(
    store: Store,
    source: object,
    locator: ImageLocator,
    reporter: Reporter,
    *,
    tolerant: bool = False,
) -> tuple[Ints, str, Problems]:
    """Each image's frame: the labels' width and height, the orientation, and the decode cost.

    Headers are read once, and again only when a file's size or time changes. An image that is
    missing, unreadable or of another size is an error. If `tolerant`, it is only a problem, and
    its frame is all zeros. Also returns the key that changes with the files' sizes and times.
    """
    name = f"frames-{_fingerprint(store, source, locator, tolerant)}"
    if locator.dropped:
        _refuse_merged_paths(store, source, locator)
    saved_file = store.folder / f"{name}.json"
    try:
        saved = json.loads(saved_file.read_bytes())
        problems = Problems(**saved["problems"])
        frames = read_column(store.folder, saved["column"], "q").reshape(len(store), 4)
    except (OSError, ValueError, KeyError, TypeError):  # Not saved yet, or damaged.
        if len(store) > _ANNOUNCE_ABOVE_IMAGES:
            reporter.note(f"Reading the headers of {len(store):,} images. This happens once.")
        problems = Problems()
        frames = np.zeros((len(store), 4), np.int64)
        as_viewed = (
            isinstance(source, Path)
            and source.suffix.lower() == ".json"
            and is_by_label_studio(source)
        )
        for image in range(len(store)):
            try:
                frames[image] = _frame(store, locator.at(store, image), image, problems, as_viewed)
            except _UnusableError as fault:
                kind, detail, message = fault.args
                if not tolerant:
                    raise InputError(f"{source}, {store.image_place(image)}: {message}") from None
                problems.add(kind, f"{store.image_place(image)}: {detail}")
        _note_case_twins(store, locator, problems)
        column = f"{name}-{os.getpid()}"
        with suppress(OSError):  # A read-only or full cache only costs reading the headers again.
            if frames[:, 0].all():
                write_column(store.folder, column, frames)
                sync(store.folder / f"{column}.q")
                write_json(saved_file, {"column": column, "problems": asdict(problems)})
    problems.report(source, reporter)
    return frames, name.removeprefix("frames-"), problems


def _refuse_merged_paths(store: Store, source: object, locator: ImageLocator) -> None:
    """Dropping stale folders from the names must not turn two images into one file."""
    for pair in _equal_pairs(file_keys(store, locator, np.arange(len(store)))):
        first, second = map(store.image_name, pair)
        if os.path.normcase(first) != os.path.normcase(second):  # See `_note_case_twins`.
            raise InputError(
                f"{source}, {store.image_place(pair[1])}: {first} and {second} would "
                f"both be read from {locator.path(first)}. Restore their folders, name the folder "
                "above them with --images DIR, or rewrite paths with --remap OLD=NEW."
            )


def _note_case_twins(store: Store, locator: ImageLocator, problems: Problems) -> None:
    """Unpacking a.jpg and A.jpg on Windows or macOS leaves one file, for both entries."""
    names = (store.image_name(image).casefold() for image in range(len(store)))
    for pair in _equal_pairs(np.fromiter(map(hash, names), np.int64)):
        first, second = map(store.image_name, pair)
        with suppress(OSError, ValueError):  # A missing image has its own message.
            if first != second and locator.at(store, pair[0]).samefile(locator.at(store, pair[1])):
                problems.add(CASE_TWINS, f"{first} and {second}")


def _equal_pairs(keys: Ints) -> Iterator[tuple[int, int]]:
    order = np.argsort(keys, kind="stable")
    for place in np.flatnonzero(np.diff(keys[order]) == 0):
        yield int(order[place]), int(order[place + 1])


def file_keys(store: Store, locator: ImageLocator, images: Ints) -> Ints:
    """Images that are read from one path get equal keys. Keys are valid in this process only."""
    paths = (locator.at(store, image) for image in images)
    return np.fromiter((hash(os.path.normcase(os.path.normpath(path))) for path in paths), np.int64)


def _fingerprint(store: Store, source: object, locator: ImageLocator, tolerant: bool) -> str:
    """A key that changes with any image file. Unless `tolerant`, a missing image is an error."""
    digest = hashlib.sha256(repr(locator).encode())
    missing, first_missing = 0, 0
    for image in range(len(store)):
        if not (store.image_name(image) or tolerant):
            raise InputError(f'{source}, images[{image}] has no "file_name". Add it.')
        try:
            status = locator.at(store, image).stat()
            digest.update(b"%d %d," % (status.st_size, status.st_mtime_ns))
        except (OSError, ValueError):
            first_missing = first_missing if missing else image
            missing += 1
            digest.update(b"missing,")
    if missing and not tolerant:
        name = store.image_name(first_missing)
        path, fix = locator.at(store, first_missing), " Put the file there, or remove its entry."
        if missing > 1:
            fix = " Name the image folder with --images DIR, or rewrite paths with --remap OLD=NEW."
        fix += name_advice(last_part(unquote(name))) + length_advice(path)
        raise InputError(
            f"{source}, {store.image_place(first_missing)}: the image {name} is missing; it is not "
            f"at {path} ({missing:,} of {len(store):,} missing).{fix}"
        )
    return digest.hexdigest()[:24]


def _frame(
    store: Store, path: Path, image: int, problems: Problems, as_viewed: bool
) -> tuple[int, int, int, int]:
    """`as_viewed` means that labels were drawn on the turned image, whatever size they state."""
    name = store.image_name(image)
    if not os.path.isfile(path):
        fix = " Put the image there." + name_advice(last_part(unquote(name)))
        raise _UnusableError(MISSING, path, f"{path} is no file.{fix}")
    try:
        header = read_header(path)
        brightest = brightest_deep_value(path) if header.is_deep else 0
        if brightest in TWELVE_BITS:
            problems.add("16-bit images whose values end by 4,095 are read as 12-bit ones", name)
        elif 0 < brightest < 1 << 14:
            problems.add("16-bit images whose values end by 16,383 look dark to the model", name)
    except UnreadableImageError as error:
        message = f"cannot read the image {path}: {error}. Replace it, or remove its entry."
        raise _UnusableError(UNREADABLE, f"{path} ({error})", message) from None
    declared, stored = store.declared_size(image), (header.width, header.height)
    label_size = declared or header.upright_size()
    if declared is None and store.has_shares:
        message = f"{path} could not be read when its labels were. Repeat the command."
        raise _UnusableError(UNREADABLE, path, message)
    if declared is None:  # Without a size, indexing could not check these boxes.
        boxes = store.objects(image, masks=False).xywh
        for kind, faulty in edge_problems(boxes, np.array(label_size)).items():
            for _ in np.flatnonzero(faulty):
                problems.add(kind, name)
    if label_size == header.upright_size():
        if header.orientation != 1 and declared in (None, stored):
            problems.add(
                "images whose size does not show if the labels follow their EXIF orientation "
                "are turned as a viewer shows them",
                name,
            )
        return *label_size, header.orientation, header.bytes_per_pixel
    if label_size == stored and as_viewed:
        kind = (
            "images with an EXIF orientation are turned, as Label Studio showed them for labelling"
        )
        problems.add(kind, name)
        if any(store.objects(image, masks=True).masks):
            kind = (
                "Label Studio's COCO export stretches the polygons of turned images; export its "
                "own JSON"
            )
            problems.add(kind, name)
        return *header.upright_size(), header.orientation, header.bytes_per_pixel
    if label_size == stored:
        boxes = store.objects(image, masks=False).xywh
        ends = (boxes[:, :2] + boxes[:, 2:]).max(axis=0, initial=0) - 1
        if (ends > stored).any() and (ends <= stored[::-1]).all():
            kind = (
                "images whose size ignores their EXIF orientation are not turned, though their "
                "boxes fit only if they are"
            )
            problems.add(kind, name)
        return *label_size, 1, header.bytes_per_pixel
    real, labelled = f"{header.width} x {header.height}", f"{label_size[0]} x {label_size[1]}"
    message = (
        f"the labels say {labelled} pixels, but {path} is {real}, so they would land in the wrong "
        "place. Use the image that was labelled, or correct its width and height."
    )
    raise _UnusableError(WRONG_SIZE, f"{path} is {real}, not {labelled}", message)
