"""How many spoiled images come first in the list of likely label errors.

LABELS is a COCO file, and DETECTIONS is what `eval --save-detections` wrote for it. In one image of
twenty, one label is deleted, shifted by half its side, or given another class.
"""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.tools.targets import argument_parser, verdict
from steadydet.core.geometry.instances import Detections, Objects
from steadydet.metrics.label_errors import suspects_of

FAULTS = ("deleted", "shifted", "swapped")
_SPOILED_SHARE, _TOP_SHARE, _SHIFT, _DRAWS = 0.05, 0.1, 0.5, 200


def by_image(entries):
    grouped = defaultdict(list)
    for entry in entries:
        row = [*entry["bbox"], entry["category_id"], entry.get("score", 1)]
        grouped[entry["image_id"]].append(row)
    return {image: np.array(rows, float) for image, rows in grouped.items()}


def doubt(labelled, found):
    """Each argument has a row for each box: x, y, width, height, class and score."""
    flags, classes = np.zeros(len(labelled), bool), labelled[:, 4].astype(int)
    objects = Objects(labelled[:, :4], classes, labelled[:, 2] * labelled[:, 3], flags, flags, [])
    suspects = suspects_of(objects, Detections(found[:, :4], found[:, 4].astype(int), found[:, 5]))
    return suspects[0].doubt if suspects else 0


def spoiled(labelled, fault, classes, rng):
    row, labelled = rng.integers(len(labelled)), labelled.copy()
    if fault == "deleted":
        return np.delete(labelled, row, axis=0)
    if fault == "shifted":
        axis = rng.integers(2)
        labelled[row, axis] += rng.choice([-_SHIFT, _SHIFT]) * labelled[row, 2 + axis]
    else:
        labelled[row, 4] = rng.choice([key for key in classes if key != labelled[row, 4]])
    return labelled


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("labels", type=Path, metavar="LABELS")
    parser.add_argument("detections", type=Path, metavar="DETECTIONS")
    given, rng = parser.parse_args(), np.random.default_rng(0)
    coco = json.loads(given.labels.read_bytes())
    labels, classes = by_image(coco["annotations"]), {a["category_id"] for a in coco["annotations"]}
    found = defaultdict(
        lambda: np.zeros((0, 6)), by_image(json.loads(given.detections.read_bytes()))
    )
    faults, images = FAULTS[: 2 + (len(classes) > 1)], list(labels)
    clean, caught = np.array([doubt(labels[i], found[i]) for i in images]), defaultdict(list)
    for _ in range(_DRAWS):
        doubts, chosen = clean.copy(), {}
        for place in rng.choice(len(images), round(_SPOILED_SHARE * len(images)), replace=False):
            image, chosen[place] = images[place], rng.choice(faults)
            doubts[place] = doubt(spoiled(labels[image], chosen[place], classes, rng), found[image])
        top = np.argsort(-doubts, kind="stable")[: round(_TOP_SHARE * len(images))]
        for place, fault in chosen.items():
            caught[fault].append(place in top)
    share = np.mean([hit for hits in caught.values() for hit in hits])
    parts = ", ".join(f"{fault} {np.mean(caught[fault]):.0%}" for fault in faults)
    return not verdict(
        f"70% of spoiled images in the top tenth: {share:.0%} ({parts})", share >= 0.7
    )
