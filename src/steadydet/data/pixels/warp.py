"""One geometric mapping for pixels, boxes and masks: crop, resize, turn and flips composed."""

from typing import NamedTuple

import numpy as np

from steadydet.core.geometry.instances import Floats
from steadydet.core.geometry.masks import Box
from steadydet.core.geometry.resize import Resize


class Warp(NamedTuple):
    """Stretches `window` (xyxy, in the source's pixels) over a width x height output."""

    window: Box
    width: int
    height: int
    flip_x: bool = False
    flip_y: bool = False
    transposed: bool = False  # The transposition comes before the flips.
    by_centre: bool = False  # Keep exactly the objects whose centres are in the window.
    image_box: Box | None = None  # The source image's edges, if the window may reach past them.
    is_pointwise: bool = False  # See `pointwise.py`.

    @classmethod
    def whole(cls, size: tuple[int, int], resize: Resize | None = None) -> "Warp":
        """All of an image of this size, with no crop and no flip."""
        if resize is None:
            return cls((0, 0, *size), *size)
        return cls((0, 0, *size), *resize.fitted(*size), is_pointwise=resize.is_pointwise)

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def untransposed_size(self) -> tuple[int, int]:
        """The output's width and height along the source's axes."""
        return (self.height, self.width) if self.transposed else (self.width, self.height)

    @property
    def scale(self) -> tuple[float, float]:
        (x0, y0, x1, y1), (width, height) = self.window, self.untransposed_size
        return width / (x1 - x0), height / (y1 - y0)

    def shifted(self, x: int, y: int) -> "Warp":
        """The same warp, of a source whose top left corner is at (x, y) in a larger image."""

        def moved(box: Box) -> Box:
            return box[0] + x, box[1] + y, box[2] + x, box[3] + y

        image_box = self.image_box and moved(self.image_box)
        return self._replace(window=moved(self.window), image_box=image_box)

    def shrunk(self, zoom: float, room: tuple[int, int], offsets: Floats) -> "Warp":
        """The output times `zoom`, cut to `room`. `offsets`, from 0 to 1, say which part stays."""
        zoomed = np.multiply(self.size, zoom)
        width, height = size = np.minimum(zoomed.round(), room).clip(1).astype(int).tolist()
        start, end = np.reshape(self.window, (2, 2))
        extent = (end - start) * np.minimum(size / zoomed, 1)[:: -1 if self.transposed else 1]
        start = start + offsets * (end - start - extent)
        window = (*start.tolist(), *(start + extent).tolist())
        return self._replace(window=window, width=width, height=height, by_centre=False)

    def clip(self, xyxy: Floats) -> Floats:
        """Source boxes cut to the window, still in source pixels."""
        for x0, y0, x1, y1 in filter(None, (self.image_box, self.window)):
            xyxy = xyxy.clip((x0, y0, x0, y0), (x1, y1, x1, y1))
        return xyxy

    def covered_part(self) -> tuple["Warp", tuple[int, int]]:
        """The warp and corner of the output pixels that the image fully covers. It may be empty."""
        start, scale = np.tile(self.window[:2], 2), np.tile(self.scale, 2)
        edges = (self.clip(np.array([self.window]))[0] - start) * scale
        edges = np.concatenate([np.ceil(edges[:2] - 1e-6), np.floor(edges[2:] + 1e-6)])
        window = edges / scale + start
        x0, y0, x1, y1 = self.boxes(window[None])[0].round().astype(int).tolist()
        covered = self._replace(window=tuple(window.tolist()), width=x1 - x0, height=y1 - y0)
        return covered, (x0, y0)

    def boxes(self, xyxy: Floats) -> Floats:
        moved = (xyxy - np.tile(self.window[:2], 2)) * np.tile(self.scale, 2)
        if self.transposed:
            moved = moved[:, [1, 0, 3, 2]]
        if self.flip_x:
            moved[:, [0, 2]] = self.width - moved[:, [2, 0]]
        if self.flip_y:
            moved[:, [1, 3]] = self.height - moved[:, [3, 1]]
        return moved
