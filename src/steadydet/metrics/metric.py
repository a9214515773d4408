"""The public metric: update, merge, compute."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from steadydet.core.classes import Id
from steadydet.core.errors import InputError, brief
from steadydet.metrics import summary
from steadydet.metrics.arrays import Fields, as_predicted, as_truth, check_mask_sizes
from steadydet.metrics.tally import Tally

MOST_DETECTIONS = 65_535  # A rank is kept in 16 bits.


class Metric:
    """COCO's or Pascal VOC's AP over images that come one at a time, in any order.

    The metric keeps 27 bytes per detection, and can be pickled for another process that runs the
    same release. `iou_types` is "bbox", "segm" or a list of both. `protocol` is "coco", "voc07"
    or "voc", and `box_format` is "xyxy" or "xywh".
    """

    def __init__(
        self,
        iou_types: str | Sequence[str] = "bbox",
        *,
        max_dets: int = 100,
        protocol: str = "coco",
        box_format: str = "xyxy",
    ) -> None:
        _check_choice("protocol", protocol, ("coco", "voc07", "voc"))
        _check_choice("box_format", box_format, ("xyxy", "xywh"))
        check_cap(max_dets)
        self._box_format = box_format
        self._tallies = {kind: Tally(protocol, max_dets) for kind in checked_types(iou_types)}
        self._settings = sorted(self._tallies), protocol, max_dets

    def update(self, image_id: Id, predictions: Fields, targets: Fields) -> None:
        """Score one image. The values are arrays, tensors or lists, in the image's own pixels.

        `predictions` has "labels", "scores", and "boxes" or "masks". `targets` has "labels",
        "boxes" or "masks", and may have "iscrowd", "difficult" and "area". A mask is a COCO RLE,
        or a bitmap that is set where it is over 0.5.
        """
        image_id, parts = checked_id(image_id), {}
        for kind, tally in self._tallies.items():
            if image_id in tally.images:
                raise InputError(
                    f"Image {brief(image_id)} is scored already. Give each its own id."
                )
            place = "its targets: "
            try:
                truth = as_truth(targets, kind, self._box_format)
                place = "its predictions: "
                predicted = as_predicted(predictions, kind, self._box_format)
                place = ""
                check_mask_sizes(truth, predicted)
            except (ValueError, TypeError) as error:
                raise InputError(f"Image {brief(image_id)}: {place}{error}.") from None
            parts[kind] = truth, predicted
        for kind, (truth, predicted) in parts.items():  # Last, so that an error changes nothing.
            self._tallies[kind].add(image_id, truth, predicted)

    def merge(self, *others: Metric) -> None:
        """Add other metrics' images. An image that a sampler repeated counts once."""
        for other in others:
            if other._settings != self._settings:
                raise InputError(
                    f"Only metrics with the same settings merge: {self._settings} is not "
                    f"{other._settings}."
                )
        for other in others:
            for kind, tally in self._tallies.items():
                tally.merge(other._tallies[kind])

    def compute(self, *, interval: bool = False) -> dict[str, Any]:
        """The object that `steadydet score --json` prints. `interval` adds 95% intervals."""
        labels = next(iter(self._tallies.values())).labels()
        classes = {label: {"id": label} for label in labels}
        return summary.result(self._tallies, classes, interval=interval)


def checked_types(iou_types: str | Sequence[str]) -> list[str]:
    kinds = [iou_types] if isinstance(iou_types, str) else list(iou_types)
    for kind in kinds or [""]:
        _check_choice("iou_types", kind, ("bbox", "segm"))
    return kinds


def checked_id(image_id: Any) -> Id:
    try:
        return str(image_id) if isinstance(image_id, str) else operator.index(image_id)
    except TypeError:
        raise InputError(f"An image id is a whole number or a string, not {image_id!r}.") from None


def check_cap(max_dets: Any) -> None:
    if max_dets not in range(1, MOST_DETECTIONS + 1):
        raise InputError(f"The cap on detections is 1 to {MOST_DETECTIONS:,}, not {max_dets!r}.")


def _check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} is one of {', '.join(choices)}; not {brief(value)}.")
