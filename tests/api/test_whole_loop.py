"""A project from its first labels to an exported file, on real images, by the manual's commands."""

import csv
import json
import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from steadydet.cli.main import run

CPU = "--device cpu --precision fp32"
SMALL = f"{CPU} --size 96,128 --set workers=0 --set report.html=false"
SMALL += " --set optimizer.lr=0.004"
# With few layers and levels, the model is traced in seconds.
TINY = "--model fcos-test_resnet --weights none --set one_stage.channels=32"
TINY += " --set one_stage.head_convs=1 --set one_stage.levels=3,5"
CORNERS = ("x0", "y0", "x1", "y1")
OLD, NEW = "RBC", "Platelets"  # In name order, the new class would take the old one's id.


@pytest.fixture
def steadydet(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder, and returns its result."""

    def command(line):
        status = run([*shlex.split(line), "--json"])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return json.loads(printed.out)

    monkeypatch.chdir(tmp_path)
    return command


def true_boxes(bccd, stem, name):
    objects = ElementTree.parse(bccd / "Annotations" / f"{stem}.xml").iterfind("object")
    return [
        [float(entry.findtext(f"bndbox/{side}")) for side in ("xmin", "ymin", "xmax", "ymax")]
        for entry in objects
        if entry.findtext("name") == name
    ]


def label(bccd, stems, folder, names):
    """Make a VOC folder, as labelImg would, in which only these classes are labelled."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for stem in stems:
        shutil.copyfile(bccd / "JPEGImages" / f"{stem}.jpg", f"{folder}/{stem}.jpg")
        root = ElementTree.parse(bccd / "Annotations" / f"{stem}.xml").getroot()
        root[:] = [part for part in root if part.tag != "object" or part.findtext("name") in names]
        if names:
            ElementTree.ElementTree(root).write(f"{folder}/{stem}.xml")


def correct(bccd, file):
    """Edit a LabelMe file as a person would. Returns how many pre-labels were good enough."""
    document, kept = json.loads(file.read_bytes()), 0
    offered, document["shapes"] = document["shapes"], []
    for name in (OLD, NEW):
        for box in true_boxes(bccd, file.stem, name):
            good = [
                shape
                for shape in offered
                if shape["label"] == name and best_iou(box, shape["points"]) > 0.5
            ]
            drawn = {"label": name, "shape_type": "rectangle", "points": [box[:2], box[2:]]}
            document["shapes"].append(good[0] if good else drawn)
            kept += bool(good)
    file.write_text(json.dumps(document))
    return kept


def best_iou(box, others):
    pair = (torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4) for boxes in (box, others))
    return max(box_iou(*pair)[0].tolist(), default=0)


def rows(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def corners(row):
    return [float(row[key]) for key in CORNERS]


def test_label_train_prelabel_add_a_class_find_errors_and_export(real_data, steadydet):
    bccd = real_data("bccd")
    stems = sorted(file.stem for file in (bccd / "Annotations").iterdir())
    labelled, held_out, rest = stems[:16], stems[16:24], stems[24:36]
    label(bccd, labelled, "my-export/train", [OLD])
    label(bccd, held_out, "my-export/valid", [OLD])
    label(bccd, rest, "photos", [])
    steadydet(f"train --data my-export --out runs/first {TINY} {SMALL} --steps 60")

    steadydet(f"predict runs/first photos/ --to labelme --out batch2 --threshold 0.3 {CPU}")
    kept = sum(correct(bccd, Path(f"batch2/train/{stem}.json")) for stem in rest)
    assert kept > 0.5 * sum(len(true_boxes(bccd, stem, OLD)) for stem in rest)

    label(bccd, labelled, "my-export/train", [OLD, NEW])
    label(bccd, held_out, "my-export/valid", [OLD, NEW])
    joined = "--data my-export --data batch2"
    second = steadydet(f"train {joined} --weights runs/first --out runs/second {SMALL} --epochs 5")
    assert second["samples"] == 5 * (len(labelled) + len(rest))
    # The new class is too small and rare to be learned in so few steps. The old one must last.
    ap50 = {entry["name"]: entry["bbox"]["AP50"] for entry in second["per_class"]}
    assert ap50.keys() == {OLD, NEW} and ap50[OLD] > 0.35

    spoiled, forgotten = held_out[0], true_boxes(bccd, held_out[0], OLD)
    label(bccd, [spoiled], "my-export/valid", [NEW])
    steadydet(f"eval runs/second --split val --out analysis {CPU} --set workers=0")
    images = {row["image_id"]: row for row in rows("analysis/images.csv")}
    assert list(images) == held_out and int(images[spoiled]["false_alarms"]) > 0
    assert int(images[spoiled]["objects"]) == len(true_boxes(bccd, spoiled, NEW))
    missing = [
        corners(row)
        for row in rows("analysis/label_errors.csv")
        if (row["image_id"], row["kind"], row["predicted"]) == (spoiled, "missing", OLD)
    ]
    assert sum(best_iou(box, missing) > 0.5 for box in forgotten) > len(forgotten) / 3
    assert "Likely label errors" in Path("analysis/report.html").read_text(encoding="utf-8")

    # A PNG, since `predict` decodes a JPEG at a reduced scale and so sees other pixels.
    with Image.open(f"photos/{rest[0]}.jpg") as photo:
        photo.save("photo.png")
        pixels = np.asarray(photo)
    steadydet(f"predict runs/second photo.png --threshold best --out found {CPU}")
    found = rows("found/detections.csv")
    assert {row["class_id"] for row in found if row["class_name"] == OLD} == {"1"}

    exported = steadydet("export runs/second model.onnx --threshold best")
    assert exported["classes"] == [{"id": 1, "name": OLD}, {"id": 2, "name": NEW}]
    boxes, _, ids = onnxruntime.InferenceSession("model.onnx").run(None, {"image": pixels})
    twins = sum(best_iou(corners(row), boxes[ids == int(row["class_id"])]) > 0.95 for row in found)
    assert twins >= max(len(found), len(boxes)) - 1 > 0  # Rounding may turn a near tie.
