"""Instance masks alone: a picture of numbers for each image, or a picture for each object."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from steadydet.core.geometry.masks import Rle, indexed_masks, placed_bitmap
from steadydet.core.limits import MAX_OBJECTS_PER_IMAGE, too_many_objects
from steadydet.formats import outlines
from steadydet.formats.mask_colours import read_values
from steadydet.formats.pairing import Finder, entries, names_in
from steadydet.formats.parsing.text import placed
from steadydet.formats.sheets import Item, Reader, Reading, Shape, Sheet
from steadydet.formats.split_names import UNNAMED, split_of
from steadydet.formats.survey import MASK_SUFFIXES, MASK_WORD

_CLASS = "object"
_AFFIX = re.compile(r"[-_. ]+(masks?|gt|seg\w*|inst\w*|labels?)$|^(mask|gt|seg|label)[-_ ]+", re.I)
_OF_CLASSES = re.compile(r"class|semantic|visuali", re.I)
_FLAT_SHARE = 0.8  # In a mask, unlike a photograph, most pixels equal their neighbour.
_VOID = 255
_LEAST_EDGE_PIXELS = 16
_SMOOTHED = "masks with soft edges are cut at half their brightest value, and are one object each"
_IN_PIECES = (
    "objects in separate pieces count as one; if a mask's values are classes, it holds no instances"
)


def recognises(path: Path) -> bool:
    is_semantic = _OF_CLASSES.search(path.parent.name) or os.path.exists(
        path.with_name("_classes.csv")
    )
    with suppress(ValueError):
        if not is_semantic and _Pairing(path.parent, Finder()).image_of(path):
            values, _ = read_values(path)
            return bool(
                np.count_nonzero(values[:, 1:] == values[:, :-1])
                >= _FLAT_SHARE * values[:, 1:].size
            )
    return False


class _Pairing:
    """Finds the image that each mask in a folder belongs to."""

    def __init__(self, folder: Path, finder: Finder) -> None:
        self._folder, self._finder = folder, finder
        # The nearest folder whose name speaks of masks. The images are beside that folder.
        named = (each for each in (folder, *folder.parents[:2]) if MASK_WORD.search(each.name))
        self._top = next(named, None)
        self._near = [folder] if self._top is None else list(self._image_folders(self._top))

    def _image_folders(self, top: Path) -> Iterator[Path]:
        inner, split = self._folder.relative_to(top), split_of(top.name)
        names = sorted(entry.name for entry in entries(top.parent) if os.path.isdir(entry))
        names = [name for name in names if not MASK_WORD.search(name)]
        names = [name for name in names if split == UNNAMED or split_of(name) in (split, UNNAMED)]
        names.sort(key=lambda name: not re.search("im(a?g)", name, re.I))
        bases = [*(top.parent / name for name in names), top.parent]
        for base in [self._finder.images] if self._finder.images else bases:
            yield from dict.fromkeys([base / inner, base / inner.parent, base])

    def image_of(self, mask: Path) -> tuple[Path, str | None] | None:
        """The image, and the class if this file holds a single object."""
        stem, bare = mask.stem, _AFFIX.sub("", mask.stem)
        if "mask" in stem.lower():
            if bare != stem and (image := self._beside(bare, ("", "_img"))):
                return image, None
        elif self._top is None or self.has_mask(mask):
            return None
        # A folder for each image: masks/ID/*.png, or ID/masks/*.png as in the Data Science Bowl.
        owners = [self._folder.name, self._top.parent.name] if self._top else []
        for name in (stem, bare):
            if (image := self._named(name, mask)) and not any(
                self._named(owner, mask) for owner in owners
            ):
                return image, None
        for owner in owners:
            if image := self._named(owner, mask):
                return image, None if bare == owner else _CLASS
        for gap in reversed(list(re.finditer("[-_]", stem))):  # As in IMAGE_CLASS_NUMBER.png.
            if image := self._named(stem[: gap.start()], mask):
                rest = re.sub(r"(^|[-_])(\d+|masks?)(?=$|[-_])", "", stem[gap.end() :], flags=re.I)
                return image, rest.strip("-_") or _CLASS
        return None

    def has_mask(self, picture: Path) -> bool:
        """Whether this is an image, with its mask beside it."""
        return bool(self._beside(picture.stem.removesuffix("_img"), ("_mask", "_masks")))

    def _beside(self, stem: str, endings: tuple[str, ...]) -> Path | None:
        """A picture in this very folder, where images and masks lie together."""
        found = (self._finder.named(self._folder, stem + ending) for ending in endings)
        return next((file for files in found for file in files), None)

    def _named(self, stem: str, mask: Path) -> Path | None:
        found = (file for folder in self._near for file in self._finder.named(folder, stem))
        return next(
            (
                file
                for file in found
                if file != mask and (self._top or "mask" not in file.name.lower())
            ),
            None,
        )


def _items(reading: Reading) -> Iterator[Item]:
    folders: dict[Path, list[Path]] = {}
    for part in reading.source.parts:
        files = [part / name for name in names_in(part, MASK_SUFFIXES)] if part.is_dir() else [part]
        folders.setdefault(part if part.is_dir() else part.parent, []).extend(files)
    for folder, files in folders.items():
        pairing, masks = _Pairing(folder, reading.finder), dict[Path, list[Path]]()
        for file in files:
            if paired := pairing.image_of(file):
                masks.setdefault(paired[0], []).append(file)
            elif MASK_WORD.search(f"{folder.name} {file.name}") and not pairing.has_mask(file):
                reading.problems.add(
                    "masks whose image is not found are left out", reading.place(file)
                )
        yield from (Item(None, (image,), tuple(own)) for image, own in masks.items())


def _read(item: Item, reading: Reading) -> Iterator[Sheet]:
    (image,), shapes, size = item.images, list[Shape](), (0, 0)
    pairing = _Pairing(item.companions[0].parent, reading.finder)
    for file in item.companions:
        with placed(file, f"for {image.name}"):
            values, are_colours = read_values(file)
            if size not in ((0, 0), values.shape[::-1]):
                raise ValueError(f"its size differs from that of {item.companions[0].name}")
        size, (_, name) = (values.shape[1], values.shape[0]), pairing.image_of(file) or (None, None)
        is_smoothed = not name and _is_smoothed(values)
        if is_smoothed:
            reading.problems.add(_SMOOTHED, reading.place(file))
        if name or is_smoothed:  # Half the brightest value marks the edge of a smoothed mask.
            masks = [placed_bitmap(values > values.max() // 2, 0, 0, *values.shape)]
        else:
            masks = _numbered(file, values, are_colours)
        for mask in filter(Rle.area, masks):
            shape = outlines.masked(len(shapes) + 1, name or _CLASS, mask)
            shapes.append(
                shape._replace(faults=(_IN_PIECES,)) if not name and _has_gap(mask) else shape
            )
    yield Sheet(
        str(item.companions[0]),
        image.name,
        size,
        reading.place(item.companions[0]),
        shapes,
        file=image,
    )


def _numbered(file: Path, values: np.ndarray, are_colours: bool) -> list[Rle]:
    masks: dict[int, Rle] = {}
    for value, mask in indexed_masks(values):
        if len(masks) > MAX_OBJECTS_PER_IMAGE:
            raise too_many_objects(file)
        masks[value] = mask
    masks.pop(0, None)
    if not are_colours and 1 in masks and _VOID - 1 not in masks:  # As in VOC, it marks outlines.
        masks.pop(_VOID, None)
    return list(masks.values())


def _is_smoothed(values: np.ndarray) -> bool:
    """Whether the values between the darkest and the brightest form thin edges, and no areas."""
    corner = values[:-1, :-1]
    is_between = (corner > 0) & (corner < values.max())
    is_flat = (corner == values[1:, :-1]) & (corner == values[:-1, 1:])
    edges = np.count_nonzero(is_between)
    return bool(edges > _LEAST_EDGE_PIXELS and np.count_nonzero(is_between & is_flat) < edges / 10)


def _has_gap(mask: Rle) -> bool:
    """Whether an empty column or row lies between two parts of the mask."""
    ends = mask.runs().cumsum()
    (lefts, tops), (rights, bottoms) = (
        np.divmod(pixels, mask.height) for pixels in (ends[:-1:2], ends[1::2] - 1)
    )
    if (lefts[1:] > rights[:-1] + 1).any():
        return True
    order = tops.argsort()
    has_empty_row = (tops[order][1:] > np.maximum.accumulate(bottoms[order])[:-1] + 1).any()
    return bool(has_empty_row and (lefts == rights).all())


READER = Reader(_read, "{image} object {number}", _items)
