"""Masks as polygons or run lengths. Nothing here makes a bitmap the size of the image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as mask_api

Box = tuple[float, float, float, float]
MAX_PIXELS = 2**31 - 1  # pycocotools counts pixels in 32 bits.


class Rle(NamedTuple):
    """COCO's compressed run lengths: column by column, background first."""

    height: int
    width: int
    counts: bytes

    @classmethod
    def from_runs(cls, runs: Sequence[int] | NDArray[np.int64], height: int, width: int) -> Rle:
        coded = mask_api.frPyObjects({"size": [height, width], "counts": runs}, height, width)
        return cls(height, width, coded["counts"])

    def coco(self) -> dict[str, Any]:
        return {"size": [self.height, self.width], "counts": self.counts}

    def runs(self) -> NDArray[np.int64]:
        """Decode the counts. Raises ValueError unless they cover the image exactly."""
        groups = np.frombuffer(self.counts, np.uint8).astype(np.int64) - 48
        if not len(groups) or (groups >> 6).any() or groups[-1] & 0x20:
            raise ValueError("its counts are not a COCO run-length string")
        last = np.flatnonzero(groups < 0x20)
        first = np.concatenate([[0], last[:-1] + 1])
        lengths = last - first + 1
        if lengths.max() > 7:  # More groups would overflow, here and in pycocotools.
            raise ValueError("its counts hold a run that is negative or too long")
        shifts = 5 * (np.arange(len(groups)) - np.repeat(first, lengths))
        runs = np.add.reduceat((groups & 0x1F) << shifts, first)
        runs -= (groups[last] >> 4) << (5 * lengths)  # The last group carries the sign.
        runs[1::2] = runs[1::2].cumsum()  # From the fourth on, a run is stored as a difference.
        runs[2::2] = runs[2::2].cumsum()
        check_runs(runs, self.height, self.width)
        return runs

    def area(self) -> float:
        return float(mask_api.area(self.coco()))

    def xywh(self) -> Box:
        return tuple(mask_api.toBbox(self.coco()).tolist())

    def to_rle(self, height: int, width: int) -> Rle:
        return self

    def sample(self, xyxy: Box, rows: int, columns: int) -> NDArray[np.bool_]:
        """The mask at the cell centres of a grid laid over a box."""
        x0, y0, x1, y1 = xyxy
        xs = np.floor(x0 + (np.arange(columns) + 0.5) * (x1 - x0) / columns).astype(np.int64)
        ys = np.floor(y0 + (np.arange(rows) + 0.5) * (y1 - y0) / rows).astype(np.int64)
        positions = xs.clip(0, self.width - 1)[:, None] * self.height + ys.clip(0, self.height - 1)
        return (np.searchsorted(self.runs().cumsum(), positions, side="right") & 1 == 1).T


class Polygons(NamedTuple):
    """The union of rings, each a flat x, y, x, y... sequence of at least three points."""

    rings: Sequence[Sequence[float] | NDArray[np.float64]]

    def xywh(self) -> Box:
        points = np.concatenate(self.rings).reshape(-1, 2)
        (x0, y0), (x1, y1) = points.min(axis=0).tolist(), points.max(axis=0).tolist()
        return x0, y0, x1 - x0, y1 - y0

    def area(self) -> float:
        total = 0.0
        for ring in self.rings:
            xs, ys = np.asarray(ring).reshape(-1, 2).T
            total += abs(float(xs @ np.roll(ys, 1) - ys @ np.roll(xs, 1))) / 2
        return total

    def to_rle(self, height: int, width: int) -> Rle:
        parts = mask_api.frPyObjects(list(self.rings), height, width)
        return Rle(height, width, mask_api.merge(parts)["counts"])

    def sample(self, xyxy: Box, rows: int, columns: int) -> NDArray[np.bool_]:
        """The mask at the cell centres of a grid laid over a box."""
        x0, y0, x1, y1 = xyxy
        scale = (columns / (x1 - x0), rows / (y1 - y0))
        # Filling walks along every edge, so a sliver of a box must not stretch them without end.
        reach = 100 * max(rows, columns)
        rings = [
            ((np.reshape(ring, (-1, 2)) - (x0, y0)) * scale).clip(-reach, reach).ravel()
            for ring in self.rings
        ]
        runs = Polygons(rings).to_rle(rows, columns).runs()
        return np.repeat(np.arange(len(runs)) & 1 == 1, runs).reshape(columns, rows).T


Mask = Polygons | Rle


def check_runs(runs: NDArray[np.int64], height: int, width: int) -> None:
    # pycocotools can hang on runs that do not add up.
    if len(runs) and (runs.min() < 0 or runs.max() > MAX_PIXELS):
        raise ValueError("its counts hold a run that is negative or too long")
    if runs.sum() != height * width:
        raise ValueError(
            f"its counts cover {runs.sum():,} pixels, but its size is {height} x {width}"
        )


def rectangle(xywh: Box) -> Polygons:
    x, y, w, h = xywh
    return Polygons([[x, y, x + w, y, x + w, y + h, x, y + h]])
