"""Streaming evaluation: each image is predicted, scored at its own resolution, and let go."""

import hashlib
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from itertools import chain, islice, tee
from typing import Any, NamedTuple

import numpy as np

from steadydet.core.classes import Category, match_classes
from steadydet.core.errors import InputError
from steadydet.core.geometry.instances import Ints
from steadydet.core.geometry.paste import SoftDetections
from steadydet.core.reporter import Reporter
from steadydet.data.dataset import Split, subset
from steadydet.data.loading.batches import plain_job
from steadydet.data.loading.sample import Sample
from steadydet.formats.coco_results import ResultWriter
from steadydet.inference.batching import by_canvas, predict_each
from steadydet.metrics.diagnosis import Diagnosis, Example
from steadydet.metrics.scorer import Scorer, report_cap, report_maskless
from steadydet.metrics.scoring_job import Scored, Scoring, ScoringJob, score_image
from steadydet.models.detector import Detector
from steadydet.models.spec import ModelSpec
from steadydet.report.examples import Pair, Picture, side_by_side
from steadydet.report.text import duration
from steadydet.runtime.forecast import evaluation_reach
from steadydet.runtime.governor import Governor, Phase
from steadydet.runtime.pace import Pace
from steadydet.runtime.stop import StopRequest
from steadydet.runtime.unreadable import UnreadableImages

_IMAGES_BETWEEN_MEETINGS = 8  # For each rank.
_REHEARSED_SHARE, _FEWEST_REHEARSED, _MOST_REHEARSED = 0.03, 4, 64


class Means(NamedTuple):
    """What an evaluation runs with."""

    model: Detector
    governor: Governor
    unreadable: UnreadableImages
    stop: StopRequest
    spare_ram: int = 0  # Beyond the plan. Tiles spend it on batches and on decoding ahead.


# Yields each image's row and its detections, in order. A generator is closed when done.
Detect = Callable[[Means, Split, Ints], Iterator[tuple[int, SoftDetections]]]


class Evaluator:
    """Making one checks that the model and the split go together, and says what will be scored."""

    def __init__(
        self,
        spec: ModelSpec,
        split: Split,
        protocol: str,
        amount: float | None,
        reporter: Reporter,
        *,
        detect: Detect | None = None,
    ) -> None:
        self.split, self._total = subset(split, amount) if amount else split, len(split)
        self._spec, self._reporter, self._detect = spec, reporter, detect or self._detect_whole
        self.peak_ram = 0  # This rank's, in the last evaluation.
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
        """Equal for two evaluators, on any machines, whose scores can be compared."""
        store, spec = self.split.store, self._spec
        settings = (
            store.digest,
            store.crowd_count,
            spec.resizing,
            spec.max_dets,
            self._scoring.protocol,
        )
        facts = repr((settings, self.split.images.tolist()))
        return hashlib.sha256(facts.encode()).hexdigest()[:24]

    @property
    def can_rehearse(self) -> bool:
        return len(self.split) > 3 * _FEWEST_REHEARSED

    def rehearse(self, means: Means) -> float:
        """The seconds that `run` will take. Unlike the probe, this decodes and scores too."""
        ranks = means.governor.ranks.size
        count = min(max(_REHEARSED_SHARE * len(self.split), _FEWEST_REHEARSED), _MOST_REHEARSED)
        images = subset(self.split, ranks * math.ceil(count / ranks)).images
        start = time.perf_counter()
        self._score(images, means, None, Diagnosis(len(self.split.store.classes)))
        return (time.perf_counter() - start) * len(self.split) / len(images)

    def run(
        self, means: Means, writer: ResultWriter | None = None, diagnosis: Diagnosis | None = None
    ) -> Scorer:
        """Only the leader has a writer, and only its scorer and its diagnosis are filled."""
        return self._score(self.split.images, means, writer, diagnosis)

    def picture(self, example: Example, threshold: float, governor: Governor) -> Picture | None:
        """The labels beside the detections that reach `threshold`. None if it cannot be drawn."""
        job = plain_job(self.split, example.image, self._spec.resizing)
        shown = example.found.select(np.flatnonzero(example.found.scores >= threshold))
        pair = Pair(job._replace(store=self.split.store.folder), shown)
        if governor.pace.workers:  # The room to decode an image is theirs.
            return governor.loader.offload(side_by_side, pair, job.path).result()
        return side_by_side(pair)

    def result(self, scorer: Scorer, *, interval: bool = False) -> dict[str, Any]:
        total = self._total if len(self.split) < self._total else None
        return scorer.result(interval=interval, total_images=total)

    def _score(
        self, images: Ints, means: Means, writer: ResultWriter | None, diagnosis: Diagnosis | None
    ) -> Scorer:
        ranks, start = means.governor.ranks, time.perf_counter()
        as_text, self.peak_ram = ranks.from_leader(writer is not None), 0
        scoring = self._scoring._replace(as_text=as_text, as_example=diagnosis is not None)
        scorer = Scorer(self.split.store, self.iou_types, scoring.max_dets, scoring.protocol)
        stride = 1 if ranks.size == 1 else _IMAGES_BETWEEN_MEETINGS * ranks.size
        with closing(self._scored(images[ranks.part], means, scoring)) as stream:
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
        self, images: Ints, means: Means, scoring: Scoring
    ) -> Generator[Scored, None, None]:
        """Workers paste and match images while the device predicts the next."""
        governor, split = means.governor, self.split
        pending: deque[tuple[ScoringJob, Future[Scored | None]]] = deque()

        def oldest() -> Scored:
            job, future = pending.popleft()
            return future.result() or governor.survive(partial(score_image, job), Phase.SCORING)

        detections = self._detect(means, split, images)
        try:
            for image, found in detections:
                job = ScoringJob(scoring, image, found)
                pending.append((job, governor.loader.offload(score_image, job, split.path(image))))
                self.peak_ram = max(self.peak_ram, governor.review(Phase.EVALUATION))
                while len(pending) > _most_pending(governor.pace):
                    yield oldest()
        finally:
            if isinstance(detections, Generator):
                detections.close()
        while pending:
            yield oldest()

    def _detect_whole(
        self, means: Means, split: Split, images: Ints
    ) -> Iterator[tuple[int, SoftDetections]]:
        """Images run out of order, to fill batches of one canvas. Their results are in order."""
        governor, resize = means.governor, self._spec.resizing
        jobs = (plain_job(split, int(image), resize) for image in images)
        size, reach = governor.pace.eval_batch, evaluation_reach(governor.pace)
        batches, to_load = tee(by_canvas(jobs, resize, size, reach))
        done: dict[int, SoftDetections | Sample] = {}  # A sample if it could not be decoded.
        turn = 0
        with closing(governor.samples(chain.from_iterable(to_load))) as samples:
            for batch in batches:
                done |= _predict_batch(means, list(islice(samples, len(batch))))
                while turn < len(images) and (image := int(images[turn])) in done:
                    found, turn = done.pop(image), turn + 1
                    if isinstance(found, Sample):
                        means.unreadable.note(found, split, "its objects count as missed")
                        found = SoftDetections.nothing(split.size(image))
                    yield image, found

    def _report_classes(self, reporter: Reporter) -> None:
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
            reporter.note(f"{source}: the model has no class {_names(unknown)}, so their AP is 0.")
        absent = [self._spec.classes[label] for label in np.flatnonzero(self._labels < 0)]
        if absent := [category for category in absent if category.name != "N/A"]:
            reporter.note(f"{source} has no class {_names(absent)}; those detections are left out.")
        if not self.split.object_counts().any():
            reporter.note(f"{source}: the scored images have no objects, so AP is undefined (-1).")


def _most_pending(pace: Pace) -> int:
    """A batch can release the results of its whole reach. The next must not wait for them."""
    return max(2 * pace.workers, evaluation_reach(pace)) if pace.workers else 0


def _predict_batch(means: Means, samples: list[Sample]) -> dict[int, SoftDetections | Sample]:
    means.stop.check()
    readable = [sample for sample in samples if sample.fault is None]
    found = predict_each(means.model, means.governor, means.stop, readable)
    return {one.job.image: next(found) if one.fault is None else one for one in samples}


def _names(classes: list[Category]) -> str:
    names = [repr(category.name or category.id) for category in classes[:8]]
    return ", ".join(names) + (f" and {len(classes) - 8:,} more" if len(classes) > 8 else "")
