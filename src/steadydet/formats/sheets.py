"""What the readers of formats other than COCO and TFRecord yield: images, with their shapes."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from steadydet.core.classes import Id
from steadydet.core.geometry.masks import Box, Mask
from steadydet.core.problems import Problems
from steadydet.formats.pairing import (
    IMAGE_SUFFIXES,
    UPLOAD_PREFIX,
    Finder,
    base_name,
    loosely,
    names_in,
    without_image_suffix,
)
from steadydet.formats.sources import LabelSet

OTHER_FORMAT = "files of another format among the labels are passed over"


class Shape(NamedTuple):
    number: int  # The shape's line or position in its file, for messages.
    name: str | int | None  # The class's name or index. None if the shape is no object.
    xywh: Box | None  # None if the object has no usable box, and must be left out.
    mask: Mask | None = None
    faults: tuple[str, ...] = ()  # Kinds of problem.
    crowd: bool = False
    difficult: bool = False


class Sheet(NamedTuple):
    """One image and its shapes. Several sheets with the same `key` describe the same image."""

    key: str
    name: str
    size: tuple[int, int]  # 0 x 0 where the labels do not say.
    place: str  # Where the image is listed, for messages.
    shapes: Iterable[Shape]
    id: Id | None = None
    file: Path | None = None  # If None, the image is looked for by `name` when it is needed.
    embedded: Callable[[], Iterator[bytes]] | None = None  # The image's bytes, if it has no file.


class Declared(NamedTuple):
    """The classes that a label file lists, in its order."""

    names: list[str]


class Item(NamedTuple):
    """The files that are read together. Their sizes and times are the cache's fingerprint."""

    label: Path | None
    images: tuple[Path, ...] = ()  # The images that are named like the label file.
    companions: tuple[Path, ...] = ()  # Masks, and other files that the labels need.


class Reading(NamedTuple):
    source: LabelSet
    finder: Finder
    problems: Problems

    def place(self, file: Path) -> str:
        text, root = str(file), str(self.source.root)
        inside = text.startswith(root) and text[len(root) : len(root) + 1] in ("/", "\\")
        return (text[len(root) + 1 :] if inside else text).replace("\\", "/")


def whole_files(reading: Reading) -> Iterator[Item]:
    """The items of a format that keeps many images in one file."""
    return map(Item, reading.source.parts)


def json_files(reading: Reading) -> Iterator[Item]:
    """The items of a format whose JSON files each hold one image or many."""
    for part in reading.source.parts:
        names = names_in(part, (".json",)) if part.is_dir() else []
        yield from (Item(part / name) for name in names) if part.is_dir() else [Item(part)]


def file_for_each_image(
    suffixes: Collection[str], is_labels: Callable[[Path], object] = lambda file: True
) -> Callable[[Reading], Iterator[Item]]:
    """The items of a format with a file for each image. `is_labels` judges files with no image."""

    def items(reading: Reading) -> Iterator[Item]:
        for part in reading.source.parts:
            folder = part if part.is_dir() else part.parent
            names = names_in(part, suffixes) if part.is_dir() else [part.name]
            paired = (
                Item(folder / name, reading.finder.images_of(folder, name.rpartition(".")[0]))
                for name in names
            )
            labels = (item for item in paired if item.images or is_labels(item.label or part))
            yield from report_unlabelled(folder, labels, reading) if part.is_dir() else labels

    return items


class Reader(NamedTuple):
    read: Callable[[Item, Reading], Iterator[Sheet | Declared]]
    wording: str  # A template for a shape's place in messages, with {number} and {image}.
    items: Callable[[Reading], Iterator[Item]] = whole_files
    in_shares: bool = False  # Coordinates run from 0 to 1.
    by_index: bool = False  # Shapes name their class by its position in a list.
    repeats_images: bool = False  # It is usual for one image to come in several sheets.


def image_beside(label: Path, name: str, reading: Reading) -> Path | None:
    """The image of this name near a label file. Folders that are joined may reuse names."""
    files = reading.finder.images_of(label.parent, base_name(name))
    named = (file for file in files if loosely(file.name) == loosely(base_name(name)))
    is_bare = base_name(name) == name
    return next(named, None) if is_bare else None


def by_written_path(written: str, label: Path, reading: Reading) -> Path | None:
    """labelImg and VoTT note where the image was, and the end of that path may still hold."""
    name, finder = base_name(written), reading.finder
    if not name or finder.images:
        return None
    folder = finder.folder_of(written, label.parents[1:2], lambda at: os.path.isfile(at / name))
    return folder and folder / name


def pinned_path(expected: Path, reading: Reading) -> Path | None:
    """Pin a missing image to its path when folders are joined, so that no namesake is found."""
    return expected if len(reading.source.parts) > 1 else None


def report_unlabelled(folder: Path, items: Iterable[Item], reading: Reading) -> Iterator[Item]:
    """Yields `items`, then reports the folder's images that have no label file."""
    left = set(names_in(folder, IMAGE_SUFFIXES))
    for item in items:
        left.difference_update(image.name for image in item.images)
        yield item
    for name in sorted(left):
        kind = "images with no label file of their own are left out, unless another names them"
        reading.problems.add(kind, reading.place(folder / name))


def is_second_label(item: Item, written: str, reading: Reading) -> bool:
    """Whether a file such as "a - Copy.xml" names an image that has a label file of its own."""
    assert item.label
    folder, stem = item.label.parent, without_image_suffix(base_name(written))
    if item.images or reading.source.first_rules:
        return False
    labels = reading.finder.named(folder, stem, (item.label.suffix.lower(),))
    is_second = (
        bool(labels) and item.label not in labels and bool(reading.finder.images_of(folder, stem))
    )
    if is_second:
        kind = "label files for an image that has one of its own name are passed over as copies"
        reading.problems.add(kind, reading.place(item.label))
    return is_second


def paired_image(item: Item, written: str, reading: Reading) -> Path | None:
    """The image named like the label file. The name `written` inside is only a fallback."""
    assert item.label
    name = loosely(base_name(written))
    images = item.images or reading.finder.images_of(item.label.parent, base_name(written))
    named = [image for image in images if loosely(image.name) == name] or images
    if len(named) > 1:
        raise ValueError(f"it could belong to {named[0]} or to {named[1]}, and names neither")
    spellings = (name, UPLOAD_PREFIX.sub("", name))
    if named and name and not any(text.startswith(loosely(named[0].stem)) for text in spellings):
        kind = "label files that name another image go with the image of their own name"
        reading.problems.add(kind, reading.place(item.label))
    return named[0] if named else None
