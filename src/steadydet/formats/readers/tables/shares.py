"""What AutoML's and Open Images' tables share: boxes from 0 to 1, which need their image's size."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from steadydet.formats import outlines
from steadydet.formats.pairing import (
    IMAGE_SUFFIXES,
    base_name,
    entries,
    suffix_of,
    without_image_suffix,
)
from steadydet.formats.readers.yolo.labels import LARGEST_SHARE
from steadydet.formats.sheets import Item, Reading, Shape
from steadydet.formats.split_names import UNNAMED, split_of

_IMAGES = re.compile(r"im(a?g)|^data$|photo", re.I)
_IN_PIXELS = "objects in pixels, where this table has shares from 0 to 1, are left out"


def items(reading: Reading) -> Iterator[Item]:
    """An item's `images` are the folders to look in, whose times change when images arrive."""
    for table in reading.source.parts:
        split = split_of(table.name)
        folders = list(_image_folders(reading.finder.images or table.parent, split, 2))
        # Where a table has images of its own, those of its neighbours belong to other sets.
        if not (reading.finder.images or any(map(_has_images, folders))):
            folders += _image_folders(table.parent.parent, split, 2)
        yield Item(table, tuple(dict.fromkeys(folders)))


def _has_images(folder: Path) -> bool:
    return any(suffix_of(entry.name) in IMAGE_SUFFIXES for entry in entries(folder))


def _image_folders(base: Path, split: str, depth: int) -> Iterator[Path]:
    """`base`, and the folders in it that are named like images, or after the table's split."""
    yield base
    for name in sorted(entry.name for entry in entries(base) if depth and os.path.isdir(entry)):
        named_split = split_of(name)
        if _IMAGES.search(name) if named_split == UNNAMED else split in (named_split, UNNAMED):
            yield from _image_folders(base / name, split, depth - 1)


def image_file(written: str, item: Item, reading: Reading) -> Path | None:
    name = base_name(written)

    def found_in(folder: Path) -> Path | None:
        files = reading.finder.named(folder, without_image_suffix(name))
        return next((file for file in files if file.name == name), next(iter(files), None))

    folder = reading.finder.folder_of(written, item.images, found_in)
    return found_in(folder) if folder else None


def box(count: int, name: str, ring: Sequence[float]) -> Shape:
    if max(map(abs, ring)) > LARGEST_SHARE:
        return outlines.unusable(count, name, _IN_PIXELS)
    return (
        outlines.around(count, name, ring)
        if len(ring) > 4
        else outlines.corners(count, name, *ring)
    )
