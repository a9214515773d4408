"""A micro-batch's detections as one list, to be filtered and then split by image."""

from typing import NamedTuple

import torch
from torch import Tensor

from steadydet.models.detector import Prediction
from steadydet.models.suppression import suppress


class DetectionRows(NamedTuple):
    """One row for each detection, in the order of the images."""

    images: Tensor
    xyxy: Tensor
    labels: Tensor
    scores: Tensor

    def where(self, wanted: Tensor) -> "DetectionRows":
        return self.at(wanted.nonzero()[:, 0])

    def suppressed(self, image_count: int, iou: float, most: int) -> "DetectionRows":
        """The best `most` of each image that NMS leaves, best first."""
        rows = torch.arange(self.images.shape[0], device=self.images.device)
        images = self._split(image_count, rows, self.xyxy, self.scores, self.labels)
        kept = [
            image_rows[suppress(xyxy, scores, labels, iou, most)]
            for image_rows, xyxy, scores, labels in images
        ]
        return self.at(torch.cat(kept))

    def first(self, image_count: int, most: int) -> "DetectionRows":
        rows = torch.arange(self.images.shape[0], device=self.images.device)
        if image_count > 1:
            rows = rows - torch.searchsorted(self.images, self.images)
        return self.where(rows < most)

    def first_of_each_class(self, image_count: int, most: int) -> "DetectionRows":
        ranks = [
            (labels[:, None] == labels).int().tril().sum(dim=1)
            for (labels,) in self._split(image_count, self.labels)
        ]
        return self.where(torch.cat(ranks) <= most)

    def predictions(self, image_count: int, masks: Tensor | None = None) -> list[Prediction]:
        columns = [self.xyxy, self.labels, self.scores, *([] if masks is None else [masks])]
        return [Prediction(*image) for image in self._split(image_count, *columns)]

    def at(self, rows: Tensor) -> "DetectionRows":
        return DetectionRows(*(column[rows] for column in self))

    def _split(self, image_count: int, *columns: Tensor) -> list[tuple[Tensor, ...]]:
        if image_count == 1:  # No lengths are needed, and an export could not read them.
            return [columns]
        numbers = torch.arange(image_count, device=self.images.device)
        lengths = (self.images == numbers[:, None]).sum(dim=1).tolist()
        return list(zip(*(column.split(lengths) for column in columns), strict=True))
