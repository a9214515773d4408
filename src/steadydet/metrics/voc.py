"""Pascal VOC's AP at IoU 0.5, on continuous coordinates. Crowds count as difficult objects."""

import numpy as np

from steadydet.core.instances import Flags
from steadydet.metrics.overlap import Found, Truth, best_per_class, close_pairs
from steadydet.metrics.summary import UNDEFINED, Summary, defined_mean

_IOU = 0.5
_ELEVEN_POINTS = np.arange(0, 1.1, 0.1)  # As the reference code has them, rounding included.
_RECORD = np.dtype([("score", "<f8"), ("image", "<u4"), ("label", "<u2"), ("hit", "?")])


class VocMetric:
    def __init__(self, classes: int, *, eleven_points: bool) -> None:
        self._eleven_points = eleven_points
        self._records = bytearray()
        self._positives = np.zeros(classes, np.int64)

    def update(self, image_rank: int, truth: Truth, found: Found) -> None:
        np.add.at(self._positives, truth.labels, ~truth.crowd)
        rows, _ = best_per_class(found, len(found.labels))
        pairs = close_pairs(found, rows, truth, _IOU, np.zeros_like(truth.crowd))
        # Each detection has one choice, taken or not: its best IoU, the first object on a tie.
        order = np.lexsort((pairs.truth, -pairs.iou, pairs.detection))
        choosers, first = np.unique(pairs.detection[order], return_index=True)
        chosen = pairs.truth[order][first]
        records = np.zeros(len(rows), _RECORD)
        records["score"], records["label"] = found.scores[rows], found.labels[rows]
        records["image"] = image_rank
        records["hit"][choosers[np.unique(chosen, return_index=True)[1]]] = True
        self._records += np.delete(records, choosers[truth.crowd[chosen]]).tobytes()

    def compute(self) -> Summary:
        records = np.frombuffer(self._records, _RECORD)
        scores = np.full(len(self._positives), UNDEFINED)
        for label in np.flatnonzero(self._positives):
            rows = records[records["label"] == label]
            hits = rows["hit"][np.lexsort((rows["image"], -rows["score"]))]
            scores[label] = self._average_precision(hits, self._positives[label])
        names = ("AP", "AP50")
        per_class = [dict.fromkeys(names, score) for score in scores.tolist()]
        overall = dict.fromkeys(names, defined_mean(scores))
        return Summary(overall, per_class, self._positives.tolist())

    def _average_precision(self, hits: Flags, positives: int) -> float:
        found = np.arange(1, np.count_nonzero(hits) + 1)
        curve = np.append(found / (np.flatnonzero(hits) + 1), 0.0)
        envelope = np.maximum.accumulate(curve[::-1])[::-1]
        if self._eleven_points:
            return float(envelope[np.searchsorted(found / positives, _ELEVEN_POINTS)].mean())
        return float(envelope.sum() / positives)
