"""A micro-batch's detections as one list, to be filtered and then split by image."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from steadydet.models.suppression import by_image, suppress


@dataclass(frozen=True)
class Prediction:
    """Best first, in the input's pixels. Each mask is a small grid of chances over its box."""

    xyxy: Tensor
    labels: Tensor
    scores: Tensor
    masks: Tensor | None = None


class DetectionRows(NamedTuple):
    """One row for each detection, in the order of the images."""

    images: Tensor
    xyxy: Tensor
    labels: Tensor
    scores: Tensor
    masks: Tensor | None = None

    @classmethod
    def from_tables(cls, xyxy: Tensor, labels: Tensor, scores: Tensor) -> "DetectionRows":
        """Each argument is [images, count, ...]."""
        numbers = torch.arange(scores.shape[0], device=scores.device)[:, None].expand_as(scores)
        return cls(*(column.flatten(0, 1) for column in (numbers, xyxy, labels, scores)))

    def where(self, wanted: Tensor) -> "DetectionRows":
        return self.at(wanted.nonzero()[:, 0])

    def suppressed(self, image_count: int, iou: float, most: int) -> "DetectionRows":
        """The best `most` of each image that NMS leaves, best first."""
        columns = self.images, self.xyxy, self.scores, self.labels
        return self.at(suppress(*columns, image_count, iou, most))

    def first(self, image_count: int, most: int) -> "DetectionRows":
        rows = torch.arange(self.images.shape[0], device=self.images.device)
        return self.where(rows - self._first_row_of_image(image_count) < most)

    def first_of_each_class(self, image_count: int, classes: int, most: int) -> "DetectionRows":
        is_of_class = (
            self.labels[:, None] == torch.arange(classes, device=self.labels.device)
        ).int()
        earlier = is_of_class.cumsum(dim=0) - is_of_class
        ranks = earlier - earlier[self._first_row_of_image(image_count)]
        return self.where(ranks.gather(1, self.labels[:, None])[:, 0] < most)

    def predictions(self, image_count: int) -> list[Prediction]:
        columns = [column for column in self[1:] if column is not None]
        return [Prediction(*image) for image in by_image(self.images, image_count, *columns)]

    def at(self, rows: Tensor) -> "DetectionRows":
        return DetectionRows(*(column[rows] for column in self if column is not None))

    def _first_row_of_image(self, image_count: int) -> Tensor:
        numbers = torch.arange(image_count, device=self.images.device)
        return (self.images < numbers[:, None]).sum(dim=1)[self.images]
