"""Explain a score by the kinds of mistake behind it, which are counted as evaluation streams.

Memory holds only a histogram of scores for each class, 6 bytes for each object that was taken for
another class, and the detections of a few images.
"""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from steadydet.core.geometry.instances import Detections, Floats, Ints
from steadydet.metrics.curves import precision_curve
from steadydet.metrics.mistakes import CORRECT, KINDS, Judged
from steadydet.metrics.summary import Tallies

THRESHOLDS = np.arange(100) / 100
_WORST_IMAGES, _FIRST_IMAGES, _CLASS_CURVES = 8, 4, 8
_CONFUSION = np.dtype([("truth", "<u2"), ("taken_for", "<u2"), ("from", "u1"), ("to", "u1")])


class Example(NamedTuple):
    image: int
    judged: Judged
    detections: Detections

    def counts(self, threshold: float) -> dict[str, int]:
        judged = self.judged
        correct = int((judged.correct_scores >= threshold).sum())
        wrong = int((judged.scores >= threshold).sum()) - correct
        return {"objects": len(judged.object_labels), "correct": correct, "wrong": wrong}


class Diagnosis:
    """The result does not depend on the order in which images are added."""

    def __init__(self, classes: int) -> None:
        self._detections = np.zeros((classes, len(KINDS), len(THRESHOLDS) + 1), np.int32)
        self._noticed = np.zeros(len(THRESHOLDS) + 1, np.int64)
        self._objects = np.zeros(classes, np.int64)
        self._confusions = bytearray()
        self.worst: list[Example] = []
        self.first: list[Example] = []  # The same images at every evaluation, to show progress.

    def add(self, example: Example) -> None:
        judged = example.judged
        np.add.at(self._detections, (judged.labels, judged.kinds, _score_columns(judged.scores)), 1)
        np.add.at(self._noticed, _score_columns(judged.noticed_scores), 1)
        np.add.at(self._objects, judged.object_labels, 1)
        # An object counts as confused only at thresholds that drop its correct detection.
        start, end = _score_columns(judged.correct_scores), _score_columns(judged.confused_scores)
        columns = judged.object_labels, judged.confused_with, start, end
        rows = zip(*(column[start < end] for column in columns), strict=True)
        self._confusions += np.array(list(rows), _CONFUSION).tobytes()
        self.first = sorted([*self.first, example], key=lambda kept: kept.image)[:_FIRST_IMAGES]
        if judged.badness > 0:
            ranked = sorted([*self.worst, example], key=lambda e: (-e.judged.badness, e.image))
            self.worst = ranked[:_WORST_IMAGES]

    def result(self, tallies: Tallies) -> dict[str, Any]:
        """Counts are at the threshold with the best F1. Classes are the store's labels."""
        kinds = _counts_reaching(self._detections.sum(axis=0))
        correct, shown, objects = kinds[CORRECT], kinds.sum(axis=0), int(self._objects.sum())
        f1 = _f1(correct, shown, objects)
        best = _best_index(f1)
        errors = {kind: int(kinds[row, best]) for row, kind in enumerate(KINDS) if row != CORRECT}
        return {
            "threshold": THRESHOLDS[best].item(),
            "objects": objects,
            "detections": int(shown[best]),
            "correct": int(correct[best]),
            "f1": f1[best].item(),
            "errors": errors | {"missed": int(self._noticed[: best + 1].sum())},
            "by_threshold": {"correct": correct.tolist(), "detections": shown.tolist()},
            "classes": [self._class_summary(label, best) for label in range(len(self._objects))],
            "confusions": self._confusion_counts(best),
            "curves": self._curves(tallies),
        }

    def _class_summary(self, label: int, threshold_index: int) -> dict[str, Any]:
        kinds, objects = _counts_reaching(self._detections[label]), int(self._objects[label])
        f1 = _f1(kinds[CORRECT], kinds.sum(axis=0), objects)
        return {
            "objects": objects,
            "detections": int(kinds[:, threshold_index].sum()),
            "correct": int(kinds[CORRECT, threshold_index]),
            "threshold": THRESHOLDS[_best_index(f1)].item() if f1.any() else None,
        }

    def _confusion_counts(self, threshold_index: int) -> list[list[int]]:
        """Each row is a true class, the class that it was taken for, and a count of objects."""
        rows = np.frombuffer(self._confusions, _CONFUSION)
        rows = rows[(rows["from"] <= threshold_index) & (threshold_index < rows["to"])]
        pairs = Counter(zip(rows["truth"].tolist(), rows["taken_for"].tolist(), strict=True))
        return [[*pair, count] for pair, count in sorted(pairs.items())]

    def _curves(self, tallies: Tallies) -> dict[str, Any]:
        """Precision at COCO's 101 recalls: the mean curve, and one for each common class."""
        commonest = np.argsort(-self._objects, kind="stable")[:_CLASS_CURVES].tolist()
        curves = {}
        for kind, tally in tallies.items():
            ranked = enumerate(tally.by_class(range(len(self._objects))))
            by_label = {label: precision_curve(detections) for label, detections in ranked}
            if defined := {label: curve for label, curve in by_label.items() if curve is not None}:
                curves[kind] = {
                    "mean": np.mean(list(defined.values()), axis=0).tolist(),
                    "classes": [[n, defined[n].tolist()] for n in commonest if n in defined],
                }
        return curves


def _score_columns(scores: Floats) -> Ints:
    """The histogram column of each score: the number of thresholds that it reaches."""
    return THRESHOLDS.searchsorted(scores, side="right")


def _counts_reaching(histogram: Any) -> Ints:
    """For each threshold, the count of the scores that reach it."""
    return histogram[..., :0:-1].cumsum(axis=-1)[..., ::-1]


def _f1(correct: Ints, shown: Ints, objects: int) -> Floats:
    return 2 * correct / (shown + objects).clip(1)


def _best_index(f1: Floats) -> int:
    """Of thresholds that tie for the best F1, the middle one is the safest on other images."""
    ties = np.flatnonzero(f1 == f1.max())
    return int(ties[len(ties) // 2])
