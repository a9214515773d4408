"""Streaming evaluation: each image is predicted, scored at its full resolution, and then freed."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from itertools import chain, islice, tee
from typing import Any

import numpy as np

from steadydet.core.classes import Category, match_classes
from steadydet.core.errors import InputError, listing
from steadydet.core.geometry.instances import Ints
from steadydet.core.geometry.paste import SoftDetections
from steadydet.core.reporter import Reporter
from steadydet.core.urls import without_secrets
from steadydet.data.dataset import Split, subset
from steadydet.data.indexing.cache import cache_key
from steadydet.data.loading.batches import plain_plan
from steadydet.data.loading.sample import Sample
from steadydet.formats.coco_results import ResultWriter
from steadydet.inference.batching import EvaluationContext, by_canvas, predict_each
from steadydet.inference.tiled_evaluation import detect_in_tiles
from steadydet.metrics.diagnosis import Diagnosis, Example
from steadydet.metrics.scorer import Scorer, report_cap, report_maskless
from steadydet.metrics.scoring_job import Scored, Scoring, ScoringJob, score_image
from steadydet.models.spec import ModelSpec
from steadydet.report.drawing.examples import Pair, Picture, side_by_side
from steadydet.report.text import duration
from steadydet.runtime.forecast import evaluation_reach
from steadydet.runtime.governor import Governor, Phase
from steadydet.runtime.pace import Pace

_IMAGES_BETWEEN_MEETINGS = 8  # Each rank scores this many, then sends them to the leader.
_REHEARSED_SHARE, _FEWEST_REHEARSED, _MOST_REHEARSED = 0.03, 4, 64


class Evaluator:
    """The constructor checks that the model suits the split, and reports what will be scored."""

    def __init__(
        self,
        spec: ModelSpec,
        split: Split,
        protocol: str,
        amount: float | None,
        reporter: Reporter,
    ) -> None:
        self.split, self._total = subset(split, amount) if amount else split, len(split)
        self.spec, self._reporter, self._tile = spec, reporter, spec.tile
        self.peak_ram = 0  # This rank's peak during the last evaluation.
        store = split.store
        self._labels = np.array(match_classes(spec.classes, store.classes), np.int64)
        self._report_classes(reporter)
        self.iou_types = ["bbox", "segm"] if spec.masks and store.mask_count else ["bbox"]
        if "segm" in self.iou_types:
            report_maskless(store, split.source, reporter)
        elif spec.masks:
            reporter.note(f"{split.source} has no masks, so only boxes are scored.")
        report_cap(self.split.object_counts(), spec.max_dets, reporter)
        if len(self.split) < self._total:
            reporter.note(
                f"Scores are estimates, from {len(self.split):,} of the {self._total:,} images."
            )
        self._scoring = Scoring(
            store.folder, self._labels, self.iou_types, spec.max_dets, protocol, as_text=False
        )

    @property
    def yardstick(self) -> str:
        """A digest of the images and settings. Only scores with equal digests are comparable."""
        store, spec = self.split.store, self.spec
        settings = (store.digest, store.crowd_count, spec.resizing, spec.max_dets)
        optional = filter(None, (spec.tile, self.split.class_edits))  # Unused ones change nothing.
        return cache_key((*settings, self._scoring.protocol, *optional), self.split.images.tolist())

    @property
    def can_rehearse(self) -> bool:
        return len(self.split) > 3 * _FEWEST_REHEARSED

    def rehearse(self, context: EvaluationContext) -> float:
        """Estimate `run`'s seconds from a few images. Unlike the probe, this decodes and scores."""
        ranks = context.governor.ranks.size
        count = min(max(_REHEARSED_SHARE * len(self.split), _FEWEST_REHEARSED), _MOST_REHEARSED)
        images = subset(self.split, ranks * math.ceil(count / ranks)).images
        start = time.perf_counter()
        self._score(images, context, None, Diagnosis(len(self.split.store.classes)))
        return (time.perf_counter() - start) * len(self.split) / len(images)

    def run(
        self,
        context: EvaluationContext,
        writer: ResultWriter | None = None,
        diagnosis: Diagnosis | None = None,
    ) -> Scorer:
        """Score the split. Only the leader's writer, scorer and diagnosis receive the results."""
        return self._score(self.split.images, context, writer, diagnosis)

    def score_each(self, detect: Callable[[int], SoftDetections]) -> Scorer:
        """Score whatever `detect` finds in each image, one at a time and in this process."""
        scoring = self._scoring
        scorer = Scorer(self.split.store, self.iou_types, scoring.max_dets, scoring.protocol)
        for image in self.split.images.tolist():
            scorer.merge(score_image(ScoringJob(scoring, image, detect(image))).tallies)
        return scorer

    def caption(self, example: Example, threshold: float) -> dict[str, Any]:
        name = without_secrets(self.split.store.image_name(example.image))
        return {"name": name} | example.counts(threshold)

    def picture(
        self,
        example: Example,
        threshold: float,
        governor: Governor,
        ringed: Sequence[float] | None = None,
    ) -> Picture | None:
        """The labels beside the detections that reach `threshold`. None if it cannot be drawn."""
        plan = plain_plan(self.split, example.image, self.spec.resizing)
        rows = np.flatnonzero(example.detections.scores >= threshold)
        shown = example.detections.select(rows)
        pair = Pair(plan._replace(store=self.split.store.folder), shown, ringed)
        if governor.pace.workers:  # The memory plan gives only the workers room to decode.
            return governor.loader.offload(side_by_side, pair, plan.first.path).result()
        return side_by_side(pair)

    def result(self, scorer: Scorer, *, interval: bool = False) -> dict[str, Any]:
        total = self._total if len(self.split) < self._total else None
        return scorer.result(interval=interval, total_images=total)

    def _score(
        self,
        images: Ints,
        context: EvaluationContext,
        writer: ResultWriter | None,
        diagnosis: Diagnosis | None,
    ) -> Scorer:
        ranks, start = context.governor.ranks, time.perf_counter()
        as_text, as_example = ranks.from_leader((writer is not None, diagnosis is not None))
        scoring, self.peak_ram = self._scoring._replace(as_text=as_text, as_example=as_example), 0
        scorer = Scorer(self.split.store, self.iou_types, scoring.max_dets, scoring.protocol)
        stride = 1 if ranks.size == 1 else _IMAGES_BETWEEN_MEETINGS * ranks.size
        with closing(self._scored(images[ranks.part], context, scoring)) as stream:
            for first in range(0, len(images), stride):
                turn = images[first : first + stride]
                parts = ranks.collect(list(islice(stream, len(turn[ranks.part]))))
                for scored in sorted((s for part in parts for s in part), key=lambda s: s.image):
                    scorer.merge(scored.tallies)
                    if writer:
                        writer.add(scored.text)
                    if diagnosis and scored.example:
                        diagnosis.add(scored.example)
                done = first + len(turn)
                if left := (time.perf_counter() - start) / done * (len(images) - done):
                    progress = f"evaluating {done:,}/{len(images):,}  {duration(left)} left"
                    self._reporter.progress(progress)
        return scorer

    def _scored(
        self, images: Ints, context: EvaluationContext, scoring: Scoring
    ) -> Generator[Scored, None, None]:
        """Workers paste and match images while the device predicts the next."""
        governor, split = context.governor, self.split
        pending: deque[tuple[ScoringJob, Future[Scored | None]]] = deque()

        def oldest() -> Scored:
            job, future = pending.popleft()
            return future.result() or governor.survive(partial(score_image, job), Phase.SCORING)

        if self._tile:
            results = detect_in_tiles(context, split, images, self._tile, self._reporter)
        else:
            results = _detect_whole(context, split, images)
        with closing(results):
            for image, detections in results:
                job = ScoringJob(scoring, image, detections)
                pending.append((job, governor.loader.offload(score_image, job, split.path(image))))
                self.peak_ram = max(self.peak_ram, governor.review(Phase.EVALUATION))
                while len(pending) > _most_pending(governor.pace):
                    yield oldest()
        while pending:
            yield oldest()

    def _report_classes(self, reporter: Reporter) -> None:
        store, source, known = self.split.store, self.split.source, set(self._labels.tolist())
        if known == {-1}:
            raise InputError(
                f"{source} has none of the model's classes. It has {_names(store.classes)}; the "
                f"model has {_names(self.spec.classes)}. Give the classes the same names, as "
                "--rename-class DATA_NAME=MODEL_NAME does."
            )
        unknown = [
            category
            for label, category in enumerate(store.classes)
            if label not in known and store.class_counts[label]
        ]
        if unknown:
            reporter.note(f"{source}: the model has no class {_names(unknown)}, so their AP is 0.")
        absent = [self.spec.classes[label] for label in np.flatnonzero(self._labels < 0)]
        if absent := [category for category in absent if category.name != "N/A"]:
            reporter.note(f"{source} has no class {_names(absent)}; those detections are left out.")
        if not self.split.object_counts().any():
            reporter.note(f"{source}: the scored images have no objects, so AP is undefined (-1).")


def _most_pending(pace: Pace) -> int:
    """Results that may await scoring. One batch can release those of its whole reach at once."""
    return max(2 * pace.workers, evaluation_reach(pace)) if pace.workers else 0


def _detect_whole(
    context: EvaluationContext, split: Split, images: Ints
) -> Generator[tuple[int, SoftDetections], None, None]:
    """Images run out of order, to fill batches of one canvas. Their results are in order."""
    governor, resize = context.governor, context.model.spec.resizing
    plans = (plain_plan(split, int(image), resize) for image in images)
    size, reach = governor.pace.eval_batch, evaluation_reach(governor.pace)
    batches, to_load = tee(by_canvas(plans, resize, size, reach))
    done: dict[int, SoftDetections | str] = {}  # A string says why the image is unreadable.
    turn = 0
    with closing(governor.samples(chain.from_iterable(to_load))) as samples:
        for batch in batches:
            done |= _predict_readable(context, list(islice(samples, len(batch))))
            while turn < len(images) and (image := int(images[turn])) in done:
                result, turn = done.pop(image), turn + 1
                if isinstance(result, str):
                    result = context.skip_unreadable(split, image, result)
                yield image, result


def _predict_readable(
    context: EvaluationContext, samples: list[Sample]
) -> dict[int, SoftDetections | str]:
    context.stop.check()
    results = predict_each(context, [sample for sample in samples if not sample.fault])
    return {sample.plan.first.image: sample.fault or next(results) for sample in samples}


def _names(classes: list[Category]) -> str:
    return listing([repr(category.name or category.id) for category in classes], 8)
