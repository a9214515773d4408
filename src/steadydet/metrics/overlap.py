"""Which detections overlap which objects, for boxes and for masks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pycocotools import mask as mask_api

from steadydet.core.instances import Flags, Floats, Ints
from steadydet.core.masks import Rle

Shapes = Floats | Sequence[Rle]  # xywh boxes, or masks.
_PAIRS_AT_ONCE = 1 << 18


class Truth(NamedTuple):
    shapes: Shapes
    labels: Ints
    areas: Floats
    crowd: Flags


class Found(NamedTuple):
    shapes: Shapes
    labels: Ints
    areas: Floats
    scores: Floats


class Pairs(NamedTuple):
    detection: Ints
    truth: Ints
    iou: Floats


def close_pairs(found: Found, rows: Ints, truth: Truth, min_iou: float, crowd: Flags) -> Pairs:
    """Same-class pairs with IoU >= `min_iou`. `Pairs.detection` indexes `rows`.

    Against an object marked in `crowd`, the union is the detection alone.
    """
    labels = found.labels[rows]
    flags = crowd.astype(np.uint8)
    parts = [Pairs(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))]
    for ours, theirs in _blocks(labels, truth):
        ious = mask_api.iou(
            _take(found.shapes, rows[ours]), _take(truth.shapes, theirs), flags[theirs]
        )
        column, row = np.divmod(np.flatnonzero(min_iou <= ious.T), len(ours))
        same = labels[ours[row]] == truth.labels[theirs[column]]
        row, column = row[same], column[same]
        parts.append(Pairs(ours[row], theirs[column], ious[row, column]))
    return Pairs(*map(np.concatenate, zip(*parts, strict=True)))


def _blocks(labels: Ints, truth: Truth) -> list[tuple[Ints, Ints]]:
    if not len(truth.labels):
        return []
    if isinstance(truth.shapes, np.ndarray):  # For boxes, one call beats a call for each class.
        groups = [(np.arange(len(labels)), np.arange(len(truth.labels)))]
    else:
        groups = [
            (np.flatnonzero(labels == label), np.flatnonzero(truth.labels == label))
            for label in np.intersect1d(labels, truth.labels)
        ]
    blocks = []
    for ours, theirs in groups:
        step = max(_PAIRS_AT_ONCE // len(theirs), 1)
        blocks += [(ours[start : start + step], theirs) for start in range(0, len(ours), step)]
    return blocks


def _take(shapes: Shapes, rows: Ints) -> object:
    return shapes[rows] if isinstance(shapes, np.ndarray) else [shapes[row].coco() for row in rows]


def best_per_class(found: Found, limit: int) -> tuple[Ints, Ints]:
    """The rows of each class's `limit` best detections, by class then score, and their ranks."""
    order = np.lexsort((-found.scores, found.labels))
    labels = found.labels[order]
    ranks = np.arange(len(order)) - np.searchsorted(labels, labels)
    return order[ranks < limit], ranks[ranks < limit]
