"""Find the labels that are likely wrong, by where a confident model disagrees with them."""

from typing import NamedTuple

import numpy as np
from pycocotools import mask as mask_api

from steadydet.core.geometry.instances import Detections, Objects
from steadydet.metrics.overlap import MIN_IOU

LEAST_DOUBT = 0.1  # Weaker suspicions are not listed.
_AGREEING_IOUS = (0.5, 0.8)  # Between these, a detection goes from opposing a label to backing it.
_NEAR_IOU, _RIVAL_IOU = 0.1, 0.3
_UNSEEN_DOUBT = 0.4  # A model misses a true object more often than it is sure of a false one.
_PAIRS_AT_ONCE = 1 << 16


class Suspect(NamedTuple):
    doubt: float  # From 0 to 1.
    kind: str  # missing, class, location or unseen.
    xywh: list[float]  # The label's box. For a missing label, it is the detection's.
    labelled: int  # The label's class, or -1.
    predicted: int  # The detection's class, or -1.


def suspects_of(objects: Objects, detections: Detections) -> list[Suspect]:
    """One image's suspects, worst first.

    A detection raises as much doubt as its score exceeds the backing of the label in its place.
    A label's backing is the best score among the detections that agree with it.
    """
    detections = detections.select(np.flatnonzero(detections.scores >= LEAST_DOUBT))
    scores, count = detections.scores, len(detections)
    backing, noticed = np.zeros(len(objects)), np.zeros(len(objects))
    agreement, nearest_iou, nearest = np.zeros(count), np.zeros(count), np.zeros(count, int)
    step = max(_PAIRS_AT_ONCE // max(len(objects), 1), 1)
    for first in range(0, count if len(objects) else 0, step):
        rows = slice(first, first + step)
        ious = mask_api.iou(detections.xywh[rows], objects.xywh, objects.crowd.astype(np.uint8))
        same = detections.labels[rows, None] == objects.labels
        agreeing = same * np.interp(ious, _AGREEING_IOUS, (0, 1))
        backing = np.maximum(backing, (scores[rows, None] * agreeing).max(axis=0))
        noticed = np.maximum(noticed, (scores[rows, None] * (ious >= _NEAR_IOU)).max(axis=0))
        ious[:, objects.crowd] = 0
        agreement[rows], nearest[rows] = agreeing.max(axis=1), ious.argmax(axis=1)
        nearest_iou[rows] = ious.max(axis=1)

    suspects, blamed = [], set()
    for row in np.argsort(-scores, kind="stable"):
        score, predicted, place = scores[row], int(detections.labels[row]), nearest[row]
        iou, rival = nearest_iou[row], backing[place] if nearest_iou[row] >= _RIVAL_IOU else 0
        if (doubt := float(score - max(score * agreement[row], rival))) < LEAST_DOUBT:
            continue
        is_class_error = iou >= MIN_IOU and objects.labels[place] != predicted
        is_misplaced = iou >= _NEAR_IOU and objects.labels[place] == predicted
        if not (is_class_error or (is_misplaced and backing[place] < score - LEAST_DOUBT)):
            suspects.append(Suspect(doubt, "missing", detections.xywh[row].tolist(), -1, predicted))
        elif place not in blamed:
            blamed.add(place)
            kind, box = "class" if is_class_error else "location", objects.xywh[place].tolist()
            suspects.append(Suspect(doubt, kind, box, int(objects.labels[place]), predicted))
    doubts = np.where(objects.crowd | objects.difficult, 0, _UNSEEN_DOUBT - noticed)
    suspects += [
        Suspect(float(doubts[n]), "unseen", objects.xywh[n].tolist(), int(objects.labels[n]), -1)
        for n in np.flatnonzero(doubts >= LEAST_DOUBT)
        if n not in blamed
    ]
    return sorted(suspects, key=lambda suspect: -suspect.doubt)
