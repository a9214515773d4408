"""Which detections overlap which objects, for boxes and for masks, over many images at once.

A group is one class in one image. Only members of one group are paired.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from pycocotools import mask as mask_api

from steadydet.core.geometry.instances import Flags, Floats, Ints
from steadydet.core.geometry.masks import Rle

Shapes = Floats | Sequence[Rle]  # xywh boxes, or masks.
MIN_IOU = 0.5
_PAIRS_AT_ONCE = 1 << 15
_FAR = 1 << 30


class Pairs(NamedTuple):
    detection: Ints
    truth: Ints
    iou: Floats

    def select(self, rows: Ints | Flags) -> "Pairs":
        return Pairs(self.detection[rows], self.truth[rows], self.iou[rows])


def close_pairs(
    detected: Shapes, detected_groups: Ints, truth: Shapes, truth_groups: Ints, crowd: Flags
) -> Pairs:
    """The pairs with IoU >= 0.5. `detected_groups` must be sorted.

    Against an object marked in `crowd`, the union is the detection alone.
    """
    parts = [Pairs(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))]
    if isinstance(detected, np.ndarray) and isinstance(truth, np.ndarray):
        candidates = _box_candidates(detected, detected_groups, truth, truth_groups, crowd)
        for rows, truth_rows in candidates:
            ious = _box_ious(detected[rows], truth[truth_rows], crowd[truth_rows])
            close = ious >= MIN_IOU
            parts.append(Pairs(rows[close], truth_rows[close], ious[close]))
    else:
        parts += _mask_pairs(detected, detected_groups, truth, truth_groups, crowd)
    return Pairs(*map(np.concatenate, zip(*parts, strict=True)))


def take(shapes: Shapes, rows: Ints) -> Shapes:
    if isinstance(shapes, np.ndarray):
        return shapes.take(rows, axis=0)
    return [shapes[row] for row in rows.tolist()]


def _box_candidates(
    detected: Floats, detected_groups: Ints, truth: Floats, truth_groups: Ints, crowd: Flags
) -> Iterator[tuple[Ints, Ints]]:
    """A box that covers half of an object covers its centre, so few pairs need an IoU."""
    present = np.unique(truth_groups)
    first = detected_groups.searchsorted(present)
    rows = _ranges(first, detected_groups.searchsorted(present, "right") - first)
    groups, left = detected_groups[rows], detected[rows, 0]
    singles, crowds = np.flatnonzero(~crowd), np.flatnonzero(crowd)
    centres = _sort_keys(truth_groups[singles], truth[singles, 0] + truth[singles, 2] / 2)
    # The margin is for rounding.
    low, high = _sort_keys(groups, left) - 1, _sort_keys(groups, left + detected[rows, 2]) + 1
    yield from _pairs_in_range(rows, low, high, singles, centres)
    yield from _pairs_in_range(rows, groups, groups, crowds, truth_groups[crowds])


def _sort_keys(groups: Ints, xs: Floats) -> Ints:
    """One number that sorts by group, then by pixel column."""
    return (groups << 32) + xs.clip(-_FAR, _FAR).astype(np.int64)


def _pairs_in_range(
    detected_rows: Ints, low: Ints, high: Ints, truth_rows: Ints, keys: Ints
) -> Iterator[tuple[Ints, Ints]]:
    """Pair each detection with the objects whose key lies from its `low` to its `high`."""
    order = keys.argsort()
    truth_rows, keys = truth_rows[order], keys[order]
    first = keys.searchsorted(low)
    counts = (keys.searchsorted(high, "right") - first).clip(0)
    ends = counts.cumsum()
    cuts = np.flatnonzero(np.diff(ends // _PAIRS_AT_ONCE)) + 1
    for rows in np.split(np.arange(len(detected_rows)), cuts):
        sizes = counts[rows]
        yield np.repeat(detected_rows[rows], sizes), truth_rows[_ranges(first[rows], sizes)]


def _ranges(starts: Ints, sizes: Ints) -> Ints:
    """Many ranges of whole numbers, end to end."""
    shifts = np.repeat(starts - (sizes.cumsum() - sizes), sizes)
    return np.arange(len(shifts)) + shifts


def _box_ious(detected: Floats, truth: Floats, crowd: Flags) -> Floats:
    # The operations are in pycocotools' order, so that an IoU on a threshold rounds the same way.
    (x, y, w, h), (tx, ty, tw, th) = detected.T, truth.T
    with np.errstate(all="ignore"):
        width = (np.minimum(x + w, tx + tw) - np.maximum(x, tx)).clip(0)
        height = (np.minimum(y + h, ty + th) - np.maximum(y, ty)).clip(0)
        overlap, area = width * height, w * h
        return overlap / np.where(crowd, area, area + tw * th - overlap)


def _mask_pairs(
    detected: Shapes, detected_groups: Ints, truth: Shapes, truth_groups: Ints, crowd: Flags
) -> Iterator[Pairs]:
    order = truth_groups.argsort(kind="stable")
    groups, starts = np.unique(truth_groups[order], return_index=True)
    firsts = detected_groups.searchsorted(groups, "left").tolist()
    ends = detected_groups.searchsorted(groups, "right").tolist()
    flags = crowd.astype(np.uint8)
    for truth_rows, first, end in zip(np.split(order, starts[1:]), firsts, ends, strict=False):
        step = max(_PAIRS_AT_ONCE // len(truth_rows), 1)
        for start in range(first, end, step):
            masks = [mask.coco() for mask in detected[start : min(start + step, end)]]
            truth_masks = [truth[n].coco() for n in truth_rows.tolist()]
            ious = mask_api.iou(masks, truth_masks, flags[truth_rows])
            row, column = np.nonzero(ious >= MIN_IOU)
            yield Pairs(row + start, truth_rows[column], ious[row, column])
