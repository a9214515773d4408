"""COCO's AP and AR, equal to pycocotools', from 26 bytes a detection.

pycocotools matches each image 40 times: 10 IoU thresholds by 4 area ranges. Here those 40 lanes
are the bits of one integer (bit 4 * threshold + area), and only close pairs are visited.
"""

import numpy as np
from numpy.typing import NDArray

from steadydet.core.instances import Flags, Floats, Ints
from steadydet.metrics.overlap import Found, Pairs, Truth, best_per_class, close_pairs
from steadydet.metrics.summary import UNDEFINED, Summary, defined_mean

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_POINTS = np.linspace(0.0, 1.0, 101)
AREA_RANGES = np.array([[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]])  # Ends included.
_LANES = 40
_ALL_LANES = (1 << _LANES) - 1
_ALL_THRESHOLDS = 0x1111111111
_RECORD = np.dtype(
    [
        ("score", "<f8"),
        ("image", "<u4"),
        ("label", "<u2"),
        ("rank", "<u2"),
        ("hit", "u1", 5),
        ("ignored", "u1", 5),
    ]
)


class CocoMetric:
    def __init__(self, classes: int, max_dets: int) -> None:
        self._caps = (1, min(10, max_dets), max_dets)
        self._records = bytearray()
        self._positives = np.zeros((classes, len(AREA_RANGES)), np.int64)

    def update(self, image_rank: int, truth: Truth, found: Found) -> None:
        """Match one image. `image_rank`, its place among the sorted ids, breaks score ties."""
        truth_ignored = np.where(truth.crowd, _ALL_LANES, _lanes_excluding(truth.areas))
        counted = 1 - (truth_ignored[:, None] >> np.arange(len(AREA_RANGES)) & 1)
        np.add.at(self._positives, truth.labels, counted)
        rows, ranks = best_per_class(found, self._caps[-1])
        pairs = close_pairs(found, rows, truth, IOU_THRESHOLDS[0], truth.crowd)
        hit, matched = _match(pairs, len(rows), truth_ignored, truth.crowd)
        ignored = (matched & ~hit) | (_lanes_excluding(found.areas[rows]) & ~matched)
        records = np.empty(len(rows), _RECORD)
        records["score"], records["label"] = found.scores[rows], found.labels[rows]
        records["image"], records["rank"] = image_rank, ranks
        records["hit"], records["ignored"] = _low_bytes(hit), _low_bytes(ignored)
        self._records += records.tobytes()

    def compute(self) -> Summary:
        precision, recall = self._curves()
        means = {
            "AP": precision[..., 0],
            "AP50": precision[0, ..., 0],
            "AP75": precision[5, ..., 0],
            "APs": precision[..., 1],
            "APm": precision[..., 2],
            "APl": precision[..., 3],
            "AR1": recall[..., 0, 0],
            "AR10": recall[..., 0, 1],
            "AR100": recall[..., 0, 2],
            "ARs": recall[..., 1, 2],
            "ARm": recall[..., 2, 2],
            "ARl": recall[..., 3, 2],
        }
        per_class = [
            {
                "AP": defined_mean(precision[:, :, label, 0]),
                "AP50": defined_mean(precision[0, :, label, 0]),
            }
            for label in range(len(self._positives))
        ]
        overall = {name: defined_mean(values) for name, values in means.items()}
        return Summary(overall, per_class, self._positives[:, 0].tolist())

    def _curves(self) -> tuple[Floats, Floats]:
        """Precision [IoU, recall, class, area] at the top cap; recall [IoU, class, area, cap]."""
        classes, areas = self._positives.shape
        precision = np.full((len(IOU_THRESHOLDS), len(RECALL_POINTS), classes, areas), UNDEFINED)
        recall = np.full((len(IOU_THRESHOLDS), classes, areas, len(self._caps)), UNDEFINED)
        records = np.frombuffer(self._records, _RECORD)
        labels = records["label"].copy()
        for label in np.flatnonzero(self._positives.any(axis=1)):
            rows = records[labels == label]
            rows = rows[np.lexsort((rows["rank"], rows["image"], -rows["score"]))]
            hits, ignored, ranks = rows["hit"].T.copy(), rows["ignored"].T.copy(), rows["rank"]
            for lane in range(_LANES):
                (threshold, area), (byte, bit) = divmod(lane, areas), divmod(lane, 8)
                if positives := self._positives[label, area]:
                    hit = hits[byte] & (1 << bit) != 0
                    counted = hit[ignored[byte] & (1 << bit) == 0]
                    precision[threshold, :, label, area] = _interpolated(counted, positives)
                    found = np.count_nonzero(ranks[hit][:, None] < self._caps, axis=0)
                    recall[threshold, label, area] = found / positives
        return precision, recall


def _interpolated(hits: Flags, positives: int) -> Floats:
    # Precision peaks only at hits, so the misses need no entries.
    seen = np.flatnonzero(hits) + 1
    found = np.arange(1, len(seen) + 1)
    curve = np.append(found / (seen + np.spacing(1)), 0.0)
    envelope = np.maximum.accumulate(curve[::-1])[::-1]
    return envelope[np.searchsorted(found / positives, RECALL_POINTS)]


def _lanes_excluding(areas: Floats) -> Ints:
    outside = (areas[:, None] < AREA_RANGES[:, 0]) | (areas[:, None] > AREA_RANGES[:, 1])
    return (outside @ np.array([1, 2, 4, 8], np.int64)) * _ALL_THRESHOLDS


def _low_bytes(lanes: Ints) -> NDArray[np.uint8]:
    return lanes.astype("<i8").view(np.uint8).reshape(-1, 8)[:, :5]


def _match(pairs: Pairs, detections: int, ignored: Ints, crowd: Flags) -> tuple[Ints, Ints]:
    """For each detection, the lanes in which it found a counted object, and any object."""
    # Best detection first; then its best IoU; on equal IoU pycocotools takes the later object.
    order = np.lexsort((-pairs.truth, -pairs.iou, pairs.detection))
    passed = np.searchsorted(IOU_THRESHOLDS, pairs.iou[order], side="right")
    choices = list(zip(pairs.truth[order].tolist(), ((1 << 4 * passed) - 1).tolist(), strict=True))
    owners, starts = np.unique(pairs.detection[order], return_index=True)
    bounds = [*starts.tolist(), len(choices)]
    ignored_lanes, is_crowd, taken = ignored.tolist(), crowd.tolist(), [0] * len(crowd)
    hit, matched = np.zeros((2, detections), np.int64)
    for detection, start, end in zip(owners.tolist(), bounds, bounds[1:], strict=False):
        done = 0
        for truth, lanes in choices[start:end]:
            won = lanes & ~(ignored_lanes[truth] | taken[truth] | done)
            taken[truth] |= won
            done |= won
        hit[detection] = done
        for truth, lanes in choices[start:end]:  # Crowds and out-of-range objects come second.
            won = lanes & ignored_lanes[truth] & ~(taken[truth] | done)
            if not is_crowd[truth]:
                taken[truth] |= won
            done |= won
        matched[detection] = done
    return hit, matched
