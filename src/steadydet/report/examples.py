"""Small JPEG pictures of a run's images, with their labels and detections."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from steadydet.core.geometry.instances import Detections, to_xywh
from steadydet.data.loading.sample import Job, Sample
from steadydet.data.pixels.decode import UnreadableImageError, decode
from steadydet.data.pixels.warp import Warp
from steadydet.data.store import shared_store
from steadydet.report.pictures import draw

_SIDE, _GAP, _QUALITY = 448, 6, 80
_MOST_MASKS = 300  # More are too small to see here, and slow to draw.


class Picture(NamedTuple):
    width: int
    height: int
    jpeg: bytes


class Pair(NamedTuple):
    job: Job  # With its store.
    found: Detections


def side_by_side(pair: Pair) -> Picture | None:
    """The truth on the left and the detections on the right, unless the image is unreadable."""
    job, found = pair
    assert job.store
    store, (width, height) = shared_store(job.store), map(int, job.warp.window[2:])
    zoom = _SIDE / max(width, height)
    try:
        # No larger than the model saw it, since the budget has room to decode only that.
        size = _zoomed((width, height), min(zoom, *job.warp.scale))
        left = decode(job.path, job.orientation, Warp(job.warp.window, *size))
        left = left.resize(_zoomed((width, height), zoom), Image.Resampling.BILINEAR)
        right, names = left.copy(), [str(own.name or own.id) for own in store.classes]
        objects = store.objects(job.image, masks=found.masks is not None)
        masks = [mask.to_rle(height, width) for mask in objects.masks[:_MOST_MASKS] if mask]
        whole = masks if len(masks) == len(objects) else None
        truth = Detections(objects.xywh, objects.labels, np.ones(len(objects)), whole)
        for picture, own in ((left, truth), (right, found)):
            draw(picture, zoom, _drawable(own, (width, height)), names, scored=own is found)
    except (UnreadableImageError, MemoryError, OSError, ValueError):
        return None
    both = Image.new("RGB", (2 * left.width + _GAP, left.height), "white")
    both.paste(left)
    both.paste(right, (left.width + _GAP, 0))
    return _encoded(both)


def training_input(sample: Sample, names: Sequence[str]) -> Picture:
    """As the model gets it, after augmentation."""
    assert sample.targets
    image, xyxy = Image.fromarray(sample.pixels), sample.targets.xyxy.astype(np.float64)
    zoom = _SIDE / max(image.size)
    image = image.resize(_zoomed(image.size, zoom), Image.Resampling.BILINEAR)
    truth = Detections(to_xywh(xyxy), sample.targets.labels, np.ones(len(xyxy)))
    draw(image, zoom, truth, names, scored=False)
    return _encoded(image)


def _drawable(found: Detections, size: tuple[int, int]) -> Detections:
    """A label can lie far outside its image."""
    corners = np.hstack([found.xywh[:, :2], found.xywh[:, :2] + found.xywh[:, 2:].clip(0)])
    masks = found.masks if len(found) <= _MOST_MASKS else None
    return Detections(to_xywh(corners.clip(0, size * 2)), found.labels, found.scores, masks)


def _zoomed(size: tuple[int, int], zoom: float) -> tuple[int, int]:
    return max(round(size[0] * zoom), 1), max(round(size[1] * zoom), 1)


def _encoded(image: Image.Image) -> Picture:
    image.save(file := io.BytesIO(), "JPEG", quality=_QUALITY)
    return Picture(*image.size, file.getvalue())
