"""Paste and score one image's detections. A loader worker does this while inference continues."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from steadydet.core.geometry.instances import Ints
from steadydet.core.geometry.paste import SoftDetections
from steadydet.data.store import shared_store
from steadydet.formats.coco_results import result_lines
from steadydet.metrics.diagnosis import Example
from steadydet.metrics.mistakes import judge
from steadydet.metrics.scorer import Scorer
from steadydet.metrics.summary import Tallies


class Scoring(NamedTuple):
    store: Path
    labels: Ints  # The store's label for each of the model's, or -1.
    iou_types: list[str]
    max_dets: int
    protocol: str
    as_text: bool  # Also return the detections, as COCO results.
    as_example: bool = False  # Also judge each detection, for a `Diagnosis`.


class ScoringJob(NamedTuple):
    scoring: Scoring
    image: int
    detections: SoftDetections


class Scored(NamedTuple):
    image: int
    tallies: Tallies
    text: str
    example: Example | None


def score_image(job: ScoringJob) -> Scored:
    scoring, store = job.scoring, shared_store(job.scoring.store)
    detections = job.detections.pasted(masks=scoring.as_text or "segm" in scoring.iou_types)
    detections = replace(detections, labels=scoring.labels[detections.labels])
    detections = detections.select(np.flatnonzero(detections.labels >= 0))
    scorer = Scorer(store, scoring.iou_types, scoring.max_dets, scoring.protocol)
    scorer.update(job.image, job.detections.size, detections)
    text = (
        result_lines(store.image_id(job.image), detections, store.classes)
        if scoring.as_text
        else ""
    )
    example = None
    if scoring.as_example:
        judged = judge(store.objects(job.image, masks=False), detections, scoring.protocol)
        example = Example(job.image, judged, detections)
    return Scored(job.image, scorer.tallies, text, example)
