"""Score detections against a store, image by image, for boxes and masks together."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from steadydet.core.geometry.instances import Detections, Floats, Ints, Objects
from steadydet.core.geometry.masks import checked_areas, rectangle
from steadydet.core.reporter import Reporter
from steadydet.data.store import Store
from steadydet.metrics import summary
from steadydet.metrics.tally import Predicted, Tally, Truth


class Scorer:
    def __init__(
        self, store: Store, iou_types: Sequence[str], max_dets: int, protocol: str
    ) -> None:
        self._store = store
        self.tallies = {kind: Tally(protocol, max_dets) for kind in iou_types}

    def update(
        self,
        image: int,
        size: tuple[int, int],
        detections: Detections,
        box_areas: Floats | None = None,
        mask_areas: Floats | None = None,
    ) -> None:
        """`detections` use the store's labels. Their areas are computed unless they are given."""
        objects = self._store.objects(image, masks="segm" in self.tallies)
        for kind, tally in self.tallies.items():
            if kind == "bbox":
                areas = (
                    detections.xywh[:, 2] * detections.xywh[:, 3]
                    if box_areas is None
                    else box_areas
                )
                predicted = Predicted(detections.xywh, detections.labels, areas, detections.scores)
            else:
                assert detections.masks is not None
                areas = checked_areas(detections.masks) if mask_areas is None else mask_areas
                predicted = Predicted(detections.masks, detections.labels, areas, detections.scores)
            tally.add(int(self._store.id_ranks[image]), truth_of(objects, kind, size), predicted)

    def merge(self, tallies: summary.Tallies) -> None:
        for kind, tally in self.tallies.items():
            tally.merge(tallies[kind])

    def result(self, *, interval: bool = False, total_images: int | None = None) -> dict[str, Any]:
        """The JSON object of `score` and `eval`."""
        classes = {label: category._asdict() for label, category in enumerate(self._store.classes)}
        return summary.result(self.tallies, classes, interval=interval, total_images=total_images)


def report_cap(objects_per_image: Ints, max_dets: int, reporter: Reporter) -> None:
    if crowded := np.count_nonzero(objects_per_image > max_dets):
        reporter.note(
            f"Images with more than {max_dets} objects ({crowded:,}; the most is "
            f"{objects_per_image.max():,}) can lose recall to the cap on detections. "
            "--max-dets raises it."
        )


def report_maskless(store: Store, origin: object, reporter: Reporter) -> None:
    if count := store.object_count - store.mask_count:
        reporter.note(
            f"{origin}: objects with no mask ({count:,}) count for boxes only; "
            "mask AP ignores detections inside them."
        )


def truth_of(objects: Objects, iou_type: str, size: tuple[int, int]) -> Truth:
    truth = Truth(objects.xywh, objects.labels, objects.areas, objects.crowd, objects.difficult)
    if iou_type == "bbox":
        return truth
    width, height = size
    boxes = objects.xywh.clip(-max(size), 2 * max(size))
    masks = [
        (mask or rectangle(tuple(box))).to_rle(height, width)
        for mask, box in zip(objects.masks, boxes.tolist(), strict=True)
    ]
    maskless = np.array([mask is None for mask in objects.masks], bool)
    return truth._replace(shapes=masks, crowd=objects.crowd | maskless)
