"""One geometric mapping for pixels, boxes and masks: crop, resize and flips composed."""

from typing import NamedTuple

import numpy as np

from steadydet.core.instances import Floats
from steadydet.core.masks import Box


class Warp(NamedTuple):
    """Stretches `window` (xyxy, in the source's pixels) over a width x height output."""

    window: Box
    width: int
    height: int
    flip_x: bool = False
    flip_y: bool = False

    @property
    def scale(self) -> tuple[float, float]:
        x0, y0, x1, y1 = self.window
        return self.width / (x1 - x0), self.height / (y1 - y0)

    def clip(self, xyxy: Floats) -> Floats:
        """Source boxes cut to the window, still in source pixels."""
        x0, y0, x1, y1 = self.window
        return xyxy.clip((x0, y0, x0, y0), (x1, y1, x1, y1))

    def boxes(self, xyxy: Floats) -> Floats:
        moved = (xyxy - np.tile(self.window[:2], 2)) * np.tile(self.scale, 2)
        if self.flip_x:
            moved[:, [0, 2]] = self.width - moved[:, [2, 0]]
        if self.flip_y:
            moved[:, [1, 3]] = self.height - moved[:, [3, 1]]
        return moved


def fit_size(width: int, height: int, size: tuple[int, int]) -> tuple[int, int]:
    """Bring the short side to size[0], unless the long side would then pass size[1]."""
    scale = min(size[0] / min(width, height), size[1] / max(width, height))
    return max(round(width * scale), 1), max(round(height * scale), 1)
