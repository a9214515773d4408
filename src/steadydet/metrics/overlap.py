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


def close_pairs(
    found: Shapes, found_groups: Ints, truth: Shapes, truth_groups: Ints, crowd: Flags
) -> Pairs:
    """The pairs with IoU >= 0.5. `found_groups` is sorted.

    Against an object marked in `crowd`, the union is the detection alone.
    """
    parts = [Pairs(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))]
    if isinstance(found, np.ndarray) and isinstance(truth, np.ndarray):
        for ours, theirs in _box_candidates(found, found_groups, truth, truth_groups, crowd):
            ious = _box_ious(found[ours], truth[theirs], crowd[theirs])
            close = ious >= MIN_IOU
            parts.append(Pairs(ours[close], theirs[close], ious[close]))
    else:
        parts += _mask_pairs(found, found_groups, truth, truth_groups, crowd)
    return Pairs(*map(np.concatenate, zip(*parts, strict=True)))


def take(shapes: Shapes, rows: Ints) -> Shapes:
    if isinstance(shapes, np.ndarray):
        return shapes.take(rows, axis=0)
    return [shapes[row] for row in rows.tolist()]


def _box_candidates(
    found: Floats, found_groups: Ints, truth: Floats, truth_groups: Ints, crowd: Flags
) -> Iterator[tuple[Ints, Ints]]:
    """A box that covers half of an object covers its centre, so few pairs need an IoU."""
    ours = np.flatnonzero(np.isin(found_groups, truth_groups))
    groups, left = found_groups[ours], found[ours, 0]
    singles, crowds = np.flatnonzero(~crowd), np.flatnonzero(crowd)
    centres = _places(truth_groups[singles], truth[singles, 0] + truth[singles, 2] / 2)
    # The margin is for rounding.
    low, high = _places(groups, left) - 1, _places(groups, left + found[ours, 2]) + 1
    yield from _within(ours, low, high, singles, centres)
    yield from _within(ours, groups, groups, crowds, truth_groups[crowds])


def _places(groups: Ints, xs: Floats) -> Ints:
    """One number that sorts by group, then by pixel column."""
    return (groups << 32) + xs.clip(-_FAR, _FAR).astype(np.int64)


def _within(
    ours: Ints, low: Ints, high: Ints, theirs: Ints, keys: Ints
) -> Iterator[tuple[Ints, Ints]]:
    """In chunks, each of `ours` with those of `theirs` whose key is from its low to its high."""
    order = keys.argsort()
    theirs, keys = theirs[order], keys[order]
    first = keys.searchsorted(low)
    counts = (keys.searchsorted(high, "right") - first).clip(0)
    ends = counts.cumsum()
    cuts = np.flatnonzero(np.diff(ends // _PAIRS_AT_ONCE)) + 1
    for rows in np.split(np.arange(len(ours)), cuts):
        sizes = counts[rows]
        shift = np.repeat(first[rows] - (sizes.cumsum() - sizes), sizes)
        yield np.repeat(ours[rows], sizes), theirs[np.arange(len(shift)) + shift]


def _box_ious(found: Floats, truth: Floats, crowd: Flags) -> Floats:
    # In pycocotools' order of operations, so that a value on a threshold falls the same way.
    (x, y, w, h), (tx, ty, tw, th) = found.T, truth.T
    with np.errstate(all="ignore"):
        width = (np.minimum(x + w, tx + tw) - np.maximum(x, tx)).clip(0)
        height = (np.minimum(y + h, ty + th) - np.maximum(y, ty)).clip(0)
        overlap, area = width * height, w * h
        return overlap / np.where(crowd, area, area + tw * th - overlap)


def _mask_pairs(
    found: Shapes, found_groups: Ints, truth: Shapes, truth_groups: Ints, crowd: Flags
) -> Iterator[Pairs]:
    order = truth_groups.argsort(kind="stable")
    groups, starts = np.unique(truth_groups[order], return_index=True)
    firsts, ends = (found_groups.searchsorted(groups, side).tolist() for side in ("left", "right"))
    flags = crowd.astype(np.uint8)
    for theirs, first, end in zip(np.split(order, starts[1:]), firsts, ends, strict=False):
        step = max(_PAIRS_AT_ONCE // len(theirs), 1)
        for start in range(first, end, step):
            ours = [mask.coco() for mask in found[start : min(start + step, end)]]
            ious = mask_api.iou(ours, [truth[n].coco() for n in theirs.tolist()], flags[theirs])
            row, column = np.nonzero(ious >= MIN_IOU)
            yield Pairs(row + start, theirs[column], ious[row, column])
