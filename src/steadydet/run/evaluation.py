"""Streaming evaluation: each image is predicted, scored at its own resolution, and let go."""

import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from steadydet.core.classes import Category, match_classes
from steadydet.core.errors import InputError
from steadydet.core.instances import Detections, to_xywh
from steadydet.core.paste import paste
from steadydet.core.problems import Say
from steadydet.data.batches import canvas_for, plain_job
from steadydet.data.dataset import Split
from steadydet.data.sample import Sample
from steadydet.formats.coco_results import ResultWriter
from steadydet.metrics.scorer import Scorer, report_cap, report_maskless
from steadydet.models.detector import Detector
from steadydet.models.spec import ModelSpec
from steadydet.report.events import Events
from steadydet.report.text import duration
from steadydet.run.devices import Device
from steadydet.run.governor import Governor, Phase
from steadydet.run.stop import StopRequest
from steadydet.run.unreadable import UnreadableImages


class Evaluator:
    """Making one checks that the model and the split go together, and says what will be scored."""

    def __init__(self, spec: ModelSpec, split: Split, events: Events) -> None:
        self.split, self._spec, self._events = split, spec, events
        store, say = split.store, events.say
        self._labels = np.array(match_classes(spec.classes, store.classes), np.int64)
        self._report_classes(say)
        self.iou_types = ["bbox", "segm"] if spec.masks and store.mask_count else ["bbox"]
        if "segm" in self.iou_types:
            report_maskless(store, split.source, say)
        elif spec.masks:
            say(f"{split.source} has no masks, so only boxes are scored.")
        report_cap(split.object_counts(), spec.max_dets, say)

    def run(
        self,
        model: Detector,
        governor: Governor,
        unreadable: UnreadableImages,
        stop: StopRequest,
        writer: ResultWriter | None = None,
    ) -> dict[str, Any]:
        split, store = self.split, self.split.store
        scorer = Scorer(store, self.iou_types, self._spec.max_dets)
        start = time.perf_counter()
        jobs = (plain_job(split, int(image), self._spec.size) for image in split.images)
        with closing(governor.samples(jobs)) as samples:
            for done, sample in enumerate(samples, 1):
                stop.check()
                image, found = sample.job.image, Detections.empty()
                if sample.fault is None:
                    work = partial(predict, model, governor.device, sample)
                    found = governor.survive(work, Phase.EVALUATION)
                else:
                    unreadable.note(sample, split, "its objects count as missed")
                found = replace(found, labels=self._labels[found.labels])
                found = found.select(np.flatnonzero(found.labels >= 0))
                scorer.update(image, split.size(image), found)
                if writer:
                    writer.add(store.image_id(image), found, store.classes)
                governor.review(Phase.EVALUATION)
                if left := (time.perf_counter() - start) / done * (len(split) - done):
                    progress = f"evaluating {done:,}/{len(split):,}  {duration(left)} left"
                    self._events.terminal.progress(progress)
        return scorer.result()

    def _report_classes(self, say: Say) -> None:
        store, source, known = self.split.store, self.split.source, set(self._labels.tolist())
        if known == {-1}:
            raise InputError(
                f"{source} has none of the model's classes. It has {_names(store.classes)}; the "
                f"model has {_names(self._spec.classes)}. Give the classes the same names."
            )
        unknown = [
            category
            for label, category in enumerate(store.classes)
            if label not in known and store.class_counts[label]
        ]
        if unknown:
            say(f"{source}: the model has no class {_names(unknown)}, so their AP is 0.")
        absent = [self._spec.classes[label] for label in np.flatnonzero(self._labels < 0)]
        if absent := [category for category in absent if category.name != "N/A"]:
            say(f"{source} has no class {_names(absent)}; those detections are left out.")
        if not self.split.object_counts().any():
            say(f"{source}: the scored images have no objects, so AP is undefined (-1).")


def predict(model: Detector, device: Device, sample: Sample) -> Detections:
    """One image's detections in its original pixels. Alone, they depend on no other image."""
    warp = sample.job.warp
    canvas = canvas_for([(warp.width, warp.height)], model.spec.size)
    with torch.no_grad(), device.autocast():
        (found,) = model.detect(device.upload([sample], canvas), model.spec.max_dets)
    width, height = map(int, warp.window[2:])
    ratio = np.array([width, height] * 2, np.float32) / np.array(
        [warp.width, warp.height] * 2, np.float32
    )
    xyxy = found.xyxy.cpu().numpy() * ratio
    masks = None
    if found.masks is not None:
        soft = found.masks.cpu().numpy()
        masks = [
            paste(grid, box, height, width, whole_pixels=model.spec.whole_pixel_masks)
            for grid, box in zip(soft, xyxy, strict=True)
        ]
    scores = found.scores.cpu().numpy().astype(np.float64)
    return Detections(to_xywh(xyxy.astype(np.float64)), found.labels.cpu().numpy(), scores, masks)


def _names(classes: list[Category]) -> str:
    names = [repr(category.name or category.id) for category in classes[:8]]
    return ", ".join(names) + (f" and {len(classes) - 8:,} more" if len(classes) > 8 else "")
