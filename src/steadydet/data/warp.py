"""One geometric mapping for pixels, boxes and masks: crop, resize, turn and flips composed."""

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
    transposed: bool = False  # Before the flips.

    @property
    def cut_size(self) -> tuple[int, int]:
        """The output's width and height along the source's axes."""
        return (self.height, self.width) if self.transposed else (self.width, self.height)

    @property
    def scale(self) -> tuple[float, float]:
        (x0, y0, x1, y1), (width, height) = self.window, self.cut_size
        return width / (x1 - x0), height / (y1 - y0)

    def clip(self, xyxy: Floats) -> Floats:
        """Source boxes cut to the window, still in source pixels."""
        x0, y0, x1, y1 = self.window
        return xyxy.clip((x0, y0, x0, y0), (x1, y1, x1, y1))

    def boxes(self, xyxy: Floats) -> Floats:
        moved = (xyxy - np.tile(self.window[:2], 2)) * np.tile(self.scale, 2)
        if self.transposed:
            moved = moved[:, [1, 0, 3, 2]]
        if self.flip_x:
            moved[:, [0, 2]] = self.width - moved[:, [2, 0]]
        if self.flip_y:
            moved[:, [1, 3]] = self.height - moved[:, [3, 1]]
        return moved
