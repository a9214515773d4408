"""What the readers of formats other than COCO and TFRecord yield: images, with their shapes."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from steadydet.core.classes import Id
from steadydet.core.geometry.masks import Box, Mask
from steadydet.core.problems import Problems
from steadydet.formats.pairing import IMAGE_SUFFIXES, UPLOAD_PREFIX, Finder, base_name, names_in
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
    mask: Path | None = None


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


class Reader(NamedTuple):
    read: Callable[[Item, Reading], Iterator[Sheet | Declared]]
    wording: str  # A template for a shape's place in messages, with {number} and {image}.
    items: Callable[[Reading], Iterator[Item]] = whole_files
    in_shares: bool = False  # Coordinates run from 0 to 1.
    by_index: bool = False  # Shapes name their class by its position in a list.
    repeats_images: bool = False  # It is usual for one image to come in several sheets.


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


def paired_image(item: Item, written: str, reading: Reading) -> Path | None:
    """The image named like the label file. The name `written` inside is only a fallback."""
    assert item.label
    name = base_name(written).casefold()
    images = item.images or reading.finder.images_of(item.label.parent, base_name(written))
    named = [image for image in images if image.name.casefold() == name] or images
    if len(named) > 1:
        raise ValueError(f"it could belong to {named[0]} or to {named[1]}, and names neither")
    spellings = (name, UPLOAD_PREFIX.sub("", name))
    if named and name and not any(text.startswith(named[0].stem.casefold()) for text in spellings):
        kind = "label files that name another image go with the image of their own name"
        reading.problems.add(kind, reading.place(item.label))
    return named[0] if named else None
