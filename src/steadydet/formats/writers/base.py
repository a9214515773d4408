"""The base class of the writers, and the helpers that they share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, ClassVar, NamedTuple, TextIO

import numpy as np
from PIL import Image
from pycocotools import mask as mask_api

from steadydet.core.classes import Category, Id
from steadydet.core.geometry.instances import Objects, to_xyxy
from steadydet.core.geometry.masks import Box, Mask, Rle
from steadydet.core.problems import Problems
from steadydet.formats.records import id_key

USUAL_SPLITS = frozenset(("train", "val", "test"))
_MAX_CLASS_ID = 2**31 - 1  # A label map's ids are int32.
_ROUNDING = 0.01  # A box that passes the edge by fewer pixels is not reported.
_SAME_BOX = 1.0  # In pixels.
_NOT_XML = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")


class Labelled(NamedTuple):
    id: Id
    name: str  # A safe file name, whose stem differs from every other image's.
    width: int  # 0 where neither the labels nor an image say.
    height: int
    objects: Objects  # Its labels index the writer's classes.
    copy: Callable[[IO[bytes]], None] | None  # Writes the image's file, if there is one.

    @property
    def stem(self) -> str:
        return self.name.rpartition(".")[0]


class Writer(ABC):
    """Fills an empty folder, an image at a time. What the format cannot hold goes in `losses`."""

    needs_sizes: ClassVar[bool] = False
    needs_numbers: ClassVar[bool] = False  # Whether image ids must be numbers.
    mixes_splits: ClassVar[bool] = False  # All images share a folder.
    codecs: ClassVar[tuple[str, ...] | None] = (
        None  # Pillow's names of the allowed codecs; None for any.
    )

    def __init__(self, folder: Path, classes: Sequence[Category], losses: Problems) -> None:
        self.folder, self.classes, self.losses = folder, classes, losses
        self.names = list(map(str, classes))
        self.objects = self.masks = 0  # Written so far.

    @abstractmethod
    def write_split(self, split: str, images: Iterable[Labelled]) -> None: ...

    @abstractmethod
    def finish(self, splits: Sequence[str]) -> None: ...

    def lose(self, kind: str, image: Labelled) -> None:
        self.losses.add(kind, image.name)

    def boxes_inside(self, image: Labelled) -> Iterator[tuple[int, Box]]:
        """Each object's row and corners, for formats whose boxes are shares of the image."""
        whole = to_xyxy(image.objects.xywh)
        inside = whole.clip(0, (image.width, image.height) * 2)
        for row, (box, cut) in enumerate(zip(whole, inside, strict=True)):
            moved = np.abs(box - cut).max() > _ROUNDING
            if (box[2:] < box[:2]).any():
                self.lose("inverted boxes are left out", image)
            elif moved and (cut[2:] <= cut[:2]).any():
                self.lose("boxes with nothing inside their image are left out", image)
            else:
                if moved:
                    self.lose("boxes past the image's edge are clipped", image)
                yield row, tuple(cut.tolist())

    def plain_objects(self, image: Labelled) -> Iterator[tuple[int, Box, Mask | None]]:
        """Each object's label, corners and mask, for formats with no flags and one shape each."""
        objects, size = image.objects, (image.width, image.height) * 2
        for row, box in self.boxes_inside(image):
            if objects.crowd[row]:
                self.lose("crowds are left out; --crowds-are-objects keeps them", image)
                continue
            if objects.difficult[row]:
                self.lose("difficult objects become ordinary ones", image)
            mask = objects.masks[row]
            if mask is not None and not mask.to_rle(image.height, image.width).area():
                self.lose("objects whose mask has no pixels keep only their box", image)
                mask = None
            if mask is not None:
                extent = to_xyxy(np.array([mask.xywh()])).clip(0, size)
                if np.abs(extent - box).max() > _SAME_BOX:
                    self.lose("boxes that are not their mask's extent become that", image)
            self.objects += 1
            self.masks += mask is not None
            yield int(objects.labels[row]), box, mask

    def class_numbers(self, lowest: int) -> list[int]:
        """The classes' ids if the format allows them all, and otherwise numbers from 1."""
        ids = [id_key(category.id) for category in self.classes]
        numbers = [key for key in ids if isinstance(key, int) and lowest <= key <= _MAX_CLASS_ID]
        if len(numbers) < len(ids):
            numbers = list(range(1, len(ids) + 1))
        for key, number in zip(ids, numbers, strict=True):
            if key != number:
                self.losses.add("classes are numbered from 1", f"{key} to {number}")
        return numbers

    def rename_classes(self, allowed: Callable[[str], str]) -> None:
        """For formats that know a class only by its name."""
        taken, wanted = set(), set(self.names)
        for label, name in enumerate(self.names):
            new = base = allowed(name) or f"class_{label}"
            count = 1
            while new in taken or (new != name and new in wanted):
                new = f"{base}-{(count := count + 1)}"
            if new != name:
                kind = "class names that repeat, or that the format cannot spell, are changed"
                self.losses.add(kind, f"{name!r} to {new!r}")
            self.names[label] = new
            taken.add(new)

    def keep_only_names(self, allowed: Callable[[str], str]) -> None:
        """For formats with no class ids."""
        self.rename_classes(allowed)
        for category in self.classes:
            if category.id != category.name:
                self.losses.add("class ids are not kept, only names", f"{category.id}")


def xml_text(name: str) -> str:
    return _NOT_XML.sub("_", name.strip())


def new_text(path: Path) -> TextIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("x", encoding="utf-8", errors="backslashreplace", newline="\n")


def save_image(image: Labelled, folder: Path) -> None:
    if image.copy:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / image.name).open("xb") as file:
            image.copy(file)


def decimal(number: float, places: int) -> str:
    """A number with no exponent, and with no point if it is whole, since many tools call int()."""
    return f"{round(number, places) + 0.0:.{places}f}".rstrip("0").rstrip(".")


def paint(canvas: Image.Image, mask: Rle, value: int) -> None:
    x, y, width, height = map(int, mask.xywh())
    if width and height:
        inside = mask_api.decode(mask.coco())[y : y + height, x : x + width]
        canvas.paste(value, (x, y), Image.fromarray(np.ascontiguousarray(inside, bool)))
