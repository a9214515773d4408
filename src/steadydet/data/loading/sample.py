"""Turn one job into one sample: small pixels, moved boxes and box-local masks."""

from __future__ import annotations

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
from steadydet.data.pixels.warp import Warp
from steadydet.data.store import shared_store

MASK_GRID = 56  # Twice the mask head's 28, so that a loose proposal still gets a sharp target.
_MIN_SIDE = 0.01  # In output pixels; a thinner box has no finite regression target.
NO_ROOM = "no memory to load it"
_BYTES_PER_BOX = 32


class Job(NamedTuple):
    image: int
    path: ImageFile
    orientation: int
    warp: Warp
    colour: Colour = Colour()
    seed: int = 0  # For the model's own sampling on this image.
    store: Path | None = None  # Labels are loaded only when this is set.
    masks: bool = False
    objects: int = 0

    @property
    def nbytes(self) -> int:
        """At most what the finished sample holds."""
        return 3 * self.warp.width * self.warp.height + self.objects * bytes_per_object(self.masks)


class Targets(NamedTuple):
    """In the sample's pixels. Each mask is a grid laid over its own box."""

    xyxy: NDArray[np.float32]
    labels: NDArray[np.int64]
    masks: NDArray[np.bool_]  # [objects, grid, grid]; the grid is 0 when masks are not asked for.
    has_mask: NDArray[np.bool_]
    ignored_xyxy: NDArray[np.float32]  # Crowds, and objects that the crop mostly removed.


class Sample(NamedTuple):
    job: Job
    pixels: NDArray[np.uint8]  # [height, width, 3]
    targets: Targets | None
    fault: str | None = None  # Why the image could not be decoded; it has no pixels then.

    @property
    def object_count(self) -> int:
        return len(self.targets.labels) if self.targets else 0


def bytes_per_object(masks: bool) -> int:
    return _BYTES_PER_BOX + masks * MASK_GRID**2


def failed_sample(job: Job, fault: str) -> Sample:
    return Sample(job, np.zeros((0, 0, 3), np.uint8), None, fault)


def load_if_room(job: Job) -> Sample:
    """Running out of memory is not the image's fault, so the consumer gets to try again."""
    try:
        return load_sample(job)
    except MemoryError:
        return failed_sample(job, NO_ROOM)


def load_sample(job: Job) -> Sample:
    try:
        image = _pixels(job)
    except UnreadableImageError as error:
        return failed_sample(job, str(error))
    targets = None
    if job.store is not None:
        objects = shared_store(job.store).objects(job.image, masks=job.masks)
        targets = warp_objects(objects, job.warp, MASK_GRID if job.masks else 0)
    return Sample(job, np.asarray(image), targets)


def _pixels(job: Job) -> Image.Image:
    """Of a zoom-out only the result is made, never the enlarged canvas."""
    if job.warp.image is None:
        return decode(job.path, job.orientation, job.warp, job.colour)
    canvas = Image.new("RGB", (job.warp.width, job.warp.height), job.warp.fill)
    inner, corner = job.warp.inner()
    if min(inner.width, inner.height) > 0:
        canvas.paste(decode(job.path, job.orientation, inner, job.colour), corner)
    return canvas


def warp_objects(objects: Objects, warp: Warp, grid: int) -> Targets:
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
    moved = warp.boxes(boxes).astype(np.float32)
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
    # What a crop leaves of a shape can be much smaller than what it leaves of the box.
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
