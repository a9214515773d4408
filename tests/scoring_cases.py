"""Seeded cases full of ties, crowds and area boundaries, and the oracles that score them."""

import copy
import random

import numpy as np
import pytest
from coco_files import annotation, coco, detection, encode, image, runs_of
from pycocotools import mask as mask_api
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

NAMES = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]
OBJECT_KEYS = {key: key for key in ("area", "iscrowd", "difficult")}
WIDTH, HEIGHT = 150, 140
IMAGE_IDS = [
    [0, 1, 2, 3, 4, 5],
    [2**32 + 1, 1, 20180000001, 2**33, 7, 2**32],
    ["b", "a", "img 10", "img 9", "Z", "c"],
    ["9", "10", "100", "2", "1a", "07"],
]


def random_box(rng):
    """On a coarse grid, so that IoUs tie and areas fall on the limits of their ranges."""
    sides = rng.choice([(32, 32), (96, 96), (16, 64), (8, 8), (40, 40), (40, 20), (100, 104)])
    return [8 * rng.randrange(4), 8 * rng.randrange(3), *sides]


def random_mask(rng, box, forms):
    x, y, w, h = box
    form = rng.choice(forms)
    if form == "polygon":
        return [[x, y, x + w, y, x + w, y + h, x + rng.choice([0, 3.3]), y + h]]
    bitmap = np.zeros((HEIGHT, WIDTH), bool)
    bitmap[int(y) : int(y + h), int(x) : int(x + w)] = rng.random() < 0.97
    return (
        encode(bitmap) if form == "string" else {"size": [HEIGHT, WIDTH], "counts": runs_of(bitmap)}
    )


def random_case(seed):
    rng = random.Random(seed)
    ids, classes = IMAGE_IDS[seed % 4], [7, 0, 3, 90]
    objects, found = [], []
    for image_id in ids:
        boxes = [random_box(rng) for _ in range(rng.choice([0, 2, 9]))]
        for box in boxes:
            objects.append(
                annotation(
                    id=0,
                    image_id=image_id,
                    category_id=rng.choice([7, 7, 0, 3]),
                    bbox=box,
                    area=rng.choice([box[2] * box[3]] * 4 + [1024, 9216]),
                    iscrowd=int(rng.random() < 0.15),
                    difficult=int(rng.random() < 0.15),
                    segmentation=random_mask(rng, box, ["polygon", "string", "list"]),
                )
            )
        for _ in range(rng.choice([0, 5, 30]) + (image_id == ids[0])):
            box = rng.choice([*boxes, random_box(rng)])
            box = [side + rng.choice([0, 0, 0, 4, 8, rng.random()]) for side in box]
            found.append(
                detection(
                    image_id=image_id,
                    category_id=rng.choice([7, 7, *classes]),
                    bbox=box,
                    score=rng.choice([0.25, 0.5, 1, rng.random()]),
                    segmentation=random_mask(rng, box, ["string"]),
                )
            )
    images = [image(image_id, width=WIDTH, height=HEIGHT) for image_id in ids]
    for entries in (objects, found, images):
        rng.shuffle(entries)
    return coco(objects, images, [{"id": n, "name": str(n)} for n in classes]), found


def without(key, entries):
    return [{name: value for name, value in entry.items() if name != key} for entry in entries]


def indexed(truth):
    api = COCO()
    api.dataset = copy.deepcopy(truth) | {"info": {}}
    for number, entry in enumerate(api.dataset["annotations"], 1):
        entry["id"] = number
    api.createIndex()
    return api


def pycocotools_run(truth, found, iou_type, max_dets):
    api = indexed(truth)
    evaluation = COCOeval(api, api.loadRes(copy.deepcopy(found)), iou_type)
    evaluation.params.maxDets = [1, min(10, max_dets), max_dets]
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation


def pycocotools_scores(truth, found, iou_type, max_dets):
    evaluation = pycocotools_run(truth, found, iou_type, max_dets)
    precision = evaluation.eval["precision"][..., 0, -1]

    def mean(values):
        return values[values > -1].mean() if (values > -1).any() else -1

    # Its own first figure is always taken at 100 detections.
    stats = evaluation.stats if max_dets == 100 else [mean(precision), *evaluation.stats[1:]]
    per_class = [
        {"AP": mean(precision[..., k]), "AP50": mean(precision[0, :, k])}
        for k in range(precision.shape[2])
    ]
    return dict(zip(NAMES, stats, strict=True)), per_class


def close(expected):
    return pytest.approx(expected, abs=1e-12, rel=0)


def box_iou(a, b):
    w = max(min(a[0] + a[2], b[0] + b[2]) - max(a[0], b[0]), 0)
    h = max(min(a[1] + a[3], b[1] + b[3]) - max(a[1], b[1]), 0)
    return w * h / (a[2] * a[3] + b[2] * b[3] - w * h)


def naive_voc(truth, found, class_id, protocol):
    objects = [entry for entry in truth["annotations"] if entry["category_id"] == class_id]
    ignored = [entry["iscrowd"] or entry["difficult"] for entry in objects]
    positives = len(objects) - sum(ignored)
    if not positives:
        return -1
    taken, misses, curve = set(), 0, []
    for entry in sorted(found, key=lambda entry: (-entry["score"], entry["image_id"])):
        if entry["category_id"] != class_id:
            continue
        ious = [
            box_iou(entry["bbox"], other["bbox"]) * (other["image_id"] == entry["image_id"])
            for other in objects
        ]
        best = ious.index(max(ious))
        if ious[best] >= 0.5 and ignored[best]:
            continue
        if ious[best] >= 0.5 and best not in taken:
            taken.add(best)
        else:
            misses += 1
        curve.append((len(taken) / positives, len(taken) / (len(taken) + misses)))
    points = [hits / positives for hits in range(1, positives + 1)]
    if protocol == "voc07":
        points = np.arange(0, 1.1, 0.1)
    return np.mean([max((p for r, p in curve if r >= point), default=0) for point in points])


def as_rle(segmentation):
    if isinstance(segmentation, list):
        return mask_api.merge(mask_api.frPyObjects(segmentation, HEIGHT, WIDTH))
    return segmentation


def arrays_of(truth, found, image_id):
    """One image's predictions and targets, as `Metric.update` takes them with xywh boxes."""
    names = {"boxes": "bbox", "labels": "category_id"}
    sides = []
    for entries, keys in ((found, {"scores": "score"}), (truth["annotations"], OBJECT_KEYS)):
        own = [entry for entry in entries if entry["image_id"] == image_id]
        fields = {name: np.array([e[key] for e in own]) for name, key in (names | keys).items()}
        sides.append(fields | {"masks": [as_rle(entry["segmentation"]) for entry in own]})
    return sides
