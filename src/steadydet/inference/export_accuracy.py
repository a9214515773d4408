"""The data of an int8 export: some images calibrate it, and others show what it cost in AP."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torchvision.ops import batched_nms

from steadydet.core.errors import InputError, SteadydetError, plural
from steadydet.core.geometry.paste import SoftDetections
from steadydet.core.reporter import Reporter
from steadydet.data.dataset import Split, subset
from steadydet.data.loading.batches import plain_plan
from steadydet.data.loading.sample import load_sample
from steadydet.inference.evaluation import Evaluator
from steadydet.models.exporting.metadata import class_ids
from steadydet.models.exporting.running import Arrays, file_inputs
from steadydet.models.exporting.variant import Variant
from steadydet.models.spec import ModelSpec

_MOST_CALIBRATING, _MOST_SCORED = 64, 200
_MOST_LOST = 0.02
Scores = dict[str, float]  # AP, for "bbox" and perhaps "segm".


class Int8Data:
    def __init__(self, spec: ModelSpec, variant: Variant, split: Split, reporter: Reporter) -> None:
        if len(split) < 2:
            raise InputError(
                f"{split.source} has {plural(len(split), 'image')}. --int8 calibrates on some "
                "and is scored on others, so give --data a few dozen."
            )
        self._spec, self._variant = spec, variant
        self.calibrating = subset(split, min(max(len(split) // 3, 1), _MOST_CALIBRATING))
        others = replace(split, images=np.setdiff1d(split.images, self.calibrating.images))
        self.scored = subset(others, _MOST_SCORED)
        self._evaluator = Evaluator(spec, self.scored, "coco", None, reporter)
        self._labels = {key: n for n, key in enumerate(class_ids(spec, variant).tolist())}

    def calibration_inputs(self) -> Iterator[Arrays]:
        for image in self.calibrating.images.tolist():
            yield file_inputs([self._picture(image)], self._spec.resizing, self._variant)

    def scores(self, detect: Callable[[Image.Image], Arrays]) -> Scores:
        def detections(image: int) -> SoftDetections:
            picture, size = self._picture(image), self.scored.size(image)
            outputs = detect(picture)
            found = SoftDetections(
                size,
                (outputs["boxes"] * np.tile(np.divide(size, picture.size), 2)).astype(np.float32),
                np.array([self._labels[key] for key in outputs["class_ids"].tolist()], np.int64),
                outputs["scores"].astype(np.float64),
                outputs.get("masks"),
                self._spec.whole_pixel_masks,
                bool(self._spec.tensorflow),
            )
            return found if self._variant.nms else self._suppressed(found)

        metrics = self._evaluator.score_each(detections).result()["metrics"]
        return {kind: figures["AP"] for kind, figures in metrics.items()}

    def refuse_too_weak(self, before: Scores) -> None:
        if before["bbox"] <= _MOST_LOST:
            raise InputError(
                f"{self._spec.name} has a box AP of {before['bbox']:.3f} on {self.scored.source}, "
                "too little to show what int8 would cost. Give --data labelled images that the "
                "model does well on."
            )

    def refuse_loss(self, before: Scores, after: Scores) -> None:
        images = plural(len(self.scored), "image")
        for kind in before:
            if before[kind] - after[kind] > _MOST_LOST:
                raise SteadydetError(
                    f"In int8, {self._spec.name}'s {kind} AP on {images} "
                    f"falls from {before[kind]:.3f} to {after[kind]:.3f}. That is more than "
                    f"{_MOST_LOST}, so nothing was written. Use --half instead."
                )

    def _suppressed(self, found: SoftDetections) -> SoftDetections:
        found = found.select(np.flatnonzero(found.scores))
        columns = found.xyxy, found.scores.astype(np.float32), found.labels
        kept = batched_nms(*map(torch.from_numpy, columns), self._spec.nms_iou)
        return found.select(kept[: self._spec.max_dets].numpy())

    def _picture(self, image: int) -> Image.Image:
        """Decoded at the model's size, so that a large image takes little memory."""
        sample = load_sample(plain_plan(self.scored, image, self._spec.resizing))
        if sample.fault:
            raise InputError(f"{sample.fault} Repair or remove it; `steadydet check` finds all.")
        return Image.fromarray(sample.pixels.round().astype(np.uint8))
