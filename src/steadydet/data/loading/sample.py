"""Turn a plan into a sample: resized pixels, moved boxes, and a small mask for each box."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from steadydet.core.geometry.instances import Floats, Objects, to_xyxy
from steadydet.core.geometry.masks import Mask
from steadydet.data.box_check import MIN_VISIBLE_SHARE
from steadydet.data.pixels.colour import Colour
from steadydet.data.pixels.decode import UnreadableImageError, decode
from steadydet.data.pixels.embedded import ImageFile
from steadydet.data.pixels.pointwise import decode_pointwise
from steadydet.data.pixels.warp import Warp
from steadydet.data.store import shared_store

MASK_GRID = 56  # Twice the mask head's 28, so that a loose proposal still gets a sharp target.
_MIN_SIDE = 0.01  # In output pixels; a thinner box has no finite regression target.
NO_ROOM = "no memory to load it"
MOST_PLACEMENTS = 1  # In any training sample. The memory plan allows for the objects of all.
_BYTES_PER_BOX = 32


class Placement(NamedTuple):
    """One source image, and where it goes in a sample."""

    image: int  # The image's row in the store.
    path: ImageFile
    orientation: int
    warp: Warp
    colour: Colour = Colour()
    corner: tuple[int, int] = (0, 0)  # Where the top left of the warp's output goes.
    objects: int = 0
    labelled_size: tuple[int, int] | None = None  # An image of another size has been replaced.

    def decoded(self, warp: Warp) -> Image.Image:
        if not warp.is_pointwise:
            return decode(self.path, self.orientation, warp, self.colour, self.labelled_size)
        pixels = decode_pointwise(
            self.path, self.orientation, warp, self.labelled_size, exact=False
        )
        return self.colour.apply(Image.fromarray(pixels.round().astype(np.uint8)))

    def as_floats(self) -> NDArray[np.float32]:
        size = self.labelled_size
        return decode_pointwise(self.path, self.orientation, self.warp, size, exact=True)


class SamplePlan(NamedTuple):
    """All that a worker needs to make one sample. Every random choice has been made."""

    size: tuple[int, int]
    placements: tuple[Placement, ...]
    fill: tuple[int, int, int] = (0, 0, 0)  # The colour of pixels that no image covers.
    store: Path | None = None  # Labels are loaded only when this is set.
    masks: bool = False
    seed: int = 0  # For the random choices that the model makes on this sample.

    @property
    def first(self) -> Placement:
        """The placement whose image names the sample in results and messages."""
        return self.placements[0]

    @property
    def has_float_pixels(self) -> bool:
        """Whether this is for one of TensorFlow's networks to detect in."""
        return self.store is None and any(each.warp.is_pointwise for each in self.placements)

    @property
    def nbytes(self) -> int:
        objects = sum(placement.objects for placement in self.placements)
        return sample_bytes(self.size[0] * self.size[1], objects, self.masks, self.has_float_pixels)


class Targets(NamedTuple):
    """A sample's labels, in the sample's pixels. Each mask is a grid laid over its box."""

    xyxy: NDArray[np.float32]
    labels: NDArray[np.int64]
    masks: NDArray[np.bool_]  # [objects, grid, grid]; the grid is 0 when masks are not asked for.
    has_mask: NDArray[np.bool_]
    ignored_xyxy: NDArray[np.float32]  # Crowds, and objects that the crop mostly removed.


class Sample(NamedTuple):
    plan: SamplePlan
    pixels: NDArray[np.uint8] | NDArray[np.float32]  # [height, width, 3]
    targets: Targets | None
    fault: str | None = None  # Why decoding failed. Such a sample has no pixels.

    @property
    def object_count(self) -> int:
        return len(self.targets.labels) if self.targets else 0


def sample_bytes(pixels: int, objects: int, masks: bool, floats: bool = False) -> int:
    """An upper bound on the size of a finished sample."""
    return (12 if floats else 3) * pixels + objects * (_BYTES_PER_BOX + masks * MASK_GRID**2)


def failed_sample(plan: SamplePlan, fault: str) -> Sample:
    return Sample(plan, np.zeros((0, 0, 3), np.uint8), None, fault)


def load_if_room(plan: SamplePlan) -> Sample:
    """Running out of memory gives the fault NO_ROOM, so that the caller can make room and retry."""
    try:
        return load_sample(plan)
    except MemoryError:
        return failed_sample(plan, NO_ROOM)


def load_sample(plan: SamplePlan) -> Sample:
    try:
        image = plan.first.as_floats() if plan.has_float_pixels else _pixels(plan)
    except UnreadableImageError as error:
        return failed_sample(plan, str(error))
    return Sample(plan, np.asarray(image), _targets(plan, plan.store) if plan.store else None)


def _pixels(plan: SamplePlan) -> Image.Image:
    first, *others = plan.placements
    if not others and first.warp.size == plan.size and first.warp.image_box is None:
        return first.decoded(first.warp)
    # A zoom-out pastes the shrunken image here, so its enlarged surround is never allocated.
    canvas = Image.new("RGB", plan.size, plan.fill)
    for placement in plan.placements:
        warp, (x, y) = placement.warp.covered_part()
        if min(warp.size) > 0:
            image = placement.decoded(warp)
            canvas.paste(image, (placement.corner[0] + x, placement.corner[1] + y))
    return canvas


def _targets(plan: SamplePlan, store: Path) -> Targets:
    parts, grid = [], MASK_GRID if plan.masks else 0
    for placement in plan.placements:
        objects = shared_store(store).objects(placement.image, masks=plan.masks)
        parts.append(warp_objects(objects, placement.warp, grid, placement.corner))
    return Targets(*map(np.concatenate, zip(*parts, strict=True)))


def warp_objects(objects: Objects, warp: Warp, grid: int, corner: tuple[int, int]) -> Targets:
    whole = to_xyxy(objects.xywh)
    boxes = warp.clip(whole)
    masks = np.zeros((len(objects), grid, grid), bool)
    present = _has_size(boxes, warp)
    for row in np.flatnonzero(present & ~objects.crowd):
        if (mask := objects.masks[row]) is not None:
            cropped = np.abs(boxes[row] - whole[row]).max() > 1
            boxes[row], masks[row] = _mask_in_box(mask, boxes[row], grid, tighten=cropped)
    present &= _has_size(boxes, warp)
    hidden = _area(boxes) < MIN_VISIBLE_SHARE * _area(whole)
    if warp.by_centre:
        centres = (whole[:, :2] + whole[:, 2:]) / 2
        centred = ((warp.window[:2] < centres) & (centres < warp.window[2:])).all(axis=1)
        present &= centred | objects.crowd
        hidden[:] = False
    ignored = present & (objects.crowd | hidden)
    kept = present & ~ignored
    moved = (warp.boxes(boxes) + np.tile(corner, 2)).astype(np.float32)
    masks = masks.transpose(0, 2, 1) if warp.transposed else masks
    flipped = masks[kept, :: -1 if warp.flip_y else 1, :: -1 if warp.flip_x else 1]
    has_mask = np.array([mask is not None for mask in objects.masks], bool)
    return Targets(
        moved[kept], objects.labels[kept], flipped.copy(), has_mask[kept], moved[ignored]
    )


def _mask_in_box(
    mask: Mask, box: Floats, grid: int, *, tighten: bool
) -> tuple[Floats, NDArray[np.bool_]]:
    cells = mask.sample(tuple(box.tolist()), grid, grid)
    if not tighten:
        return box, cells
    # After a crop the shape may fill only a corner of its clipped box, so shrink the box to it.
    rows, columns = np.flatnonzero(cells.any(axis=1)), np.flatnonzero(cells.any(axis=0))
    if not len(rows):
        return np.zeros(4), cells
    edges = np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1]) / grid
    tight = np.tile(box[:2], 2) + edges * np.tile(box[2:] - box[:2], 2)
    return _mask_in_box(mask, tight, grid, tighten=False)


def _has_size(xyxy: Floats, warp: Warp) -> NDArray[np.bool_]:
    return ((xyxy[:, 2:] - xyxy[:, :2]) * warp.scale).min(axis=1) > _MIN_SIDE


def _area(xyxy: Floats) -> Floats:
    return (xyxy[:, 2:] - xyxy[:, :2]).prod(axis=1)
