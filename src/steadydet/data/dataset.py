"""A split: some images of a store, found on disk and checked."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from steadydet.core.errors import InputError, brief, listing, plural
from steadydet.core.geometry.instances import Ints
from steadydet.core.problems import Problems
from steadydet.core.reporter import Reporter
from steadydet.data.image_check import MISSING, UNREADABLE, check_images, file_keys
from steadydet.data.indexing.cache import cache_folder, open_store
from steadydet.data.indexing.record_images import RecordImages
from steadydet.data.indexing.sheet_store import open_sheets
from steadydet.data.locate import ImageLocator, Remap, find_images, parse_remap, remapped
from steadydet.data.options import DataOptions
from steadydet.data.pixels.embedded import ImageFile
from steadydet.data.store import Store
from steadydet.formats.readers.voc.labels import annotations_of
from steadydet.formats.sources import LabelSet, RecordSet, Source
from steadydet.formats.table import COCO, format_of

_NAMES_TRIED = 64
_CLASSES_SHOWN = 6


@dataclass(frozen=True)
class Split:
    source: Source | str  # Sets that were joined have only a name.
    store: Store
    locator: ImageLocator | RecordImages | JoinedImages
    frames: Ints  # For every image of the store; see `check_images`.
    images: Ints  # The rows of the store that belong to this split.
    problems: Problems = field(default_factory=Problems)  # Of the images; see also the store's.
    files_key: str = ""  # Changes whenever an image file may have.
    class_edits: str = ""  # Tells apart the ways in which classes were renamed or left out.

    def __len__(self) -> int:
        return len(self.images)

    def path(self, image: int) -> ImageFile:
        if isinstance(self.locator, ImageLocator):
            return self.locator.at(self.store, image)
        return self.locator.image(image)

    def file_keys(self) -> Ints:
        """A key for each of `images`. Those that are read from one place get equal keys."""
        if isinstance(self.locator, ImageLocator):
            return file_keys(self.store, self.locator, self.images)
        return self.locator.keys(self.images)

    def size(self, image: int) -> tuple[int, int]:
        return int(self.frames[image, 0]), int(self.frames[image, 1])

    def object_counts(self) -> Ints:
        return self.store.objects_per_image()[self.images]

    def describe(self) -> str:
        counts, classes = self.store.class_counts_in(self.images), self.store.classes
        commonest = np.argsort(-counts, kind="stable")[: _CLASSES_SHOWN + 1]
        shown = [f"{brief(classes[row].name, 30)} {counts[row]:,}" for row in commonest]
        return (
            f"{plural(len(self), 'image')}, {plural(int(counts.sum()), 'object')} ({self.source}), "
            f"{plural(len(classes), 'class')}{': ' * bool(shown)}{listing(shown, _CLASSES_SHOWN)}"
        )


class JoinedImages:
    """Finds each image of a joined split in the part that it came from."""

    def __init__(self, parts: Sequence[Split]) -> None:
        self._parts, self._starts = parts, np.cumsum([0, *map(len, parts)])

    def image(self, image: int) -> ImageFile:
        part = int(self._starts.searchsorted(image, "right")) - 1
        return self._parts[part].path(int(image - self._starts[part]))

    def keys(self, images: Ints) -> Ints:
        return np.concatenate([part.file_keys() for part in self._parts])[images]


def open_labels(source: Source, options: DataOptions) -> Store:
    store, records = _open(source, options)
    if records:
        records.refuse_corrupt()
    return store


def open_split(source: Source, options: DataOptions, *, tolerant: bool = False) -> Split:
    """If `tolerant`, an image that cannot be used is a problem, and is not among `images`."""
    remap = parse_remap(options.remap)
    store, records = _open(source, options)
    if records and not tolerant:
        records.refuse_corrupt()
    elif records and (len(absent := records.absent()) or len(records.corrupt())):
        are_elsewhere = options.images and len(absent) == len(store)
        if not are_elsewhere:
            return _usable_records(source, records, options.reporter)
    if records and _holds_its_images(source, records, options):
        return Split(
            source,
            store,
            records,
            records.frames(),
            np.arange(len(store)),
            files_key=records.files_key,
        )
    locator = find_locator(source, store, options.images, remap, options.reporter)
    frames, key, problems = check_images(
        store, source, locator, options.reporter, tolerant=tolerant
    )
    return Split(source, store, locator, frames, np.flatnonzero(frames[:, 0]), problems, key)


def find_locator(
    source: Source, store: Store, images: Path | None, remap: Remap, reporter: Reporter
) -> ImageLocator:
    """Finds the images that were not paired with a label file during indexing."""
    file = source.parts[0] if isinstance(source, LabelSet) else Path(str(source))
    if not len(unpaired := store.unpaired_images()):
        return ImageLocator(file.parent, 0, remap)
    file = annotations_of(file) or file
    tried = np.unique(np.linspace(0, len(unpaired) - 1, _NAMES_TRIED).astype(np.int64))
    names = [store.image_name(image) for image in unpaired[tried]]
    locator = find_images(file, names, images, remap, reporter)
    if remap and not any(remapped(store.image_name(image), remap) for image in unpaired):
        reporter.note(f"{source}: --remap changes none of its paths, which look like {names[0]}.")
    return locator


def _usable_records(source: Source, records: RecordImages, reporter: Reporter) -> Split:
    problems, frames = Problems(), records.frames()
    for image in records.absent():
        problems.add(MISSING, str(records.image(image)))
        frames[image] = 0
    for image in records.corrupt():
        problems.add(UNREADABLE, f"{records.image(image)}: {records.fault(image)}")
        frames[image] = 0
    problems.report(source, reporter)
    return Split(source, records.store, records, frames, np.flatnonzero(frames[:, 0]), problems)


def subset(split: Split, amount: float) -> Split:
    """`amount` is a number of images, or under 1 a share. The choice is random, and stable."""
    count = round(amount) if amount >= 1 else max(round(amount * len(split)), 1)
    keys = [_name_key(f"{split.store.image_id(image)} of a subset") for image in split.images]
    return replace(split, images=split.images[np.sort(np.argsort(keys)[:count])])


def _open(source: Source, options: DataOptions) -> tuple[Store, RecordImages | None]:
    records = None
    if isinstance(source, LabelSet):
        store = open_sheets(source, options)
    elif isinstance(source, Path) and format_of(source) is COCO:
        if options.labels:
            options.reporter.note(
                f"{source} names its own classes, so the label map {options.labels} has no effect."
            )
        cache = cache_folder(options.cache_dir)
        store = open_store(
            source, cache, options.reporter, crowds_are_objects=options.crowds_are_objects
        )
    else:
        from steadydet.data.indexing.record_store import open_records  # It loads protobuf.

        files = RecordSet(str(source), (source,)) if isinstance(source, Path) else source
        records = open_records(files, options)
        store = records.store
    store.problems.report(source, options.reporter)
    return store, records


def _holds_its_images(source: Source, records: RecordImages, options: DataOptions) -> bool:
    absent = records.absent()
    if not len(absent):
        if options.images:
            options.reporter.note(
                f"{source} holds its own images, so --images has no effect on it."
            )
        return True
    if options.images and len(absent) == len(records.store):
        return False
    fix = "Store each image in image/encoded."
    if len(absent) == len(records.store):
        fix = "Name their folder with --images DIR, or export the records with their images."
    raise InputError(
        f"{records.image(absent[0])}: the record holds no image ({len(absent):,} of "
        f"{len(records.store):,} hold none). {fix}"
    )


def hold_out(split: Split, share: float) -> tuple[Split, Split]:
    """Split by a hash of the file name, which neither order nor seed nor machine changes."""
    keys = np.array([_name_key(split.store.image_name(image)) for image in split.images])
    count = min(max(round(share * len(keys)), 1), len(keys) - 1)
    held = (keys <= np.sort(keys)[count - 1]) & (keys < keys.max())
    if not held.any():
        raise InputError(
            f"{split.source} has too few distinct images to hold some out. "
            "Name a validation set with --val DATA, or train without one with --val-split 0."
        )
    return replace(split, images=split.images[~held]), replace(split, images=split.images[held])


def _name_key(name: str) -> int:
    # Roboflow's augmented copies of one photograph differ only after ".rf."; they stay together.
    origin = name.replace("\\", "/").partition(".rf.")[0]
    digest = hashlib.sha256(origin.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:7], "big")
