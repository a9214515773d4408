"""The streamed diagnostics, against plain loops that start again at each threshold."""

import random
from collections import Counter

import numpy as np
import pytest
from scoring_cases import pycocotools_run, random_case, without

from steadydet.core.geometry.instances import Detections, Objects
from steadydet.metrics import mistakes
from steadydet.metrics.diagnosis import Diagnosis, Example
from steadydet.metrics.scorer import truth_of
from steadydet.metrics.tally import Predicted, Tally
from steadydet.report.page import tables

CLASSES = [0, 3, 7, 90]


def images_of(truth, found):
    for image in sorted(entry["id"] for entry in truth["images"]):
        yield tuple(
            [e for e in own if e["image_id"] == image] for own in (truth["annotations"], found)
        )


def streamed(truth, found, protocol="coco", order=list):
    diagnosis, tally = Diagnosis(len(CLASSES)), Tally(protocol, 100)

    def column(entries, key, kind):
        return np.array([entry[key] for entry in entries], kind)

    def shapes(entries):
        labels = np.array([CLASSES.index(entry["category_id"]) for entry in entries], int)
        return column(entries, "bbox", float).reshape(-1, 4), labels

    for row, (theirs, ours) in order(enumerate(images_of(truth, found))):
        flags = (column(theirs, key, bool) for key in ("iscrowd", "difficult"))
        objects = Objects(*shapes(theirs), column(theirs, "area", float), *flags, [])
        own = Detections(*shapes(ours), column(ours, "score", float))
        diagnosis.add(Example(row, mistakes.judge(objects, own, protocol), own))
        areas = own.xywh[:, 2] * own.xywh[:, 3]
        tally.add(
            row,
            truth_of(objects, "bbox", (0, 0)),
            Predicted(own.xywh, own.labels, areas, own.scores),
        )
    return diagnosis, diagnosis.result({"bbox": tally})


def iou(detection, target):
    (x, y, w, h), (tx, ty, tw, th) = detection["bbox"], target["bbox"]
    shared = max(min(x + w, tx + tw) - max(x, tx), 0) * max(min(y + h, ty + th) - max(y, ty), 0)
    return shared / (w * h if target["iscrowd"] else w * h + tw * th - shared)


def plainly(objects, found, threshold, protocol="coco"):
    """One image's kinds of error, its matrix cells, and the scores of right and wrong ones."""
    spared = [o for o in objects if o["iscrowd"] or (o["difficult"] and protocol != "coco")]
    objects = [o for o in objects if not any(o is other for other in spared)]
    kinds, cells, taken, noticed, confused = Counter(), Counter(), set(), set(), {}
    right, wrong = [], []
    for own in sorted((d for d in found if d["score"] >= threshold), key=lambda d: -d["score"]):
        label, overlaps = own["category_id"], [iou(own, o) for o in objects]
        same = [n for n, o in enumerate(objects) if o["category_id"] == label]
        close = [n for n in same if overlaps[n] >= 0.5]
        others = [n for n in range(len(objects)) if n not in same and overlaps[n] >= 0.5]
        if free := [n for n in close if n not in taken]:
            taken.add(max(reversed(free), key=overlaps.__getitem__))
            right.append(own["score"])
            continue
        if any(o["category_id"] == label and iou(own, o) >= 0.5 for o in spared):
            continue
        wrong.append(own["score"])
        cells[None, label] += 1
        if close:
            kinds["duplicate"] += 1
        elif others:
            kinds["class"] += 1
            confused.setdefault(max(others, key=overlaps.__getitem__), label)
        elif near := [n for n in same if overlaps[n] >= 0.1]:
            kinds["location"] += 1
            noticed.add(max(near, key=overlaps.__getitem__))
        else:
            kinds["background"] += 1
    for n, target in enumerate(objects):
        said = target["category_id"] if n in taken else confused.get(n)
        cells[target["category_id"], said] += 1
        if n not in taken and n in confused:
            cells[None, said] -= 1
        kinds["missed"] += n not in taken | noticed | confused.keys()
    return kinds, cells, right, wrong, len(objects)


@pytest.mark.parametrize("seed", range(16))
def test_counts_equal_a_plain_computation_at_the_best_threshold(seed, monkeypatch):
    monkeypatch.setattr(mistakes, "_PAIRS_AT_ONCE", 20 if seed % 2 else 1 << 16)
    (truth, found), protocol = random_case(seed), "voc" if seed % 3 == 0 else "coco"
    diagnosis, result = streamed(truth, found, protocol)

    def at(threshold):
        return [plainly(*image, threshold, protocol) for image in images_of(truth, found)]

    def f1(threshold):
        images = at(threshold)
        right, wrong = (sum(len(image[n]) for image in images) for n in (2, 3))
        return 2 * right / max(right + wrong + sum(image[4] for image in images), 1)

    assert result["f1"] == f1(result["threshold"]) == max(f1(n / 100) for n in range(100))
    kinds, cells = (sum((own[n] for own in at(result["threshold"])), Counter()) for n in (0, 1))
    assert +Counter(result["errors"]) == kinds
    matrix = tables.confusion(result | {"names": CLASSES})
    labels = [*matrix.heads[1:-1], None]
    shown = {
        (row, column): cell.number
        for row, own in zip(labels, matrix.rows, strict=True)
        for column, cell in zip(labels, own[1:], strict=True)
    }
    assert +Counter(shown) == cells
    badness = [sum(wrong) + objects - sum(right) for *_, right, wrong, objects in at(0)]
    assert [badness[own.image] for own in diagnosis.worst] == pytest.approx(
        sorted(filter(None, badness), reverse=True)
    )


@pytest.mark.parametrize("seed", [0, 1, 4, 5, 8])
def test_precision_curves_are_those_of_pycocotools(seed):
    truth, found = random_case(seed)
    curves = streamed(truth, found)[1]["curves"]["bbox"]
    theirs = pycocotools_run(truth, without("segmentation", found), "bbox", 100)
    precision = theirs.eval["precision"][0, :, :, 0, -1].T
    defined = {label: curve for label, curve in enumerate(precision) if curve[0] >= 0}
    assert dict(curves["classes"]).keys() == defined.keys()
    for label, curve in curves["classes"]:
        assert curve == pytest.approx(defined[label])
    assert np.mean(curves["mean"]) == pytest.approx(theirs.stats[1])


def test_the_order_in_which_ranks_deliver_images_changes_nothing():
    def shuffled(images):
        random.Random(1).shuffle(images := list(images))
        return images

    (one, first), (other, second) = (streamed(*random_case(4), order=o) for o in (list, shuffled))
    assert first == second
    assert [e.image for e in one.worst + one.first] == [e.image for e in other.worst + other.first]
