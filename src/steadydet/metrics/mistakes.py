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
    """One image's verdicts. Crowds, and detections inside them, are left out."""

    labels: Ints  # This field and the next two have a row for each detection.
    scores: Floats
    kinds: Ints
    object_labels: Ints  # The rest have a row for each object. -1 means no such detection.
    correct_scores: Floats  # The score of the object's correct detection.
    noticed_scores: Floats  # The best score that is correct, or wrong only in class or location.
    confused_scores: Floats  # The best score of a detection of another class.
    confused_with: Ints  # The class of that detection.

    @property
    def badness(self) -> float:
        """The number of wrong detections and missed objects, averaged over all thresholds."""
        wrong = self.scores[self.kinds != CORRECT].clip(0, 1)
        return float(wrong.sum() + (1 - self.correct_scores.clip(0, 1)).sum())


def judge(objects: Objects, detections: Detections, protocol: str) -> Judged:
    ignored = objects.crowd | (objects.difficult & (protocol != "coco"))
    detections = detections.select(np.argsort(-detections.scores, kind="stable"))
    kinds, blamed = np.full(len(detections), BACKGROUND), np.full(len(detections), -1)
    taken, step = np.zeros(len(objects), bool), max(_PAIRS_AT_ONCE // max(len(objects), 1), 1)
    for first in range(0, len(detections) if len(objects) else 0, step):
        rows = slice(first, first + step)
        kinds[rows], blamed[rows] = _judge_rows(
            detections.xywh[rows], detections.labels[rows], objects, ignored, taken
        )

    def best(*wanted: int) -> Ints:
        """For each object, the row of its best detection of these kinds, or one past the last."""
        rows = np.flatnonzero(np.isin(kinds, wanted))
        best_rows = np.full(len(objects), len(detections))
        np.minimum.at(best_rows, blamed[rows], rows)
        return best_rows[~ignored]

    scores, labels = np.append(detections.scores, -1), np.append(detections.labels, -1)
    counted, confusers = kinds != _IGNORED, best(CLASS)
    return Judged(
        labels=detections.labels[counted],
        scores=detections.scores[counted],
        kinds=kinds[counted],
        object_labels=objects.labels[~ignored],
        correct_scores=scores[best(CORRECT)],
        noticed_scores=scores[best(CORRECT, CLASS, LOCATION)],
        confused_scores=scores[confusers],
        confused_with=labels[confusers],
    )


def _judge_rows(
    xywh: Floats, labels: Ints, objects: Objects, ignored: Flags, taken: Flags
) -> tuple[Ints, Ints]:
    """Each detection's kind, and the object that it is about. Updates `taken`."""
    ious = mask_api.iou(xywh, objects.xywh, objects.crowd.astype(np.uint8))
    same = labels[:, None] == objects.labels
    same_ious = np.where(same & ~ignored, ious, 0)  # With objects of the detection's class.
    other_ious = np.where(~same & ~ignored, ious, 0)
    nearest, is_confused = same_ious.max(axis=1), other_ious.max(axis=1) >= MIN_IOU
    is_ignored = (same & ignored & (ious >= MIN_IOU)).any(axis=1)
    kinds = np.select(
        [is_ignored, nearest >= MIN_IOU, is_confused, nearest >= _NEAR_IOU],
        [_IGNORED, DUPLICATE, CLASS, LOCATION],
        BACKGROUND,
    )
    blamed = np.where(kinds == CLASS, other_ious.argmax(axis=1), same_ious.argmax(axis=1))
    for row in np.flatnonzero(nearest >= MIN_IOU):
        free = np.where(taken, 0, same_ious[row])
        choice = len(free) - 1 - free[::-1].argmax()  # On equal IoU, COCO takes the later object.
        if free[choice] >= MIN_IOU:
            kinds[row], blamed[row], taken[choice] = CORRECT, choice, True
    return kinds, blamed
