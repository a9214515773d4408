"""Generated labels and detections for COCO evaluators, made with numpy and pycocotools only.

Each image has a separate random stream, so a shorter run is a prefix of a longer one.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as mask_utils

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Record = dict[str, Any]

COCO_CLASSES = 80


@dataclass(frozen=True)
class Sample:
    """One image. Boxes are xywh, labels start at 1, masks are compressed RLE."""

    image_id: int
    width: int
    height: int
    gt_boxes: Floats
    gt_labels: Ints
    gt_areas: Floats
    gt_crowd: NDArray[np.bool_]
    boxes: Floats
    labels: Ints
    scores: Floats
    gt_masks: list[Record] | None = None
    masks: list[Record] | None = None

    def image_record(self) -> Record:
        return {"id": self.image_id, "width": self.width, "height": self.height}

    def gt_records(self, first_id: int) -> list[Record]:
        return self._records(
            self.gt_masks,
            id=np.arange(first_id, first_id + len(self.gt_boxes)),
            category_id=self.gt_labels,
            bbox=self.gt_boxes,
            area=self.gt_areas,
            iscrowd=self.gt_crowd.astype(int),
        )

    def detection_records(self) -> list[Record]:
        """Masked detections carry no bbox, so pycocotools sizes them by mask area."""
        boxes = {"bbox": self.boxes} if self.masks is None else {}
        return self._records(self.masks, category_id=self.labels, score=self.scores, **boxes)

    def _records(self, masks: list[Record] | None, **columns: NDArray[Any]) -> list[Record]:
        lists = {name: column.tolist() for name, column in columns.items()}
        if masks is not None:
            lists["segmentation"] = masks
        return [
            dict(zip(lists, row, strict=True), image_id=self.image_id)
            for row in zip(*lists.values(), strict=True)
        ]


def _random_boxes(
    rng: np.random.Generator, count: int, size: Floats, sides: tuple[float, float]
) -> Floats:
    side = np.exp(rng.uniform(*np.log(sides), (count, 1)))
    aspect = np.exp(rng.normal(0, 0.25, (count, 1)))
    wh = np.minimum(side * np.hstack([aspect, 1 / aspect]), size)
    return np.hstack([rng.random((count, 2)) * (size - wh), wh]).round(2)


def _ellipses(boxes: Floats, width: int, height: int) -> list[Record]:
    if len(boxes) == 0:
        return []
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    unit = (np.stack([np.cos(angles), np.sin(angles)], axis=1) + 1) / 2
    polygons = (boxes[:, None, :2] + unit * boxes[:, None, 2:]).reshape(len(boxes), -1)
    rles = mask_utils.frPyObjects(polygons.tolist(), height, width)
    return [{"size": [height, width], "counts": rle["counts"].decode()} for rle in rles]


def _sample(
    rng: np.random.Generator,
    image_id: int,
    *,
    width: int,
    height: int,
    objects: int,
    detections: int,
    classes: int,
    sides: tuple[float, float],
    crowd_rate: float,
    masks: bool,
) -> Sample:
    size = np.array([width, height], dtype=np.float64)
    prior = 1 / np.arange(1, classes + 1)  # Class frequencies are long-tailed, as in COCO.
    prior /= prior.sum()
    gt_boxes = _random_boxes(rng, objects, size, sides)
    gt_labels = rng.choice(classes, objects, p=prior) + 1
    gt_crowd = rng.random(objects) < crowd_rate

    # Start from low-scoring background; turn some into jittered copies of objects.
    boxes = _random_boxes(rng, detections, size, sides)
    labels = rng.choice(classes, detections, p=prior) + 1
    scores = rng.beta(1, 10, detections)
    hits = min(4 * objects, int(0.8 * detections))
    if hits:
        source = rng.integers(objects, size=hits)
        noise = rng.uniform(0.01, 0.2, hits)
        extent = np.tile(gt_boxes[source, 2:], 2)
        moved = gt_boxes[source] + rng.normal(size=(hits, 4)) * noise[:, None] * extent
        xy = moved[:, :2].clip(0, size - 1)
        boxes[:hits] = np.hstack([xy, moved[:, 2:].clip(1, size - xy)]).round(2)
        labels[:hits] = np.where(rng.random(hits) < 0.85, gt_labels[source], labels[:hits])
        scores[:hits] = (0.9 - 4 * noise + rng.normal(0, 0.15, hits)).clip(0.01, 1)
    order = rng.permutation(detections)
    boxes, labels = boxes[order], labels[order]
    # Three decimals force ties within and across images; float32 is what a model emits.
    scores = scores[order].round(3).astype(np.float32).astype(np.float64)

    gt_masks = _ellipses(gt_boxes, width, height) if masks else None
    gt_areas = gt_boxes[:, 2] * gt_boxes[:, 3]
    if gt_masks:
        gt_areas = np.array([mask_utils.area(rle) for rle in gt_masks], dtype=np.float64)
    return Sample(
        image_id=image_id,
        width=width,
        height=height,
        gt_boxes=gt_boxes,
        gt_labels=gt_labels,
        gt_areas=gt_areas,
        gt_crowd=gt_crowd,
        boxes=boxes,
        labels=labels,
        scores=scores,
        gt_masks=gt_masks,
        masks=_ellipses(boxes, width, height) if masks else None,
    )


def coco_like(
    images: int = 5000, detections: int = 100, masks: bool = False, seed: int = 0
) -> Iterator[Sample]:
    """640x480, 80 classes, about 7 objects per image (some have none), 1% crowd."""
    for image_id in range(1, images + 1):
        rng = np.random.default_rng([seed, image_id])
        yield _sample(
            rng,
            image_id,
            width=640,
            height=480,
            objects=int(rng.negative_binomial(2, 2 / 9)),
            detections=detections,
            classes=COCO_CLASSES,
            sides=(8, 320),
            crowd_rate=0.01,
            masks=masks,
        )


def crowded(
    images: int = 500, detections: int = 1000, masks: bool = False, seed: int = 0
) -> Iterator[Sample]:
    """2048x1536, one class, 20 to 2,000 (log-uniform) tiny objects per image."""
    for image_id in range(1, images + 1):
        rng = np.random.default_rng([seed, image_id])
        yield _sample(
            rng,
            image_id,
            width=2048,
            height=1536,
            objects=round(np.exp(rng.uniform(np.log(20), np.log(2000)))),
            detections=detections,
            classes=1,
            sides=(6, 40),
            crowd_rate=0.0,
            masks=masks,
        )


def categories(classes: int) -> list[Record]:
    return [{"id": label, "name": f"class_{label}"} for label in range(1, classes + 1)]


def write_json(samples: Iterable[Sample], classes: int, folder: Path) -> None:
    """Write gt.json and detections.json, holding one image's detections at a time."""
    folder.mkdir(parents=True, exist_ok=True)
    images: list[Record] = []
    annotations: list[Record] = []
    with (folder / "detections.json").open("w") as file:
        file.write("[")
        separator = ""
        for sample in samples:
            images.append(sample.image_record())
            annotations += sample.gt_records(first_id=len(annotations) + 1)
            if records := sample.detection_records():
                file.write(separator + json.dumps(records)[1:-1])
                separator = ","
        file.write("]")
    gt = {
        "info": {},
        "images": images,
        "annotations": annotations,
        "categories": categories(classes),
    }
    (folder / "gt.json").write_text(json.dumps(gt))
