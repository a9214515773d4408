"""Draw one image's augmentation: a single warp and a single colour change."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.random import Generator

from steadydet.core.geometry.instances import Floats
from steadydet.core.geometry.resize import Resize
from steadydet.data.pixels.colour import Colour
from steadydet.data.pixels.warp import Warp

_CUT_TRIES = 100
_IOU_CROP_TRIES, _IOU_CROP_DRAWS = 40, 20
_STRONG = ("mosaic", "mixup", "copy_paste", "rotate", "blur")
_WHEN_STOPPED: dict[str, dict[str, Any]] = {
    "colour": {"colour_chance": 0.0, "shuffle_channels": 0.0},
    "zoom_out": {"zoom_out": 0.0},
    "iou_crop": {"iou_crop": 0.0},
    "flip": {"flip": 0.0, "vertical_flip": 0.0},
}


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """`AugmentConfig` documents these fields. The defaults here leave an image unchanged."""

    flip: float = 0.0
    vertical_flip: float = 0.0
    rotate90: float = 0.0
    scale: tuple[float, float] = (1.0, 1.0)
    scale_draw: str = "log"
    crop: float = 1.0
    cut: float = 0.0
    cut_area: tuple[float, float] = (0.1, 1.0)
    cut_aspect: tuple[float, float] = (0.5, 2.0)
    cut_cover: tuple[float, ...] = (0.0,)
    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0
    colour_chance: float = 1.0
    grey: float = 0.0
    shuffle_channels: float = 0.0
    zoom_out: float = 0.0
    zoom_out_sides: tuple[float, float] = (1.0, 4.0)
    fill: tuple[int, int, int] = (0, 0, 0)
    iou_crop: float = 0.0
    iou_crop_sides: tuple[float, float] = (0.3, 1.0)
    iou_crop_overlaps: tuple[float, ...] = (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1)
    stop_epoch: int | None = None
    stop_sample: int | None = None
    stopped: tuple[str, ...] = ()
    batch_scales: tuple[float, ...] = ()
    batch_scales_stop_epoch: int | None = None
    mosaic: float = 0.0
    mixup: float = 0.0
    copy_paste: float = 0.0
    rotate: float = 0.0
    blur: float = 0.0
    mosaic_scale: tuple[float, float] = (0.5, 1.0)
    pasted_objects: int = 8
    rotate_degrees: float = 15.0
    blur_sigma: tuple[float, float] = (0.3, 1.5)
    strong_until: float = 0.85
    tile_background: float = 0.2

    @property
    def is_strong(self) -> bool:
        return any(getattr(self, name) for name in _STRONG)

    def most_objects(self, in_an_image: int) -> int:
        """The most objects in a sample, which may join several images."""
        images = (4 if self.mosaic else 1) + bool(self.mixup)
        return images * in_an_image + self.pasted_objects * bool(self.copy_paste)

    @property
    def largest_zoom(self) -> float:
        """Roughly the most that crops and scaling magnify an image. Decoding needs that detail."""
        by_cut = math.sqrt(2 / self.cut_area[0]) if self.cut else 1
        return self.scale[1] * by_cut / (self.iou_crop_sides[0] if self.iou_crop else 1)

    def active_at(self, epoch: int, sample: int, share_of_run: float) -> "Augmentation":
        """These settings, with augmentations past their stop point switched off."""
        changes: dict[str, Any] = dict.fromkeys(
            _STRONG if share_of_run >= self.strong_until else (), 0
        )
        if _reached(epoch, self.stop_epoch) or _reached(sample, self.stop_sample):
            for name in self.stopped:
                changes |= _WHEN_STOPPED[name]
        if _reached(epoch, self.batch_scales_stop_epoch):
            changes["batch_scales"] = ()
        return replace(self, **changes)

    def warp(
        self,
        size: tuple[int, int],
        xyxy: Floats,
        resize: Resize,
        turn: bool,
        rng: Generator,
    ) -> Warp:
        """Draw a warp. Its output is never larger than a plain resize, so it fits the canvas."""
        origin, source = np.zeros(2), np.array(size, np.float64)
        nominal = np.array(resize.fitted(*size[:: -1 if turn else 1]))[:: -1 if turn else 1]
        filled = nominal.astype(np.float64)
        zooms_out = bool(self.zoom_out) and rng.random() < self.zoom_out
        if zooms_out:
            larger = source * rng.uniform(*self.zoom_out_sides)
            origin, source = -rng.random(2) * (larger - source), larger
        by_centre = bool(self.iou_crop) and rng.random() < self.iou_crop
        cuts = bool(self.cut) and rng.random() < self.cut
        for crop in [self._iou_crop] * by_centre + [self._cut] * cuts:
            corner, source = crop(source, xyxy - np.tile(origin, 2), rng)
            origin = origin + corner
            filled = source * (nominal / source).min() if resize.mode == "fit" else filled
        by_log = self.scale_draw == "log"
        zoomed = filled * (
            np.exp(rng.uniform(*np.log(self.scale))) if by_log else rng.uniform(*self.scale)
        )
        output = np.minimum(zoomed * rng.uniform(self.crop, 1, 2), nominal).round().clip(1)
        extent = np.minimum(output / zoomed, 1) * source
        x, y = origin + rng.random(2) * (source - extent)
        flip_x, flip_y = rng.random(2) < (self.flip, self.vertical_flip)
        window = (float(x), float(y), float(x + extent[0]), float(y + extent[1]))
        width, height = map(int, output[:: -1 if turn else 1])
        # A quarter turn anticlockwise is a transposition, then a flip from top to bottom.
        warp = Warp(window, width, height, bool(flip_x), bool(flip_y) != turn, turn, by_centre)
        image_box = (0, 0, *size) if zooms_out else None
        return warp._replace(image_box=image_box, is_pointwise=resize.is_pointwise)

    def colour(self, rng: Generator) -> Colour:
        ranges = (self.brightness, self.contrast, self.saturation, self.hue)
        changes = rng.uniform(-1, 1, 4) * ranges
        if self.colour_chance < 1:
            changes *= rng.random(4) < self.colour_chance
        colour = Colour(*changes.tolist())
        if self.shuffle_channels and rng.random() < self.shuffle_channels:
            colour = colour._replace(channels=tuple(rng.permutation(3).tolist()))
        if self.grey and rng.random() < self.grey:
            colour = colour._replace(saturation=-1.0)
        return colour

    def _iou_crop(self, size: Floats, xyxy: Floats, rng: Generator) -> tuple[Floats, Floats]:
        """The corner and size of a crop that holds an object's centre and overlaps it enough."""
        centres = (xyxy[:, :2] + xyxy[:, 2:]) / 2
        areas = (xyxy[:, 2:] - xyxy[:, :2]).prod(axis=1)
        for least_iou in rng.choice(self.iou_crop_overlaps, _IOU_CROP_DRAWS * bool(len(xyxy))):
            if least_iou >= 1:
                break
            extents = rng.uniform(*self.iou_crop_sides, (_IOU_CROP_TRIES, 1, 2)) * size
            starts = rng.random(extents.shape) * (size - extents)
            ends, aspects = starts + extents, extents[:, 0, 0] / extents[:, 0, 1]
            centred = ((starts < centres) & (centres < ends)).all(axis=2)
            shared = (np.minimum(ends, xyxy[:, 2:]) - np.maximum(starts, xyxy[:, :2])).prod(axis=2)
            overlaps = shared >= least_iou * (extents.prod(axis=2) + areas - shared)
            fits = (centred & overlaps).any(axis=1) & (aspects == aspects.clip(*self.cut_aspect))
            if fits.any():
                return starts[fits.argmax(), 0], extents[fits.argmax(), 0]
        return np.zeros(2), size

    def _cut(self, size: Floats, xyxy: Floats, rng: Generator) -> tuple[Floats, Floats]:
        """The corner and size of a crop that covers enough of an object, or of the whole image."""
        cover = rng.choice(self.cut_cover) if len(xyxy) else 0.0
        areas = rng.uniform(*self.cut_area, _CUT_TRIES) * size.prod()
        aspects = rng.uniform(*self.cut_aspect, _CUT_TRIES)
        extents = np.sqrt(np.stack([areas * aspects, areas / aspects], axis=1))
        corners = rng.random((_CUT_TRIES, 2)) * (size - extents)
        fits = (extents <= size).all(axis=1)
        wanted = cover * (xyxy[:, 2:] - xyxy[:, :2]).prod(axis=1)
        for corner, extent in zip(corners[fits], extents[fits], strict=True):
            inside = xyxy.clip(np.tile(corner, 2), np.tile(corner + extent, 2))
            covered = (inside[:, 2:] - inside[:, :2]).prod(axis=1)
            if not cover or ((covered >= wanted) & (covered > 0)).any():
                return corner, extent
        return np.zeros(2), size


def _reached(count: int, limit: int | None) -> bool:
    return limit is not None and count >= limit
