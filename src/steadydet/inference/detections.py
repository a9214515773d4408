"""What a model found in one image, as users get it. Imports no torch."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadydet.core.classes import Category, Id
from steadydet.core.errors import InputError, pip_install
from steadydet.core.geometry import instances
from steadydet.core.geometry.instances import Floats, Ints, to_xyxy
from steadydet.core.geometry.masks import Rle
from steadydet.data.pixels.image_inputs import Input


@dataclass(frozen=True, eq=False)
class Detections:
    """One row for each object, best first, in the pixels of the image as a viewer shows it.

    Attributes:
        image: the image's path, or "image-N" for the Nth image of a stream.
        size: its width and height.
        xyxy: the boxes, as an array of x0, y0, x1, y1.
        scores: an array.
        class_ids: as in the training data.
        class_names: the same classes' names.
        labels: each class's position in `Model.classes`.
        masks: COCO run lengths, or None if the model finds only boxes.
        error: in a stream, why this image has no result. `Model.predict` raises instead.
        frame: in a video, the frame's number, counted from 0.
        time: in a video, the seconds since its first frame.
    """

    image: str
    size: tuple[int, int]
    xyxy: Floats
    scores: Floats
    class_ids: list[Id]
    class_names: list[str]
    labels: Ints = field(repr=False)
    masks: list[dict[str, Any]] | None = field(repr=False)
    error: str | None = None
    frame: int | None = None
    time: float | None = None

    def __len__(self) -> int:
        return len(self.scores)

    def mask(self, row: int) -> NDArray[np.bool_]:
        """One object's mask, as a (height, width) array."""
        if self.masks is None:
            raise InputError(
                "This model finds boxes only. Masks need a mask-rcnn or rfdetr-seg model."
            )
        width, height = self.size
        runs = Rle(height, width, self.masks[row]["counts"].encode()).runs()
        return np.repeat(np.arange(len(runs)) & 1 == 1, runs).reshape(width, height).T

    def to_supervision(self) -> Any:
        """As `supervision.Detections`. Its `class_id` holds `labels` if the ids are not numbers.

        Install that library yourself. Masks stay compressed.
        """
        try:
            supervision = importlib.import_module("supervision")
        except ImportError:
            raise InputError(
                f"This needs the supervision library: {pip_install('supervision')}"
            ) from None
        masks = None
        if self.masks:
            if not hasattr(getattr(supervision, "CompactMask", None), "from_coco_rle"):
                raise InputError(f"Masks need a newer supervision: {pip_install('-U supervision')}")
            rles = (Rle(*self.size[::-1], mask["counts"].encode()) for mask in self.masks)
            extents = to_xyxy(np.array([rle.xywh() for rle in rles]))
            # supervision takes the last pixel of a mask, not the edge after it.
            extents[:, 2:] = np.maximum(extents[:, 2:] - 1, extents[:, :2])
            masks = supervision.CompactMask.from_coco_rle(self.masks, extents, self.size[::-1])
        are_numbers = all(isinstance(key, int) for key in self.class_ids)
        return supervision.Detections(
            xyxy=self.xyxy.astype(np.float32),
            mask=masks,
            confidence=self.scores.astype(np.float32),
            class_id=np.array(self.class_ids if are_numbers else self.labels, np.int64),
            data={"class_name": np.array(self.class_names, str)},
        )


def published(
    image: Input,
    size: tuple[int, int],
    rows: instances.Detections,
    classes: Sequence[Category],
    error: str | None,
) -> Detections:
    categories, masks = [classes[label] for label in rows.labels], None
    if rows.masks is not None:
        masks = [rle.coco() | {"counts": rle.counts.decode()} for rle in rows.masks]
    ids, names = [category.id for category in categories], list(map(str, categories))
    columns = to_xyxy(rows.xywh), rows.scores, ids, names, rows.labels, masks
    number, seconds = image.frame[:2] if image.frame else (None, None)
    return Detections(image.name, size, *columns, error, number, seconds)
