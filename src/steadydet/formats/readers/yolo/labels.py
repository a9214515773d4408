"""YOLO text labels: for each image, rows of a class index and a box or polygon, from 0 to 1."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from steadydet.core.errors import brief
from steadydet.formats import outlines
from steadydet.formats.pairing import (
    IMAGE_SUFFIXES,
    UPLOAD_PREFIX,
    base_name,
    child,
    image_folders,
    names_in,
    suffix_of,
    without_image_suffix,
)
from steadydet.formats.parsing.text import filled_lines, head_lines, is_comment, number, placed
from steadydet.formats.sheets import Item, Reader, Reading, Shape, Sheet

PIXELS_AS_SHARES = "objects in pixels, where YOLO has shares from 0 to 1, are left out"
_ORIENTED = "rotated boxes (YOLO OBB) become a polygon mask, and the upright box around it"
LARGEST_SHARE = 2  # A larger value is in pixels, and not merely past the edge.
_TXT = (".txt",)
_ROW = re.compile(r"\d+([.,]0*)?([\s;,]+[-+]?[\d.][-+\d.e]*){4}", re.I)
NO_LABELS = re.compile(
    r"(.*classes|labels?|names|readme.*|licen[sc]e|source|train|val|valid|test)\.txt", re.I
)


def holds_rows(path: Path) -> bool:
    rows = [line for line in head_lines(path) if not is_comment(line)]
    return any(_ROW.match(row[:200]) for row in rows[:3])


def is_image_list(path: Path) -> bool:
    return any(suffix_of(line) in IMAGE_SUFFIXES for line in head_lines(path)[:3])


def labels_of(images: Path) -> Path:
    """The label folder for a folder of images: `labels` in place of `images`, or else itself."""
    for folder in (images, *images.parents):
        if folder.name.lower() in ("images", "jpegimages"):
            top = child(folder.parent, "labels")
            if top and os.path.isdir(mirror := top / images.relative_to(folder)):
                return mirror
    return images


def _items(reading: Reading) -> Iterator[Item]:
    for part in reading.source.parts:
        if part.is_dir():
            yield from _folder(part, reading)
        elif is_image_list(part):
            yield from _listed(part, reading)
        else:
            yield from _paired(part, part.parent, part.stem, reading)


def _folder(labels: Path, reading: Reading) -> Iterator[Item]:
    has_labels_only = "labels" in map(str.lower, labels.parts[-2:])
    renamed: set[str] = set()
    for name in names_in(labels, _TXT):
        label, stem = labels / name, name[:-4]
        images = reading.finder.images_of(labels, stem)
        if images and UPLOAD_PREFIX.match(stem):
            renamed.update(image.name for image in images)
        # A text file among images may also be a note or a list.
        if (
            images
            or holds_rows(label)
            or (
                not NO_LABELS.fullmatch(name)
                and (not head_lines(label) or (has_labels_only and not is_image_list(label)))
            )
        ):
            yield from _paired(label, labels, stem, reading)
    for folder in (labels, *image_folders(labels)[:1]):
        for name in names_in(folder, IMAGE_SUFFIXES):
            stems = (name.rpartition(".")[0], name)
            has_label = any(reading.finder.named(labels, stem, _TXT) for stem in stems)
            if not (has_label or name in renamed):
                yield Item(None, (folder / name,))


def _paired(label: Path, folder: Path, stem: str, reading: Reading) -> Iterator[Item]:
    for image in reading.finder.images_of(folder, stem) or [None]:
        yield Item(label, (image,) if image else ())


def _listed(listing: Path, reading: Reading) -> Iterator[Item]:
    finder, bases = reading.finder, [listing.parent, reading.source.root, listing.parent.parent]
    labels_in = lru_cache(maxsize=1024)(labels_of)
    for _, written in filled_lines(listing):
        if is_comment(written):
            continue
        name = base_name(written)
        stem = without_image_suffix(name)

        def holds(folder: Path, stem: str = stem) -> object:
            return finder.named(folder, stem) or finder.named(labels_in(folder), stem, _TXT)

        folder = finder.folder_of(written, bases, holds)
        folder = folder or next(filter(holds, _usual_folders(listing)), listing.parent)
        labels = finder.named(labels_in(folder), stem, _TXT)
        found = () if finder.images else finder.named(folder, stem)
        found = found or finder.images_of(labels_in(folder), stem)
        image = next((file for file in found if file.name == name), found[0] if found else None)
        yield Item(next(iter(labels), None), (image or folder / name,))


def _usual_folders(listing: Path) -> Iterator[Path]:
    for name in (f"images/{listing.stem}", f"{listing.stem}/images", "images", "obj"):
        yield listing.parent / name


def _read(item: Item, reading: Reading) -> Iterator[Sheet]:
    if item.images:
        image = item.images[0]
    else:
        assert item.label
        folder = reading.finder.images or [*image_folders(item.label.parent), item.label.parent][0]
        image = folder / f"{item.label.stem}.jpg"
    if item.label is None:
        reading.problems.add("images with no label file have no objects", reading.place(image))
    shapes = _rows(item.label, reading.source.keypoints) if item.label else ()
    place = reading.place(item.label or image)
    yield Sheet(f"{image} {place}", image.name, (0, 0), place, shapes, file=image)


def _rows(path: Path, keypoints: bool) -> Iterator[Shape]:
    for count, line in filled_lines(path):
        if not is_comment(line):
            with placed(path, f"line {count:,}"):
                shape = _row(count, numbers(line), keypoints)
            yield shape


def numbers(line: str) -> list[float]:
    try:
        if "_" not in line:
            return list(map(float, line.split()))
    except ValueError:
        pass
    cells = line.replace(";", " ").replace(", ", " ").split()
    cells = line.rstrip(",").split(",") if len(cells) == 1 else cells
    return [number(cell, "each value", largest=0) for cell in cells]


def _row(count: int, cells: list[float], keypoints: bool) -> Shape:
    if len(cells) < 5:
        raise ValueError(f"it has {len(cells)} values, and a row is: class x y width height")
    index, *values = cells
    if not (0 <= index < 1e9 and index.is_integer()):
        raise ValueError(f"the class must be a whole number from 0 up, not {brief(index)}")
    faults: tuple[str, ...] = ()
    keypoints = keypoints or _ends_in_keypoints(values[4:])
    if keypoints or len(values) == 5:
        kind = "keypoints" if keypoints else "sixth values, such as a score or a track id,"
        values, faults = values[:4], (f"{kind} are ignored",)
    if max(map(abs, values)) > LARGEST_SHARE:
        return outlines.unusable(count, int(index), PIXELS_AS_SHARES)
    if len(values) > 4:
        shape = outlines.polygon(count, int(index), values)
        return (
            shape._replace(faults=(*shape.faults, _ORIENTED)) if _is_turned_box(values) else shape
        )
    x, y, width, height = values
    shape = outlines.box(count, int(index), x - width / 2, y - height / 2, width, height)
    return shape._replace(faults=shape.faults + faults) if faults else shape


def _is_turned_box(ring: list[float]) -> bool:
    """Shares stretch a rectangle's angles, but its diagonals still halve each other."""
    if len(ring) != 8 or len(set(ring[::2])) < 3:
        return False
    return all(abs(ring[at] + ring[at + 4] - ring[at + 2] - ring[at + 6]) < 0.003 for at in (0, 1))


def _ends_in_keypoints(rest: list[float]) -> bool:
    """A keypoint is x, y and a visibility from 0 to 2. A polygon has no 2, nor only zeros."""
    if not rest or len(rest) % 3:
        return False
    shown = set(rest[2::3])
    return shown <= {0, 1, 2} and (2 in shown or not any(rest))


READER = Reader(_read, "{image} line {number}", _items, in_shares=True, by_index=True)
