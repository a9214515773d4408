"""What each detection of one image got right or wrong, judged by its box.

Detections are judged from the best score down, so a verdict holds at every score threshold.
"""

from typing import NamedTuple

import numpy as np
from pycocotools import mask as mask_api

from steadydet.core.geometry.instances import Detections, Flags, Floats, Ints, Objects
from steadydet.metrics.overlap import MIN_IOU

KINDS = ("correct", "duplicate", "class", "location", "background")  # The first that applies.
CORRECT, DUPLICATE, CLASS, LOCATION, BACKGROUND = range(len(KINDS))
_IGNORED, _NEAR_IOU = -1, 0.1
_PAIRS_AT_ONCE = 1 << 16


class Judged(NamedTuple):
    """Crowds and what is found in them are left out. A score of -1 means that there is none."""

    labels: Ints  # Of the detections.
    scores: Floats
    kinds: Ints
    object_labels: Ints
    found_at: Floats  # The score of each object's correct detection.
    noticed_at: Floats  # Its best detection that is correct, or wrong in class or location.
    confused_at: Floats  # Its best detection of another class, and that class.
    confused_with: Ints

    @property
    def badness(self) -> float:
        """Wrong detections and objects not found, averaged over all thresholds from 0 to 1."""
        wrong = self.scores[self.kinds != CORRECT].clip(0, 1)
        return float(wrong.sum() + (1 - self.found_at.clip(0, 1)).sum())


def judge(objects: Objects, found: Detections, protocol: str) -> Judged:
    ignored = objects.crowd | (objects.difficult & (protocol != "coco"))
    found = found.select(np.argsort(-found.scores, kind="stable"))
    kinds, blamed = np.full(len(found), BACKGROUND), np.full(len(found), -1)
    taken, step = np.zeros(len(objects), bool), max(_PAIRS_AT_ONCE // max(len(objects), 1), 1)
    for first in range(0, len(found) if len(objects) else 0, step):
        rows = slice(first, first + step)
        kinds[rows], blamed[rows] = _judge_rows(
            found.xywh[rows], found.labels[rows], objects, ignored, taken
        )

    def best(*wanted: int) -> Ints:
        """For each object, the row of its best detection of these kinds, or one past the last."""
        rows, own = np.flatnonzero(np.isin(kinds, wanted)), np.full(len(objects), len(found))
        np.minimum.at(own, blamed[rows], rows)
        return own[~ignored]

    scores, labels = np.append(found.scores, -1), np.append(found.labels, -1)
    counted, confusers = kinds != _IGNORED, best(CLASS)
    return Judged(
        labels=found.labels[counted],
        scores=found.scores[counted],
        kinds=kinds[counted],
        object_labels=objects.labels[~ignored],
        found_at=scores[best(CORRECT)],
        noticed_at=scores[best(CORRECT, CLASS, LOCATION)],
        confused_at=scores[confusers],
        confused_with=labels[confusers],
    )


def _judge_rows(
    xywh: Floats, labels: Ints, objects: Objects, ignored: Flags, taken: Flags
) -> tuple[Ints, Ints]:
    """Each detection's kind, and the object that it is about. Updates `taken`."""
    ious = mask_api.iou(xywh, objects.xywh, objects.crowd.astype(np.uint8))
    same = labels[:, None] == objects.labels
    own, other = np.where(same & ~ignored, ious, 0), np.where(~same & ~ignored, ious, 0)
    nearest, is_confused = own.max(axis=1), other.max(axis=1) >= MIN_IOU
    is_ignored = (same & ignored & (ious >= MIN_IOU)).any(axis=1)
    kinds = np.select(
        [is_ignored, nearest >= MIN_IOU, is_confused, nearest >= _NEAR_IOU],
        [_IGNORED, DUPLICATE, CLASS, LOCATION],
        BACKGROUND,
    )
    blamed = np.where(kinds == CLASS, other.argmax(axis=1), own.argmax(axis=1))
    for row in np.flatnonzero(nearest >= MIN_IOU):
        free = np.where(taken, 0, own[row])
        choice = len(free) - 1 - free[::-1].argmax()  # On equal IoU, COCO takes the later object.
        if free[choice] >= MIN_IOU:
            kinds[row], blamed[row], taken[choice] = CORRECT, choice, True
    return kinds, blamed
