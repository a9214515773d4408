"""One class's precision and recall, from its ranked detections."""

import functools
from typing import NamedTuple

import numpy as np

from steadydet.core.geometry.instances import Flags, Floats, Ints
from steadydet.metrics.matching import AREA_RANGES, IOU_THRESHOLDS
from steadydet.metrics.tally import Ranked

UNDEFINED = -1.0  # The score when there is no object to find, as in pycocotools.
RECALL_POINTS = np.linspace(0.0, 1.0, 101)
_TINY = np.spacing(1)  # pycocotools adds this to the divisor of precision.
# The reference code's recall points, with its rounding. "voc" integrates the whole curve instead.
_POINTS = {"coco": RECALL_POINTS, "voc07": np.arange(0, 1.1, 0.1)}


class Lanes(NamedTuple):
    """Match bits as booleans, for only the `rows` that match, since most detections do not."""

    rows: Ints
    hit: Flags  # [threshold, area, rows]
    missed: Flags  # The false positives, in the same shape.
    strays: Flags  # [area, detections]: the false positives that match at no threshold.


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
        if not (positives := int(counted_objects(ranked, area).sum())):
            continue
        strays = lanes.strays[area].cumsum()[lanes.rows]
        hits = np.arange(1, positives + 1)
        # For each recall point, the hit that reaches it.
        reaching = (hits / positives).searchsorted(RECALL_POINTS)
        precisions = np.zeros((len(IOU_THRESHOLDS), positives))
        for threshold, hit in enumerate(lanes.hit[:, area]):
            # Precision peaks only at hits, so the misses need no entries.
            misses = (strays + lanes.missed[threshold, area].cumsum())[hit]
            so_far = hits[: len(misses)]
            precisions[threshold, : len(misses)] = so_far / (so_far + misses + _TINY)
        precision[:, :, area] = _envelope(precisions)[:, reaching]
        recall[:, area] = (lanes.hit[:, area, None] & within_cap).sum(axis=-1) / positives
    return precision, recall


def precision_curve(ranked: Ranked) -> Floats | None:
    """Precision at each recall point, for IoU 0.5 and all areas. None if there is no object."""
    if not (positives := int(counted_objects(ranked, 0).sum())):
        return None
    hit, matched = (ranked.lanes[:, :, 0] & 1 == 1).T
    misses = (~matched & (ranked.outside & 1 == 0)).cumsum()[hit]
    hits = np.arange(1, len(misses) + 1)
    return _at_recall_points(_envelope(hits / (hits + misses)), positives)


def scores_at_recall(ranked: Ranked) -> Floats:
    """[IoU, recall, area]: the score of the detection that reaches each recall, or 0."""
    scores = np.full((len(IOU_THRESHOLDS), len(RECALL_POINTS), len(AREA_RANGES)), UNDEFINED)
    lanes = unpack(ranked)
    for area in range(len(AREA_RANGES)):
        if positives := int(counted_objects(ranked, area).sum()):
            for threshold, hit in enumerate(lanes.hit[:, area]):
                hit_scores = ranked.scores[lanes.rows[hit]]
                scores[threshold, :, area] = _at_recall_points(hit_scores, positives)
            scores[:, 0, area] = ranked.scores[0] if len(ranked.scores) else 0.0
    return scores


def average_precisions(ranked: Ranked, lanes: Lanes, weights: Ints, protocol: str) -> Floats:
    """AP [threshold, set] over all areas, where set n has image i `weights[n, i]` times.

    AP is NaN for a set that has no object of this class.
    """
    positives = weights[:, ranked.object_images[counted_objects(ranked, 0)]].sum(axis=1)
    strays = (weights[:, ranked.images] * lanes.strays[0]).cumsum(axis=1)[:, lanes.rows]
    row_weights = weights[:, ranked.images[lanes.rows]]
    scores = []
    for hit, missed in zip(lanes.hit[:, 0], lanes.missed[:, 0], strict=True):
        hits = row_weights[:, hit].cumsum(axis=1)
        hits_and_misses = hits + (strays + (row_weights * missed).cumsum(axis=1))[:, hit]
        reached = hits / positives.clip(1)[:, None]
        if (points := _POINTS.get(protocol)) is not None:
            reached = points.searchsorted(reached, "right") / len(points)
        gains = np.diff(reached, prepend=0)
        scores.append((_envelope(hits / hits_and_misses.clip(1)) * gains).sum(axis=1))
        if protocol != "coco":
            break
    return np.where(positives > 0, scores, np.nan)


def _at_recall_points(values: Floats, positives: int) -> Floats:
    """`values` has one entry for each hit. A recall point that no hit reaches gets 0."""
    recalls = np.arange(1, len(values) + 1) / positives
    return np.append(values, 0.0)[recalls.searchsorted(RECALL_POINTS)]


def _envelope(precision: Floats) -> Floats:
    return np.maximum.accumulate(precision[..., ::-1], axis=-1)[..., ::-1]
