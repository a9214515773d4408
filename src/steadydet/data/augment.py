"""Draw one image's augmentation: a single warp and a single colour change."""

import math
from dataclasses import dataclass

import numpy as np

from steadydet.core.instances import Floats
from steadydet.core.resize import Resize
from steadydet.data.colour import Colour
from steadydet.data.warp import Warp

_CUT_TRIES = 100


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """See `AugmentConfig`. The defaults here change nothing."""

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
    grey: float = 0.0

    @property
    def largest_zoom(self) -> float:
        """Roughly how much more finely than usual an image may have to be decoded."""
        return self.scale[1] * (math.sqrt(2 / self.cut_area[0]) if self.cut else 1)

    def warp(
        self,
        size: tuple[int, int],
        xyxy: Floats,
        resize: Resize,
        turn: bool,
        rng: np.random.Generator,
    ) -> Warp:
        """The output is never larger than the plain one, so stored sizes alone give the canvas."""
        origin, source = np.zeros(2), np.array(size, np.float64)
        nominal = np.array(resize.fitted(*size[:: -1 if turn else 1]))[:: -1 if turn else 1]
        filled = nominal.astype(np.float64)
        if self.cut and rng.random() < self.cut:
            origin, source = self._cut(source, xyxy, rng)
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
        return Warp(window, width, height, bool(flip_x), bool(flip_y) != turn, turn)

    def colour(self, rng: np.random.Generator) -> Colour:
        ranges = (self.brightness, self.contrast, self.saturation, self.hue)
        colour = Colour(*(rng.uniform(-1, 1, 4) * ranges).tolist())
        return (
            colour._replace(saturation=-1.0) if self.grey and rng.random() < self.grey else colour
        )

    def _cut(self, size: Floats, xyxy: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """A corner and an extent that cover enough of some object, or else the whole image."""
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
