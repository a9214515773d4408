import io
from dataclasses import replace

import numpy as np
import pytest

from steadydet.core.geometry.instances import Detections, Objects
from steadydet.metrics import analysis, label_errors
from steadydet.metrics.diagnosis import Example
from steadydet.metrics.label_errors import suspects_of
from steadydet.metrics.mistakes import judge

BOX, FAR = [10, 10, 20, 20], [100, 100, 20, 20]


def labelled(*rows, crowd=False):
    xywh = np.array([box for box, _ in rows], float).reshape(-1, 4)
    labels, flags = np.array([label for _, label in rows], int), np.full(len(rows), crowd)
    return Objects(xywh, labels, xywh[:, 2] * xywh[:, 3], flags, flags & False, [None] * len(rows))


def found(*rows):
    xywh = np.array([box for box, _, _ in rows], float).reshape(-1, 4)
    return Detections(xywh, np.array([r[1] for r in rows], int), np.array([r[2] for r in rows]))


CASES = {
    "nothing": (labelled(), found(), []),
    "agreement": (labelled((BOX, 0)), found((BOX, 0, 0.9)), []),
    "a weaker second guess": (labelled((BOX, 0)), found((BOX, 0, 0.9), (BOX, 1, 0.6)), []),
    "inside a crowd": (labelled(([0, 0, 90, 90], 0), crowd=True), found((BOX, 0, 0.9)), []),
    "no label": (labelled(), found((BOX, 1, 0.9)), [(0.9, "missing", BOX, -1, 1)]),
    "another class": (
        labelled((BOX, 0)),
        found((BOX, 1, 0.9), (BOX, 0, 0.2)),
        [(0.7, "class", BOX, 0, 1)],
    ),
    "shifted": (
        labelled(([19, 10, 20, 20], 0)),
        found((BOX, 0, 0.8), ([9, 10, 20, 20], 0, 0.5)),
        [(0.8, "location", [19, 10, 20, 20], 0, 0)],
    ),
    "far away": (
        labelled((FAR, 0)),
        found((BOX, 0, 0.8)),
        [(0.8, "missing", BOX, -1, 0), (0.4, "unseen", FAR, 0, -1)],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_suspect(case):
    objects, detections, expected = CASES[case]
    suspects = suspects_of(objects, detections)
    assert [(round(suspect.doubt, 6), *suspect[1:]) for suspect in suspects] == expected


def scene(rng, count):
    xywh = np.hstack([rng.uniform(0, 80, (count, 2)), rng.uniform(10, 30, (count, 2))])
    objects = labelled(*zip(xywh.tolist(), rng.integers(0, 2, count), strict=True))
    moved = xywh + rng.normal(0, 2, xywh.shape)
    return objects, Detections(moved, rng.integers(0, 2, count), rng.random(count))


def test_chunks_change_no_suspect(monkeypatch):
    objects, detections = scene(np.random.default_rng(0), 40)
    whole = suspects_of(objects, detections)
    monkeypatch.setattr(label_errors, "_PAIRS_AT_ONCE", 90)
    assert suspects_of(objects, detections) == whole and len(whole) > 10
    assert not suspects_of(
        objects, replace(detections, xywh=objects.xywh, labels=objects.labels, scores=np.ones(40))
    )


def test_the_images_counts_are_those_of_the_detections_that_reach_the_threshold(monkeypatch):
    monkeypatch.setattr(analysis, "_MOST_SUSPECTS", 5)
    rng = np.random.default_rng(1)
    scenes = [scene(rng, count) for count in (0, 3, 12, 7)]

    class Store:
        classes = "ab"

        def objects(self, image, masks):
            return scenes[image][0]

    result = analysis.Analysis(Store(), io.BytesIO())
    for image, (objects, detections) in enumerate(scenes):
        result.add(Example(image, judge(objects, detections, "coco"), detections))
    for row, (objects, detections) in zip(result.image_counts(0.37), scenes, strict=True):
        kept = detections.select(np.flatnonzero(detections.scores >= 0.37))
        hits = int((judge(objects, kept, "coco").kinds == 0).sum())
        assert row[1:5] == (len(objects), hits, len(objects) - hits, len(kept) - hits)
    doubts = sorted((s.doubt for pair in scenes for s in suspects_of(*pair)), reverse=True)
    assert [suspect.doubt for _, suspect in result.suspects()] == doubts[:5]
    assert result.suspect_count == len(doubts) > 5
