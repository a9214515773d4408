"""Match detections to objects, by COCO's rules or by Pascal VOC's.

pycocotools matches each image 40 times: 10 IoU thresholds by 4 area ranges. Here those 40 lanes
are the bits of one integer (bit 4 * threshold + area), and only close pairs are visited. VOC has
lane 0 alone.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadydet.core.geometry.instances import Flags, Floats, Ints
from steadydet.metrics.overlap import Pairs

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
AREA_RANGES = np.array([[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]])  # Ends included.
AreaBits = NDArray[np.uint8]  # One bit for each area range.
ALL_AREAS = 0b1111
_ALL_THRESHOLDS = 0x1111111111


class Matches(NamedTuple):
    """For each detection, the lanes in which it matched an object that counts, or any object."""

    hit: Ints
    matched: Ints


def ranges_excluding(areas: Floats) -> AreaBits:
    bits = np.zeros(len(areas), np.uint8)
    for bit, (low, high) in enumerate(AREA_RANGES):
        bits |= ((areas < low) | (areas > high)).view(np.uint8) << bit
    return bits


def match_coco(pairs: Pairs, detections: int, ignored: AreaBits, crowd: Flags) -> Matches:
    """The detections of each image and class must be numbered from the best score down."""
    result = Matches(*np.zeros((2, detections), np.int64))
    has_a_choice = np.bincount(pairs.detection)[pairs.detection] > 1
    is_tangled = crowd.copy()
    is_tangled[pairs.truth[has_a_choice]] = True
    in_turn = is_tangled[pairs.truth]
    _match_lone_objects(pairs.select(~in_turn), ignored, result)
    _match_in_turn(pairs.select(in_turn), ignored, crowd, result)
    return result


def _match_lone_objects(pairs: Pairs, ignored: AreaBits, result: Matches) -> None:
    """No detection here is close to two objects. So each takes the lanes that better ones left."""
    detection, truth, iou = pairs.select(np.lexsort((pairs.detection, pairs.truth)))
    passed = np.searchsorted(IOU_THRESHOLDS, iou, side="right")
    # With its object's number in the high bits, a running maximum starts anew for each object.
    most_so_far = np.maximum.accumulate(np.concatenate([[0], truth << 4 | passed]))[:-1]
    taken = np.where(most_so_far >> 4 == truth, most_so_far & 15, 0)
    won = ((1 << 4 * passed) - 1) & ~((1 << 4 * taken) - 1)
    result.matched[detection] = won
    result.hit[detection] = won & ~(ignored[truth].astype(np.int64) * _ALL_THRESHOLDS)


def _match_in_turn(pairs: Pairs, ignored: AreaBits, crowd: Flags, result: Matches) -> None:
    # Best detection first; then its best IoU; on equal IoU pycocotools takes the later object.
    order = np.lexsort((-pairs.truth, -pairs.iou, pairs.detection))
    passed = np.searchsorted(IOU_THRESHOLDS, pairs.iou[order], side="right")
    choices = list(zip(pairs.truth[order].tolist(), ((1 << 4 * passed) - 1).tolist(), strict=True))
    owners, starts = np.unique(pairs.detection[order], return_index=True)
    bounds = [*starts.tolist(), len(choices)]
    ignored_lanes = (ignored.astype(np.int64) * _ALL_THRESHOLDS).tolist()
    is_crowd, taken, hits, matches = crowd.tolist(), [0] * len(crowd), [], []
    for start, end in pairwise(bounds):
        done, candidates = 0, choices[start:end]
        for truth, lanes in candidates:
            won = lanes & ~(ignored_lanes[truth] | taken[truth] | done)
            taken[truth] |= won
            done |= won
        hits.append(done)
        for truth, lanes in candidates:  # Crowds and out-of-range objects come second.
            won = lanes & ignored_lanes[truth] & ~(taken[truth] | done)
            if not is_crowd[truth]:
                taken[truth] |= won
            done |= won
        matches.append(done)
    result.hit[owners], result.matched[owners] = hits, matches


def match_voc(pairs: Pairs, detections: int, difficult: Flags) -> Matches:
    # A detection tries only the object with its best IoU (the first on a tie), even if it is taken.
    order = np.lexsort((pairs.truth, -pairs.iou, pairs.detection))
    choosers, first = np.unique(pairs.detection[order], return_index=True)
    chosen = pairs.truth[order][first]
    result = Matches(*np.zeros((2, detections), np.int64))
    result.matched[choosers[np.unique(chosen, return_index=True)[1]]] = 1
    result.hit[choosers] = result.matched[choosers] & ~difficult[chosen]
    result.matched[choosers[difficult[chosen]]] = 1
    return result
