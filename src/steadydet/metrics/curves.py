"""One class's precision and recall, from its ranked detections."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from steadydet.core.geometry.instances import Flags, Floats, Ints
from steadydet.metrics.matching import AREA_RANGES, IOU_THRESHOLDS
from steadydet.metrics.tally import Ranked

UNDEFINED = -1.0  # As in pycocotools: there was no object to find.
RECALL_POINTS = np.linspace(0.0, 1.0, 101)
# As the reference code has them, rounding included. "voc" takes the whole area.
_POINTS = {"coco": RECALL_POINTS, "voc07": np.arange(0, 1.1, 0.1)}


class Lanes(NamedTuple):
    """Most detections match nothing at any threshold, so only the others are unpacked."""

    rows: Ints
    hit: Flags  # [threshold, area, rows]
    missed: Flags  # A false positive.
    strays: Flags  # [area, detections]: the false positives among those that match nothing.


def unpack(ranked: Ranked) -> Lanes:
    shape = len(IOU_THRESHOLDS), len(AREA_RANGES)
    is_matched = functools.reduce(np.bitwise_or, ranked.lanes[:, 1].T) != 0
    rows = np.flatnonzero(is_matched)
    bits = np.unpackbits(ranked.lanes[rows].transpose(1, 2, 0), axis=1, bitorder="little")
    hit, matched = bits.view(bool).reshape(2, *shape, len(rows))
    inside = ranked.outside >> np.arange(shape[1], dtype=np.uint8)[:, None] & 1 == 0
    return Lanes(rows, hit, ~matched & inside[:, rows], inside & ~is_matched)


def counted_objects(ranked: Ranked, area: int) -> Flags:
    return ranked.object_ignored >> area & 1 == 0


def coco_curves(ranked: Ranked, caps: tuple[int, ...]) -> tuple[Floats, Floats]:
    """Precision [IoU, recall, area] with all detections, and recall [IoU, area, cap]."""
    precision = np.full((len(IOU_THRESHOLDS), len(RECALL_POINTS), len(AREA_RANGES)), UNDEFINED)
    recall = np.full((len(IOU_THRESHOLDS), len(AREA_RANGES), len(caps)), UNDEFINED)
    lanes = unpack(ranked)
    within_cap = ranked.ranks[lanes.rows] < np.array(caps)[:, None]
    for area in range(len(AREA_RANGES)):
        if not (positives := np.count_nonzero(counted_objects(ranked, area))):
            continue
        strays = lanes.strays[area].cumsum()[lanes.rows]
        for threshold, (hit, missed) in enumerate(_thresholds(lanes, area)):
            # Precision peaks only at hits, so the misses need no entries.
            misses = (strays + missed.cumsum())[hit]
            found = np.arange(1, len(misses) + 1)
            envelope = _envelope(np.append(found / (found + misses + np.spacing(1)), 0.0))
            precision[threshold, :, area] = envelope[
                (found / positives).searchsorted(RECALL_POINTS)
            ]
            recall[threshold, area] = np.count_nonzero(hit & within_cap, axis=1) / positives
    return precision, recall


def precision_curve(ranked: Ranked) -> Floats | None:
    """At IoU 0.5 over all areas, for each recall point. None if the class has no object."""
    if not (positives := np.count_nonzero(counted_objects(ranked, 0))):
        return None
    hit, matched = (ranked.lanes[:, :, 0] & 1 == 1).T
    misses = (~matched & (ranked.outside & 1 == 0)).cumsum()[hit]
    found = np.arange(1, len(misses) + 1)
    envelope = _envelope(np.append(found / (found + misses), 0.0))
    return envelope[(found / positives).searchsorted(RECALL_POINTS)]


def scores_at_recall(ranked: Ranked) -> Floats:
    """[IoU, recall, area]: the score of the detection that reaches each recall, or 0."""
    scores = np.full((len(IOU_THRESHOLDS), len(RECALL_POINTS), len(AREA_RANGES)), UNDEFINED)
    lanes = unpack(ranked)
    for area in range(len(AREA_RANGES)):
        if positives := np.count_nonzero(counted_objects(ranked, area)):
            for threshold, hit in enumerate(lanes.hit[:, area]):
                own = np.append(ranked.scores[lanes.rows[hit]], 0.0)
                reached = np.arange(1, len(own)) / positives
                scores[threshold, :, area] = own[reached.searchsorted(RECALL_POINTS)]
            scores[:, 0, area] = ranked.scores[0] if len(ranked.scores) else 0.0
    return scores


def average_precisions(ranked: Ranked, lanes: Lanes, weights: Ints, protocol: str) -> Floats:
    """AP [threshold, set] over all areas, where set n has image i `weights[n, i]` times.

    It is NaN for a set that has no object of this class.
    """
    positives = weights[:, ranked.object_images[counted_objects(ranked, 0)]].sum(axis=1)
    strays = (weights[:, ranked.images] * lanes.strays[0]).cumsum(axis=1)[:, lanes.rows]
    own = weights[:, ranked.images[lanes.rows]]
    scores = []
    for hit, missed in _thresholds(lanes, 0):
        found = own[:, hit].cumsum(axis=1)
        seen = found + (strays + (own * missed).cumsum(axis=1))[:, hit]
        reached = found / positives.clip(1)[:, None]
        if (points := _POINTS.get(protocol)) is not None:
            reached = points.searchsorted(reached, "right") / len(points)
        gains = np.diff(reached, prepend=0)
        scores.append((_envelope(found / seen.clip(1)) * gains).sum(axis=1))
        if protocol != "coco":
            break
    return np.where(positives > 0, scores, np.nan)


def _thresholds(lanes: Lanes, area: int) -> Iterator[tuple[Flags, Flags]]:
    return zip(lanes.hit[:, area], lanes.missed[:, area], strict=True)


def _envelope(precision: Floats) -> Floats:
    return np.maximum.accumulate(precision[..., ::-1], axis=-1)[..., ::-1]
