"""Turn tallies into the figures that `score` and `eval` print."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from steadydet.core.geometry.instances import Floats
from steadydet.metrics.bootstrap import intervals
from steadydet.metrics.curves import (
    RECALL_POINTS,
    UNDEFINED,
    average_precisions,
    coco_curves,
    counted_objects,
    unpack,
)
from steadydet.metrics.matching import AREA_RANGES, IOU_THRESHOLDS
from steadydet.metrics.tally import Tally

Tallies = Mapping[str, Tally]  # By "bbox" and "segm".


class Summary(NamedTuple):
    overall: dict[str, float]
    per_class: list[dict[str, float]]
    objects: list[int]  # For each class, the number of objects that count.


def result(
    tallies: Tallies,
    classes: Mapping[int, Mapping[str, Any]],
    *,
    interval: bool,
    total_images: int | None = None,
) -> dict[str, Any]:
    """The JSON object. `classes` maps each label to its extra keys, such as id and name.

    With `total_images` the tallies are of a subset, so the result is an estimate.
    """
    first = next(iter(tallies.values()))
    summarize = _coco if first.protocol == "coco" else _voc
    summaries = {kind: summarize(tally, list(classes)) for kind, tally in tallies.items()}
    objects = next(iter(summaries.values())).objects
    scores = {
        "images": len(first.images),
        "estimate": total_images is not None,
        "total_images": total_images or len(first.images),
        "protocol": first.protocol,
        "max_dets": first.max_dets,
        "metrics": {kind: summary.overall for kind, summary in summaries.items()},
        "per_class": [
            {**keys, "objects": objects[row]}
            | {kind: summary.per_class[row] for kind, summary in summaries.items()}
            for row, keys in enumerate(classes.values())
        ],
    }
    if interval or total_images:
        scores["intervals"] = {
            kind: intervals(tally, summaries[kind].overall, total_images)
            for kind, tally in tallies.items()
        }
    return scores


def empty_curves(classes: int) -> tuple[Floats, Floats]:
    """Precision [IoU, recall, class, area], and recall [IoU, class, area, cap]."""
    thresholds, areas = len(IOU_THRESHOLDS), len(AREA_RANGES)
    return (
        np.full((thresholds, len(RECALL_POINTS), classes, areas), UNDEFINED),
        np.full((thresholds, classes, areas, 3), UNDEFINED),
    )


def coco_figures(precision: Floats, recall: Floats) -> dict[str, float]:
    slices = {
        "AP": precision[..., 0],
        "AP50": precision[0, ..., 0],
        "AP75": precision[5, ..., 0],
        "APs": precision[..., 1],
        "APm": precision[..., 2],
        "APl": precision[..., 3],
        "AR1": recall[..., 0, 0],
        "AR10": recall[..., 0, 1],
        "AR100": recall[..., 0, 2],
        "ARs": recall[..., 1, 2],
        "ARm": recall[..., 2, 2],
        "ARl": recall[..., 3, 2],
    }
    return {name: _defined_mean(values) for name, values in slices.items()}


def _coco(tally: Tally, labels: Sequence[int]) -> Summary:
    """Only a class's figures are kept, because its curves take 32 KiB."""
    figures, per_class, objects = np.empty((len(labels), len(_NO_FIGURES))), [], []
    for row, ranked in enumerate(tally.by_class(labels)):
        objects.append(int(counted_objects(ranked, 0).sum()))
        of_class = _NO_FIGURES
        if len(ranked.object_images):
            of_class = coco_figures(*coco_curves(ranked, (1, 10, tally.max_dets)))
        figures[row] = list(of_class.values())
        per_class.append({name: of_class[name] for name in ("AP", "AP50")})
    overall = dict(zip(_NO_FIGURES, map(_defined_mean, figures.T), strict=True))
    return Summary(overall, per_class, objects)


def _voc(tally: Tally, labels: Sequence[int]) -> Summary:
    once, scores, objects = np.ones((1, len(tally.images)), np.int64), [], []
    for ranked in tally.by_class(labels):
        objects.append(int(counted_objects(ranked, 0).sum()))
        score = average_precisions(ranked, unpack(ranked), once, tally.protocol).item()
        scores.append(score if objects[-1] else UNDEFINED)
    names = ("AP", "AP50")
    per_class = [dict.fromkeys(names, score) for score in scores]
    return Summary(dict.fromkeys(names, _defined_mean(np.array(scores))), per_class, objects)


def _defined_mean(values: Floats) -> float:
    defined = values[values > UNDEFINED]
    return float(defined.mean()) if defined.size else UNDEFINED


_NO_FIGURES = coco_figures(*empty_curves(0))  # Every figure of a class that has no objects.
