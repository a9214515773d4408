"""The objects of one image, labelled or predicted, in that image's own pixels."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from steadydet.core.geometry.masks import Mask, Rle

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Objects:
    xywh: Floats
    labels: Ints
    areas: Floats
    crowd: Flags
    difficult: Flags  # Used only by Pascal VOC's AP.
    masks: list[Mask | None]

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Detections:
    xywh: Floats
    labels: Ints
    scores: Floats
    masks: list[Rle] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, rows: Ints) -> Detections:
        masks = None if self.masks is None else [self.masks[row] for row in rows]
        return Detections(self.xywh[rows], self.labels[rows], self.scores[rows], masks)


def to_xyxy(xywh: Floats) -> Floats:
    return np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])


def to_xywh(xyxy: Floats) -> Floats:
    return np.hstack([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]])
