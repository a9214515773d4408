"""`steadydet.score`: score detections that are already in a file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from steadydet.api import data_arguments
from steadydet.config.options import ScoreOptions, read_options
from steadydet.data.finding.run_data import scoring_source
from steadydet.formats.discovery.layout import Data, PathLike
from steadydet.inference.score_job import score_file
from steadydet.report.events import Events


def score(
    data: Data,
    detections: PathLike,
    *,
    format: str | None = None,
    labels: PathLike | None = None,
    iou_type: str | None = None,
    max_dets: int | None = None,
    protocol: str | None = None,
    interval: bool = False,
    images: PathLike | None = None,
    remap: Sequence[str] | None = None,
    cache_dir: PathLike | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Score a COCO results file. Needs no torch, and images only if the labels lack their sizes."""
    given = {"iou_type": iou_type, "max_dets": max_dets, "protocol": protocol}
    options = read_options(ScoreOptions, given)
    with Events(quiet=quiet) as events:
        data_options = data_arguments.data_options(images, remap, cache_dir, labels, format, events)
        source = scoring_source(data, data_options)
        if isinstance(data, str | os.PathLike) and os.path.isdir(data):
            events.note(f"Scoring against {source}.")
        scorer = score_file(source, Path(detections).expanduser(), options, data_options)
        return scorer.result(interval=interval)
