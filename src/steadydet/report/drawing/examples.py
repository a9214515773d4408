"""Small JPEG pictures of a run's images, with their labels and detections."""

import base64
import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from steadydet.core.geometry.instances import Detections, Floats, to_xywh, to_xyxy
from steadydet.data.loading.sample import Sample, SamplePlan
from steadydet.data.pixels.decode import UnreadableImageError, decode
from steadydet.data.pixels.warp import Warp
from steadydet.data.store import shared_store
from steadydet.report.drawing.pictures import draw

_SIDE, _GAP, _QUALITY = 448, 6, 80
_MOST_MASKS = 300  # More masks would be too small to see, and slow to draw.


class Picture(NamedTuple):
    width: int
    height: int
    jpeg: bytes


class Pair(NamedTuple):
    plan: SamplePlan  # Its `store` must be set, since the labels are read from there.
    detections: Detections
    ringed: Sequence[float] | None = None  # A box to point out, as x, y, width and height.


def side_by_side(pair: Pair) -> Picture | None:
    """Labels on the left and detections on the right. Returns None if the image is unreadable."""
    plan, detections, ringed = pair
    source = plan.first
    assert plan.store
    store, (width, height) = shared_store(plan.store), map(int, source.warp.window[2:])
    zoom = _SIDE / max(width, height)
    try:
        # The budget has room to decode the image only at the size that the model saw.
        size = _zoomed((width, height), min(zoom, *source.warp.scale))
        left = decode(source.path, source.orientation, Warp(source.warp.window, *size))
        left = left.resize(_zoomed((width, height), zoom), Image.Resampling.BILINEAR)
        right, names = left.copy(), list(map(str, store.classes))
        objects = store.objects(source.image, masks=detections.masks is not None)
        masks = [mask.to_rle(height, width) for mask in objects.masks[:_MOST_MASKS] if mask]
        all_masks = masks if len(masks) == len(objects) else None
        truth = Detections(objects.xywh, objects.labels, np.ones(len(objects)), all_masks)
        if ringed:  # In a crowded image, the other objects' captions would hide this one.
            truth, detections = _touching(truth, ringed), _touching(detections, ringed)
        draw(left, zoom, _clipped(truth, (width, height)), names, scored=False)
        draw(right, zoom, _clipped(detections, (width, height)), names)
    except (UnreadableImageError, MemoryError, OSError, ValueError):
        return None
    if ringed:
        for half in (left, right):
            _ring(half, np.multiply(ringed, zoom))
    both = Image.new("RGB", (2 * left.width + _GAP, left.height), "white")
    both.paste(left)
    both.paste(right, (left.width + _GAP, 0))
    return _encoded(both)


def training_input(sample: Sample, names: Sequence[str]) -> Picture:
    """Draw a sample as the model gets it, after augmentation."""
    assert sample.targets
    image, xyxy = Image.fromarray(sample.pixels), sample.targets.xyxy.astype(np.float64)
    zoom = _SIDE / max(image.size)
    image = image.resize(_zoomed(image.size, zoom), Image.Resampling.BILINEAR)
    truth = Detections(to_xywh(xyxy), sample.targets.labels, np.ones(len(xyxy)))
    draw(image, zoom, truth, names, scored=False)
    return _encoded(image)


def as_base64(picture: Picture | None) -> str:
    return base64.b64encode(picture.jpeg).decode() if picture else ""


def _touching(detections: Detections, xywh: Sequence[float]) -> Detections:
    corners, (box,) = to_xyxy(detections.xywh), to_xyxy(np.array([xywh]))
    touches = ((corners[:, :2] <= box[2:]) & (corners[:, 2:] >= box[:2])).all(axis=1)
    return detections.select(np.flatnonzero(touches))


def _ring(image: Image.Image, xywh: Floats) -> None:
    """White with a black edge, which shows on any ground and is no class's colour."""
    centre = (xywh[:2] + xywh[2:] / 2).clip(0, image.size)
    radii, canvas = xywh[2:].clip(0, _SIDE) / 2**0.5 + 6, ImageDraw.Draw(image)
    for colour, margin, width in (("black", 1, 4), ("white", 0, 2)):
        corners = [*(centre - radii - margin), *(centre + radii + margin)]
        canvas.ellipse(corners, outline=colour, width=width)


def _clipped(detections: Detections, size: tuple[int, int]) -> Detections:
    """Clip the boxes to the image, because a label can lie far outside it."""
    starts, sides = np.hsplit(detections.xywh, 2)
    corners = np.hstack([starts, starts + sides.clip(0)]).clip(0, size * 2)
    masks = detections.masks if len(detections) <= _MOST_MASKS else None
    return Detections(to_xywh(corners), detections.labels, detections.scores, masks)


def _zoomed(size: tuple[int, int], zoom: float) -> tuple[int, int]:
    return max(round(size[0] * zoom), 1), max(round(size[1] * zoom), 1)


def _encoded(image: Image.Image) -> Picture:
    image.save(file := io.BytesIO(), "JPEG", quality=_QUALITY)
    return Picture(*image.size, file.getvalue())
