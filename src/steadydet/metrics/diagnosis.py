"""Why a score is what it is, gathered as evaluation streams.

What stays is a histogram of scores for each class, 6 bytes for each object that was taken for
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
    found: Detections

    def counts(self, threshold: float) -> dict[str, int]:
        judged = self.judged
        correct = int((judged.found_at >= threshold).sum())
        wrong = int((judged.scores >= threshold).sum()) - correct
        return {"objects": len(judged.object_labels), "correct": correct, "wrong": wrong}


class Diagnosis:
    """The order of the images changes nothing."""

    def __init__(self, classes: int) -> None:
        # Column n counts the scores that pass exactly n thresholds.
        self._detections = np.zeros((classes, len(KINDS), len(THRESHOLDS) + 1), np.int32)
        self._noticed = np.zeros(len(THRESHOLDS) + 1, np.int64)
        self._objects = np.zeros(classes, np.int64)
        self._confusions = bytearray()
        self.worst: list[Example] = []
        self.first: list[Example] = []  # The same at every evaluation, so they show progress.

    def add(self, example: Example) -> None:
        judged = example.judged
        np.add.at(self._detections, (judged.labels, judged.kinds, _passed(judged.scores)), 1)
        np.add.at(self._noticed, _passed(judged.noticed_at), 1)
        np.add.at(self._objects, judged.object_labels, 1)
        # It counts as confused from the threshold that loses its correct detection.
        start, end = _passed(judged.found_at), _passed(judged.confused_at)
        columns = judged.object_labels, judged.confused_with, start, end
        rows = zip(*(column[start < end] for column in columns), strict=True)
        self._confusions += np.array(list(rows), _CONFUSION).tobytes()
        self.first = sorted([*self.first, example], key=lambda own: own.image)[:_FIRST_IMAGES]
        if judged.badness > 0:
            ranked = sorted([*self.worst, example], key=lambda e: (-e.judged.badness, e.image))
            self.worst = ranked[:_WORST_IMAGES]

    def result(self, tallies: Tallies) -> dict[str, Any]:
        """Counts are at the threshold with the best F1. Classes go by their place in the store."""
        kinds = _passing(self._detections.sum(axis=0))
        correct, shown, objects = kinds[CORRECT], kinds.sum(axis=0), int(self._objects.sum())
        f1 = _f1(correct, shown, objects)
        at = _best(f1)
        errors = {kind: int(kinds[row, at]) for row, kind in enumerate(KINDS) if row != CORRECT}
        return {
            "threshold": THRESHOLDS[at].item(),
            "objects": objects,
            "detections": int(shown[at]),
            "correct": int(correct[at]),
            "f1": f1[at].item(),
            "errors": errors | {"missed": int(self._noticed[: at + 1].sum())},
            "by_threshold": {"correct": correct.tolist(), "detections": shown.tolist()},
            "classes": [self._of_class(label, at) for label in range(len(self._objects))],
            "confusions": self._confused(at),
            "curves": self._curves(tallies),
        }

    def _of_class(self, label: int, at: int) -> dict[str, Any]:
        kinds, objects = _passing(self._detections[label]), int(self._objects[label])
        f1 = _f1(kinds[CORRECT], kinds.sum(axis=0), objects)
        return {
            "objects": objects,
            "detections": int(kinds[:, at].sum()),
            "correct": int(kinds[CORRECT, at]),
            "threshold": THRESHOLDS[_best(f1)].item() if f1.any() else None,
        }

    def _confused(self, at: int) -> list[list[int]]:
        """The true class, the class that it was taken for, and how many objects."""
        rows = np.frombuffer(self._confusions, _CONFUSION)
        rows = rows[(rows["from"] <= at) & (at < rows["to"])]
        pairs = Counter(zip(rows["truth"].tolist(), rows["taken_for"].tolist(), strict=True))
        return [[*pair, count] for pair, count in sorted(pairs.items())]

    def _curves(self, tallies: Tallies) -> dict[str, Any]:
        """Precision at COCO's 101 recalls: the mean, and the commonest classes' own."""
        commonest = np.argsort(-self._objects, kind="stable")[:_CLASS_CURVES].tolist()
        curves = {}
        for kind, tally in tallies.items():
            ranked = enumerate(tally.by_class(range(len(self._objects))))
            own = {label: precision_curve(detections) for label, detections in ranked}
            if defined := {label: curve for label, curve in own.items() if curve is not None}:
                curves[kind] = {
                    "mean": np.mean(list(defined.values()), axis=0).tolist(),
                    "classes": [[n, defined[n].tolist()] for n in commonest if n in defined],
                }
        return curves


def _passed(scores: Floats) -> Ints:
    return THRESHOLDS.searchsorted(scores, side="right")


def _passing(histogram: Any) -> Ints:
    """For each threshold, the count of the scores that reach it."""
    return histogram[..., :0:-1].cumsum(axis=-1)[..., ::-1]


def _f1(correct: Ints, shown: Ints, objects: int) -> Floats:
    return 2 * correct / (shown + objects).clip(1)


def _best(f1: Floats) -> int:
    """The middle one of equals, which is the safest on other images."""
    equals = np.flatnonzero(f1 == f1.max())
    return int(equals[len(equals) // 2])
