"""A split: some images of a store, found on disk and checked."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from steadydet.core.errors import InputError, plural
from steadydet.core.instances import Ints
from steadydet.core.problems import Say
from steadydet.data.cache import cache_folder, open_store
from steadydet.data.image_check import check_images, file_keys
from steadydet.data.locate import ImageLocator, find_images, parse_remap, remapped
from steadydet.data.store import Store
from steadydet.formats.layout import Layout

_NAMES_TRIED = 64


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    images: Path | None = None
    remap: Sequence[str] = ()
    cache_dir: Path | None = None
    crowds_are_objects: bool = False


@dataclass(frozen=True)
class Split:
    source: Path
    store: Store
    locator: ImageLocator
    frames: Ints  # For every image of the store; see `check_images`.
    images: Ints  # The rows of the store that belong to this split.

    def __len__(self) -> int:
        return len(self.images)

    def path(self, image: int) -> Path:
        return self.locator.path(self.store.image_name(image))

    def size(self, image: int) -> tuple[int, int]:
        return int(self.frames[image, 0]), int(self.frames[image, 1])

    def object_counts(self) -> Ints:
        return self.store.objects_per_image()[self.images]

    def describe(self) -> str:
        objects = plural(int(self.object_counts().sum()), "object")
        return f"{plural(len(self), 'image')}, {objects} ({self.source})"


def open_labels(source: Path, options: DataOptions, say: Say) -> Store:
    cache = cache_folder(options.cache_dir)
    store = open_store(source, cache, say, crowds_are_objects=options.crowds_are_objects)
    store.problems.report(source, say)
    return store


def open_split(source: Path, options: DataOptions, say: Say) -> Split:
    remap = parse_remap(options.remap)
    store = open_labels(source, options, say)
    tried = np.unique(np.linspace(0, len(store) - 1, _NAMES_TRIED).astype(np.int64))
    names = [store.image_name(image) for image in tried]
    locator = find_images(source, names, options.images, remap, say)
    if remap and not any(remapped(store.image_name(image), remap) for image in range(len(store))):
        say(f"{source}: --remap changes none of its paths, which look like {names[0]}.")
    frames = check_images(store, source, locator, say)
    return Split(source, store, locator, frames, np.arange(len(store)))


def open_for_training(
    data: Path, val: Path | None, val_share: float, options: DataOptions, say: Say
) -> tuple[Split, Split | None]:
    training = open_split(Layout(data).training_file(), options, say)
    if val_source := validation_source(data, val):
        validation = open_split(val_source, options, say)
        _report_shared_images(training, validation, say)
        return training, validation
    if val_share == 0:
        say("No validation set and --val-split is 0, so this run is not evaluated.")
        return training, None
    training, validation = hold_out(training, val_share)
    say(
        f"No validation set: {len(validation):,} of {len(training.store):,} images are held out, "
        "chosen by file name, so the split is the same on every run. --val DATA names your own."
    )
    return training, validation


def validation_source(data: Path, val: Path | None) -> Path | None:
    if val is not None:
        return Layout(val).scoring_file()
    layout = Layout(data)
    found = layout.find("val")
    return None if found == layout.training_file() else found


def subset(split: Split, amount: float) -> Split:
    """`amount` is a number of images, or under 1 a share. The choice is random, and stable."""
    count = round(amount) if amount >= 1 else max(round(amount * len(split)), 1)
    keys = [_name_key(f"{split.store.image_id(image)} of a subset") for image in split.images]
    return replace(split, images=split.images[np.sort(np.argsort(keys)[:count])])


def _report_shared_images(training: Split, validation: Split, say: Say) -> None:
    ours, theirs = (file_keys(s.store, s.locator, s.images) for s in (validation, training))
    if len(shared := validation.images[np.isin(ours, theirs)]):
        say(
            f"{validation.source}: {len(shared):,} of its {len(validation):,} images are read from "
            f"training's own files, such as {validation.path(shared[0])}, so its scores will "
            "mislead. If they only share names, give each split a folder named after it."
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
