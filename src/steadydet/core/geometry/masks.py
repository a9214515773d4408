"""Masks as polygons or run lengths. Nothing here makes a bitmap the size of the image."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as mask_api

from steadydet.core.host_settings import ignoring_warnings

Box = tuple[float, float, float, float]
MAX_PIXELS = 2**31 - 1  # pycocotools counts pixels in 32 bits.
_BYTES_AT_ONCE = 1 << 16


class Rle(msgspec.Struct, frozen=True, gc=False):  # Far quicker to make than a named tuple.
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
        runs, _ = _stored_numbers([self.counts])
        runs[1::2] = runs[1::2].cumsum()  # Runs after the third are stored as differences.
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
        return Rle(height, width, (mask_api.merge(parts) if len(parts) > 1 else parts[0])["counts"])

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
        with ignoring_warnings("pycocotools"):  # Its decoder uses a form that numpy 2 deprecates.
            return mask_api.decode(Polygons(rings).to_rle(rows, columns).coco()).view(bool)


Mask = Polygons | Rle


def checked_areas(masks: Sequence[Rle]) -> NDArray[np.float64]:
    """Many masks' areas in one pass. Raises ValueError if a mask's runs do not add up."""
    sizes = np.array([len(mask.counts) for mask in masks]).cumsum()
    cuts = [0, *(np.diff(sizes // _BYTES_AT_ONCE).nonzero()[0] + 1).tolist(), len(masks)]
    parts = [_checked_areas(masks[start:end]) for start, end in pairwise(cuts) if end]
    return np.concatenate([np.zeros(0), *parts])


def _checked_areas(masks: Sequence[Rle]) -> NDArray[np.int64]:
    runs, ends = _stored_numbers([mask.counts for mask in masks])
    firsts = np.concatenate([[0], ends[:-1]])
    # A mask's first three runs are stored whole, and each later run as its difference from the run
    # two places before. So every second number forms a chain, whose running sums are the runs.
    heads = firsts[:, None] + np.arange(3)
    present = heads < ends[:, None]
    sums = np.zeros(heads.shape, np.int64)
    for parity in (0, 1):
        chains, in_chains = runs[parity::2], present & (heads & 1 == parity)
        if len(starts := heads[in_chains] >> 1):
            chains[starts[1:]] -= np.add.reduceat(chains, starts)[:-1]
            sums[in_chains] = np.add.reduceat(chains.cumsum(out=chains), starts)
    pixels = [mask.height * mask.width for mask in masks]
    if runs.min() < 0 or runs.max() > MAX_PIXELS or sums.sum(axis=1).tolist() != pixels:
        for mask in masks:
            mask.runs()  # The faulty mask raises an error that names the cause.
    return sums[:, 1]


def _stored_numbers(strings: Sequence[bytes]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The numbers in run-length strings, end to end, and where each string's numbers end."""
    groups = np.frombuffer(b"".join(strings), np.uint8) - np.uint8(48)
    ends = np.array(list(map(len, strings))).cumsum()
    if not all(strings) or groups.max() >= 64 or groups[ends - 1].max() >= 32:
        raise ValueError("its counts are not a COCO run-length string")
    # A number is stored in five-bit groups, lowest first. The sixth bit means that more follow.
    has_more = groups >= 32
    numbers = ((groups[~has_more] ^ 16).view(np.int8) - 16).astype(np.int64)
    lower = np.flatnonzero(has_more)
    owners = lower - np.arange(len(lower))
    places = np.flatnonzero(~has_more[lower + 1])
    for _ in range(7):  # More groups would overflow, here and in pycocotools.
        if not len(places):
            return numbers, ends - lower.searchsorted(ends)
        rows = owners[places]
        numbers[rows] = numbers[rows] << 5 | groups[lower[places]] & 31
        places = places[has_more[lower[places] - 1]] - 1
    raise ValueError("its counts hold a run that is negative or too long")


def check_runs(runs: NDArray[np.int64], height: int, width: int) -> None:
    # pycocotools can hang on runs that do not add up.
    if len(runs) and (runs.min() < 0 or runs.max() > MAX_PIXELS):
        raise ValueError("its counts hold a run that is negative or too long")
    if runs.sum() != height * width:
        raise ValueError(
            f"its counts cover {runs.sum():,} pixels, but its size is {height} x {width}"
        )


def union(masks: Sequence[Mask], height: int, width: int) -> Mask:
    if all(isinstance(mask, Polygons) for mask in masks):
        return Polygons(
            [ring for mask in masks if isinstance(mask, Polygons) for ring in mask.rings]
        )
    merged = mask_api.merge([mask.to_rle(height, width).coco() for mask in masks])
    return Rle(height, width, merged["counts"])


def placed_bitmap(bitmap: NDArray[np.bool_], left: int, top: int, height: int, width: int) -> Rle:
    """Place a box-sized bitmap in its image. Pixels outside the image are cut off."""
    if not height:
        raise ValueError("a mask needs its image's width and height, and the file gives none")
    left, top = (min(max(edge, -MAX_PIXELS), MAX_PIXELS) for edge in (left, top))
    bitmap = bitmap[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)]
    columns, rows = np.nonzero(np.diff(bitmap.T, prepend=False, append=False))
    return rle_from_toggles((columns + max(left, 0)) * height + rows + max(top, 0), height, width)


def indexed_masks(indexes: NDArray[Any]) -> Iterator[tuple[int, Rle]]:
    """The mask of each value in an image whose pixels number their objects."""
    flat = indexes.ravel(order="F")
    edges = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1, [len(flat)]])
    values = flat[edges[:-1]]
    order = np.argsort(values, kind="stable")
    distinct, firsts = np.unique(values[order], return_index=True)
    for value, runs in zip(distinct, np.split(order, firsts[1:]), strict=True):
        toggles = np.concatenate([edges[runs], edges[runs + 1]])
        yield int(value), rle_from_toggles(toggles, *indexes.shape)


def rle_from_toggles(toggles: NDArray[Any], height: int, width: int) -> Rle:
    """`toggles` are the pixels, counted column by column, at which the mask turns on or off."""
    # Two toggles at one pixel cancel: the run is empty, or continues in the next column or strip.
    places, repeats = np.unique(toggles, return_counts=True)
    places = places[(repeats & 1 == 1) & (places < height * width)]
    return Rle.from_runs(np.diff(places, prepend=0, append=height * width), height, width)


def rectangle(xywh: Box) -> Polygons:
    x, y, w, h = xywh
    return Polygons([[x, y, x + w, y, x + w, y + h, x, y + h]])
