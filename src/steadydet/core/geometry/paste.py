"""A predicted soft mask, stretched over its box and thresholded straight into run lengths."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadydet.core.geometry.instances import Detections, Floats, Ints, to_xywh
from steadydet.core.geometry.masks import Rle, rle_from_toggles

THRESHOLD = 0.5


class SoftDetections(NamedTuple):
    """A model's output in the original image's pixels. Each mask is a small grid over its box."""

    size: tuple[int, int]
    xyxy: NDArray[np.float32]
    labels: Ints
    scores: Floats
    grids: NDArray[Any] | None  # An array of arrays if the grids differ in size.
    whole_pixels: bool = True
    on_corners: bool = False  # See `paste_on_corners`.

    @classmethod
    def nothing(cls, size: tuple[int, int]) -> "SoftDetections":
        none = np.zeros((0, 4), np.float32)
        return cls(size, none, np.zeros(0, np.int64), np.zeros(0), none)

    def select(self, rows: Ints) -> "SoftDetections":
        grids = None if self.grids is None else self.grids[rows]
        return self._replace(
            xyxy=self.xyxy[rows], labels=self.labels[rows], scores=self.scores[rows], grids=grids
        )

    def pasted(self, *, masks: bool = True) -> Detections:
        (width, height), rles = self.size, None
        if masks and self.grids is not None:
            draw = partial(paste, whole_pixels=self.whole_pixels)
            draw = partial(paste_on_corners) if self.on_corners else draw
            pairs = zip(self.grids, self.xyxy, strict=True)
            rles = [draw(grid, box, height, width) for grid, box in pairs]
        return Detections(to_xywh(self.xyxy.astype(np.float64)), self.labels, self.scores, rles)


def paste(
    soft: NDArray[np.floating[Any]],
    xyxy: NDArray[np.float32],
    height: int,
    width: int,
    *,
    whole_pixels: bool = True,
) -> Rle:
    """Down each pixel column, a bilinear stretch is a straight line between the soft mask's rows.
    Solving for where those lines cross the threshold needs no bitmap, however tall the box is.

    With `whole_pixels` this equals torchvision's `paste_masks_in_image(...) > 0.5`, which widens
    the box to whole pixels. That makes masks about a pixel too large, and costs small ones AP.
    """
    cells = len(soft) + 2
    padded = np.zeros((cells, cells))
    padded[1:-1, 1:-1] = soft.T
    # The box grows with the padding. float32 makes it truncate exactly as in torchvision.
    centre = (xyxy[2:] + xyxy[:2]) * np.float32(0.5)
    half = (xyxy[2:] - xyxy[:2]) * np.float32(0.5) * np.float32(cells / len(soft))
    corner, extent = centre - half, np.maximum(2 * half, 1e-3)
    if whole_pixels:
        corner = np.trunc(corner)
        extent = np.maximum(np.trunc(centre + half) - corner + 1, 1)
    (x0, y0), (box_width, box_height) = corner.tolist(), extent.tolist()

    xs = np.arange(max(math.floor(x0), 0), min(math.ceil(x0 + box_width), width))
    source = ((xs - x0 + 0.5) * cells / box_width - 0.5).clip(0, cells - 1)
    column, crossing, enters = _crossings(padded, source)
    crossing = y0 + (crossing + 0.5) * box_height / cells - 0.5
    ys = np.where(enters, np.floor(crossing) + 1, np.ceil(crossing)).astype(np.int64)
    return rle_from_toggles(xs[column] * height + ys.clip(0, height), height, width)


def paste_on_corners(
    soft: NDArray[np.floating[Any]], xyxy: NDArray[np.float32], height: int, width: int
) -> Rle:
    """TensorFlow's way: the mask's corner values lie on the box's corners, with nothing outside,
    and the image's first and last pixels lie on its edges.
    """
    x0, y0, x1, y1 = (xyxy * np.tile([(width - 1) / width, (height - 1) / height], 2)).tolist()
    last = len(soft) - 1
    xs = np.arange(max(math.ceil(x0), 0), min(math.floor(x1) + 1, width))
    source = (xs - x0) * last / max(x1 - x0, 1e-3)
    column, crossing, enters = _crossings(np.pad(soft.T.astype(float), ((0, 0), (1, 1))), source)
    crossing = y0 + (crossing - 1).clip(0, last) * (y1 - y0) / last
    ys = np.where(enters, np.ceil(crossing), np.floor(crossing) + 1).astype(np.int64)
    return rle_from_toggles(xs[column] * height + ys.clip(0, height), height, width)


def _crossings(columns: Floats, source: Floats) -> tuple[Ints, Floats, NDArray[np.bool_]]:
    """Blend `columns` at each of `source`, and find where those pass the threshold.

    Returns each crossing's place in `source`, its row with a fraction, and whether it enters.
    """
    left = np.minimum(source.astype(np.int64), len(columns) - 2)
    share = (source - left)[:, None]
    knots = columns[left] * (1 - share) + columns[left + 1] * share
    inside = knots > THRESHOLD
    column, row = np.nonzero(inside[:, 1:] != inside[:, :-1])
    above, below = knots[column, row], knots[column, row + 1]
    return column, row + (THRESHOLD - above) / (below - above), below > above
