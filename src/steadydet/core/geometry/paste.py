"""A predicted soft mask, stretched over its box and thresholded straight into run lengths."""

import math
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
            rles = [
                paste(grid, box, height, width, whole_pixels=self.whole_pixels)
                for grid, box in zip(self.grids, self.xyxy, strict=True)
            ]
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
    left = np.minimum(source.astype(np.int64), cells - 2)
    share = (source - left)[:, None]
    knots = padded[left] * (1 - share) + padded[left + 1] * share

    inside = knots > THRESHOLD
    column, row = np.nonzero(inside[:, 1:] != inside[:, :-1])
    above, below = knots[column, row], knots[column, row + 1]
    crossing = y0 + (row + (THRESHOLD - above) / (below - above) + 0.5) * box_height / cells - 0.5
    ys = np.where(below > above, np.floor(crossing) + 1, np.ceil(crossing)).astype(np.int64)
    return rle_from_toggles(xs[column] * height + ys.clip(0, height), height, width)
