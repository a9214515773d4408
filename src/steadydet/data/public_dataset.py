"""`steadydet.Dataset`: labelled images for a user's own PyTorch loop and DataLoader."""

import operator
import os
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image
from pycocotools import mask as mask_api

from steadydet.core.classes import Category
from steadydet.core.errors import InputError, brief, plural
from steadydet.core.geometry.instances import to_xyxy
from steadydet.core.geometry.masks import Mask, Rle
from steadydet.core.geometry.resize import Resize
from steadydet.core.reporter import SILENT, NotesTo
from steadydet.data.box_check import MIN_VISIBLE_SHARE
from steadydet.data.combining.joined_classes import join_classes
from steadydet.data.dataset import open_labels, open_split
from steadydet.data.finding.choice import find_layout
from steadydet.data.finding.ledger import left_out_labels, report_left_out
from steadydet.data.image_table import Entry, ImageTable, save_table
from steadydet.data.options import DataOptions
from steadydet.data.pixels.decode import decode, naming_image
from steadydet.data.pixels.warp import Warp
from steadydet.data.store import Store
from steadydet.formats.discovery.layout import PathLike

Target = dict[str, Any]


class Dataset:
    """A map-style data set of `(image, target)`. DataLoader workers share its labels in memory.

    `image` is an RGB Pillow image, in the frame that its labels use. `target` holds numpy arrays
    with a row for each object: `boxes` (float32 x0, y0, x1, y1 in the image's pixels, clipped to
    it), `labels` (int64 indices into `classes`, each of which has your own `id` and `name`),
    `area` (scaled with the image) and `iscrowd`. It also has your own `image_id`, and `orig_size`
    (width and height before any resizing).

    `format`, `labels`, `images`, `remap`, `cache_dir` and `quiet` are as for the commands.

    Args:
        data: a file, folder or pattern in any format that steadydet reads.
        split: "train", "val" or "test". By default, the one that `steadydet train` trains on.
            No images are held out.
        size: a limit for both sides, or the short side and the long side's limit, as in `--size`.
            A large JPEG is then never decoded whole.
        masks: "rle" adds `masks` as COCO RLEs, and "full" as one uint8 array of objects x height x
            width, as torchvision wants. With "full", give `size` too, or a large, crowded image
            takes gigabytes. `has_mask` tells which objects have a mask. The other masks are empty.
        crowds: keep crowds, which are otherwise left out.
        classes: another data set's `classes`, so that both use the same labels. The splits of
            one `data` already do.
        transforms: called with the image and the target; what it returns is the item.
    """

    def __init__(
        self,
        data: PathLike | Sequence[PathLike],
        split: str | None = None,
        *,
        size: int | tuple[int, int] | None = None,
        masks: Literal["rle", "full"] | None = None,
        crowds: bool = False,
        classes: Sequence[Category] | None = None,
        transforms: Callable[[Image.Image, Target], Any] | None = None,
        format: str | None = None,
        labels: PathLike | None = None,
        images: PathLike | None = None,
        remap: Sequence[str] = (),
        cache_dir: PathLike | None = None,
        quiet: bool = False,
    ) -> None:
        if masks not in (None, "rle", "full"):
            raise InputError(f'masks={brief(masks)}: use "rle", "full" or None.')
        self.transforms = transforms
        self._resize, self._masks, self._crowds = _resize(size), masks, crowds
        reporter = SILENT if quiet else NotesTo(_to_stderr)
        options = DataOptions(
            format=format,
            reporter=reporter,
            images=None if images is None else Path(images).expanduser(),
            remap=[remap] if isinstance(remap, str) else remap,
            cache_dir=None if cache_dir is None else Path(cache_dir),
            labels=None if labels is None else os.path.expanduser(labels),
            masks=masks is not None,
        )
        layout = find_layout(data, options)
        sources = (source for each in layout.sources.values() for source in each)
        report_left_out(left_out_labels(layout, sources, options), options)
        source = layout.training_file() if split is None else layout.named(split)
        opened = open_split(source, options)
        store = opened.store
        if masks and not store.mask_count:
            raise InputError(f"{source} has no masks. Leave out masks={masks!r}.")
        if store.crowd_count and not crowds:
            reporter.note(
                f"{source}: crowds=True would add its {plural(store.crowd_count, 'crowd')}."
            )
        if classes is None and split is not None and source != layout.training_file():
            classes = open_labels(layout.training_file(), options.without_notes()).classes
        self.classes, (_, self._labels) = join_classes([_categories(classes), store.classes])
        if classes is not None and len(self.classes) > len(classes):
            added = brief([category.name for category in self.classes[len(classes) :]])
            reporter.note(
                f"{source} has classes of its own, which are numbered after the others: {added}."
            )
        self._length, self._folders = len(opened), (store.folder, save_table(opened))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        entry, warp = self._entry(index)
        with naming_image(entry.file):
            image = decode(entry.file, entry.orientation, warp, size=(entry.width, entry.height))
        target = self.target(index)
        return self.transforms(image, target) if self.transforms else (image, target)

    def target(self, index: int) -> Target:
        """An item's target before any transform, without reading its image."""
        (entry, warp), store = self._entry(index), self._mapped[0]
        objects = store.objects(entry.image, masks=bool(self._masks))
        inside = warp.clip(to_xyxy(objects.xywh))
        boxes = warp.boxes(inside).astype(np.float32)
        visible = (inside[:, 2:] - inside[:, :2]).prod(axis=1)
        kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1) & (self._crowds | ~objects.crowd)
        with np.errstate(over="ignore"):
            kept &= visible >= MIN_VISIBLE_SHARE * objects.xywh[:, 2:].prod(axis=1)
            areas = (objects.areas * np.prod(warp.scale)).astype(np.float32)
        target: Target = {
            "boxes": boxes[kept],
            "labels": self._labels[objects.labels[kept]],
            "area": areas[kept],
            "iscrowd": objects.crowd[kept].astype(np.int64),
            "image_id": store.image_id(entry.image),
            "orig_size": np.array([entry.width, entry.height], np.int64),
        }
        if self._masks:
            masks = [objects.masks[row] for row in np.flatnonzero(kept)]
            rles = [_resized(mask, entry, warp).coco() for mask in masks]
            target["has_mask"] = np.array([mask is not None for mask in masks], bool)
            target["masks"] = rles if self._masks == "rle" else _stacked(rles, warp)
        return target

    def __getstate__(self) -> dict[str, Any]:
        """Pickling a mapped column would copy it, so a worker maps the files again."""
        return {name: value for name, value in vars(self).items() if name != "_mapped"}

    @cached_property
    def _mapped(self) -> tuple[Store, ImageTable]:
        try:
            return Store(self._folders[0]), ImageTable(self._folders[1])
        except (OSError, ValueError):
            raise InputError(
                f"The label index {self._folders[0]} is gone or damaged. Make the Dataset again."
            ) from None

    def _entry(self, index: int) -> tuple[Entry, Warp]:
        if not -self._length <= operator.index(index) < self._length:
            raise IndexError(f"index {index} is outside a data set of {self._length:,} images")
        entry = self._mapped[1][operator.index(index) % self._length]
        return entry, Warp.whole((entry.width, entry.height), self._resize)


def _categories(classes: Sequence[Category] | None) -> list[Category]:
    if not all(isinstance(category, Category) for category in classes or ()):
        raise InputError(f"classes={brief(classes)}: give another Dataset's `classes`.")
    return list(classes or ())


def _resize(size: int | tuple[int, int] | None) -> Resize | None:
    if size is None:
        return None
    sides = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sides) != 2 or not all(type(n) is int for n in sides) or not 0 < sides[0] <= sides[1]:
        raise InputError(f"size={brief(size)}: give pixels, like 640 or (800, 1333).")
    return Resize((sides[0], sides[1]))


def _resized(mask: Mask | None, entry: Entry, warp: Warp) -> Rle:
    if mask is None:
        return Rle.from_runs([warp.height * warp.width], warp.height, warp.width)
    if warp.size == (entry.width, entry.height):
        return mask.to_rle(warp.height, warp.width)
    cells = np.asfortranarray(mask.sample(warp.window, warp.height, warp.width), np.uint8)
    return Rle(warp.height, warp.width, mask_api.encode(cells)["counts"])


def _stacked(rles: Sequence[dict[str, Any]], warp: Warp) -> Any:
    bitmaps = np.zeros((len(rles), warp.height, warp.width), np.uint8)
    for row, rle in enumerate(rles):
        bitmaps[row] = mask_api.decode(rle)
    return bitmaps


def _to_stderr(line: str) -> None:
    print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), file=sys.stderr)
