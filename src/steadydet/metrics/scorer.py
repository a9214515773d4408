"""Score detections against a store, image by image, for boxes and masks together."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from steadydet.core.instances import Detections, Floats, Ints, Objects
from steadydet.core.masks import rectangle
from steadydet.core.problems import Say
from steadydet.data.store import Store
from steadydet.metrics.coco import CocoMetric
from steadydet.metrics.overlap import Found, Truth
from steadydet.metrics.voc import VocMetric


class Scorer:
    def __init__(
        self, store: Store, iou_types: Sequence[str], max_dets: int, protocol: str = "coco"
    ) -> None:
        self._store, self._max_dets, self._images = store, max_dets, 0
        classes = len(store.classes)
        self._metrics = {
            iou_type: CocoMetric(classes, max_dets)
            if protocol == "coco"
            else VocMetric(classes, eleven_points=protocol == "voc07")
            for iou_type in iou_types
        }

    def update(
        self, image: int, size: tuple[int, int], found: Detections, areas: Floats | None = None
    ) -> None:
        """`found` has the store's labels. Box AP sizes a detection by `areas`, or by its box."""
        self._images += 1
        rank = int(self._store.id_ranks[image])
        objects = self._store.objects(image, masks="segm" in self._metrics)
        if metric := self._metrics.get("bbox"):
            truth = Truth(objects.xywh, objects.labels, objects.areas, objects.crowd)
            areas = found.xywh[:, 2] * found.xywh[:, 3] if areas is None else areas
            metric.update(rank, truth, Found(found.xywh, found.labels, areas, found.scores))
        if metric := self._metrics.get("segm"):
            assert found.masks is not None
            areas = np.array([mask.area() for mask in found.masks], np.float64)
            masked = Found(found.masks, found.labels, areas, found.scores)
            metric.update(rank, _mask_truth(objects, size), masked)

    def result(self) -> dict[str, Any]:
        """The JSON object of `score` and `eval`."""
        summaries = {iou_type: metric.compute() for iou_type, metric in self._metrics.items()}
        objects = next(iter(summaries.values())).objects
        per_class = [
            {"id": category.id, "name": category.name, "objects": objects[label]}
            | {iou_type: summary.per_class[label] for iou_type, summary in summaries.items()}
            for label, category in enumerate(self._store.classes)
        ]
        return {
            "images": self._images,
            "max_dets": self._max_dets,
            "metrics": {iou_type: summary.overall for iou_type, summary in summaries.items()},
            "per_class": per_class,
        }


def report_cap(objects_per_image: Ints, max_dets: int, say: Say) -> None:
    if crowded := np.count_nonzero(objects_per_image > max_dets):
        say(
            f"Images with more than {max_dets} objects ({crowded:,}; the most is "
            f"{objects_per_image.max():,}) can lose recall to the cap on detections. "
            "--max-dets raises it."
        )


def report_maskless(store: Store, origin: object, say: Say) -> None:
    if count := store.object_count - store.mask_count:
        say(
            f"{origin}: objects with no mask ({count:,}) count for boxes only; "
            "mask AP ignores what is found inside them."
        )


def _mask_truth(objects: Objects, size: tuple[int, int]) -> Truth:
    width, height = size
    boxes = objects.xywh.clip(-max(size), 2 * max(size))
    masks = [
        (mask or rectangle(tuple(box))).to_rle(height, width)
        for mask, box in zip(objects.masks, boxes.tolist(), strict=True)
    ]
    maskless = np.array([mask is None for mask in objects.masks], bool)
    return Truth(masks, objects.labels, objects.areas, objects.crowd | maskless)
