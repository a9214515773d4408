"""`eval --out`, and the thresholds that it stores."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
from coco_files import annotation, coco, image, picture, write
from PIL import Image

import steadydet
from steadydet import InputError
from steadydet.cli.main import run
from steadydet.config.options import EvalOptions
from steadydet.core.classes import Category
from steadydet.core.geometry.instances import Detections
from steadydet.core.geometry.resize import Resize
from steadydet.core.reporter import SILENT
from steadydet.data.dataset import open_split
from steadydet.data.finding.choice import find_layout
from steadydet.data.loading.batches import plain_plan
from steadydet.data.options import DataOptions
from steadydet.inference.eval_request import read_request
from steadydet.report.analysis_files import analysis_folder
from steadydet.report.drawing.examples import Pair, side_by_side
from steadydet.report.events import Events
from steadydet.run_folder.folder import local_weights
from steadydet.run_folder.thresholds import best_thresholds, store_thresholds, threshold_obstacle

CPU = {"device": "cpu", "precision": "fp32", "quiet": True}


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_a_spoiled_label_is_listed_and_the_thresholds_reach_predict(
    trained, shapes, tmp_path, capsys
):
    model = shutil.copy(local_weights(trained), tmp_path / "model.safetensors")
    data, out = shutil.copytree(shapes / "train", tmp_path / "data/test"), tmp_path / "out"
    with pytest.raises(InputError, match="No best thresholds are known"):
        steadydet.load(model, threshold="best", **CPU)
    labels = json.loads((path := data / "_annotations.coco.json").read_text())
    emptied = labels["images"][0]
    labels["annotations"] = [a for a in labels["annotations"] if a["image_id"] != emptied["id"]]
    path.write_text(json.dumps(labels))

    steadydet.evaluate(model, data.parent, split="test", out=out, set=["workers=0"], **CPU)
    images, errors = rows(out / "images.csv"), rows(out / "label_errors.csv")
    assert len(images) == len(labels["images"])
    assert sum(int(row["hits"]) + int(row["misses"]) for row in images) == len(
        labels["annotations"]
    )
    doubts = [float(row["doubt"]) for row in errors]
    assert doubts == sorted(doubts, reverse=True)
    assert {row["kind"] for row in errors if row["image"] == emptied["file_name"]} == {"missing"}
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "Likely label errors" in page and "could not be drawn" not in page

    stored = json.loads((tmp_path / "model.thresholds.json").read_text())
    least = {
        entry["name"]: entry["threshold"] or stored["threshold"] for entry in stored["classes"]
    }
    command = ["predict", str(model), str(data), "--out", str(tmp_path / "found"), "--no-pictures"]
    assert run([*command, "--threshold", "best", "--device=cpu", "--precision=fp32"]) == 0
    assert "at each class's best threshold" in capsys.readouterr().out
    expected = [
        name
        for found in steadydet.load(model, threshold=0.05, **CPU).stream(data)
        for name, score in zip(found.class_names, found.scores, strict=True)
        if score >= least[name]
    ]
    assert [row["class_name"] for row in rows(tmp_path / "found/detections.csv")] == expected != []


def test_a_run_has_thresholds_from_its_own_evaluation(trained):
    diagnostics = json.loads((trained / "diagnostics.json").read_text())
    classes = [Category(n, name) for n, name in enumerate(diagnostics["names"])][::-1]
    expected = [row["threshold"] for row in diagnostics["classes"]][::-1]
    assert best_thresholds(local_weights(trained), classes, SILENT).tolist() == expected


def test_a_checkpoints_training_images_give_no_thresholds(trained, shapes):
    for split, obstacle in (("train", "the model was trained on these images"), ("valid", None)):
        request = read_request(str(trained), shapes / split, DataOptions(), EvalOptions())
        assert threshold_obstacle(local_weights(trained), request.split, {"correct": 1}) == obstacle
    assert "no detection" in threshold_obstacle(trained, request.split, {"correct": 0})


def test_thresholds_go_by_name_and_belong_to_one_set_of_weights(tmp_path):
    (weights := tmp_path / "model.pth").write_bytes(b"first")
    diagnostics = {"threshold": 0.4, "classes": [{"threshold": 0.7}, {"threshold": None}]}
    store_thresholds(weights, [Category(1, "cat"), Category(2, "dog")], diagnostics, SILENT)
    classes = [Category(1, "dog"), Category(2, "cat"), Category(3, "fox")]
    np.testing.assert_array_equal(best_thresholds(weights, classes, SILENT), [0.4, 0.7, 0.4])
    weights.write_bytes(b"second")
    with pytest.raises(InputError, match="No best thresholds are known"):
        best_thresholds(weights, classes, SILENT)


def test_an_unused_slot_is_not_named_as_a_class_without_a_threshold(tmp_path, capsys):
    (weights := tmp_path / "model.pth").write_bytes(b"first")
    diagnostics = {"threshold": 0.4, "classes": [{"threshold": 0.7}]}
    store_thresholds(weights, [Category(1, "cat")], diagnostics, SILENT)
    with Events() as events:
        best_thresholds(weights, [Category(0, "N/A"), Category(2, "dog")], events)
    assert "had no correct detection of 'dog', so" in capsys.readouterr().err


def test_a_doubted_label_is_drawn_without_the_boxes_far_from_it(tmp_path):
    boxes = np.array([[20.0, 30, 40, 40], [300, 200, 60, 60]])
    picture(tmp_path / "1.png", (448, 300), colour=(0, 0, 0))
    objects = [annotation(bbox=box) for box in boxes.tolist()]
    labels = write(tmp_path / "a.json", coco(objects, [image(1, "1.png", 448, 300)]))
    (source,) = find_layout(labels).splits().values()
    split = open_split(source, DataOptions())
    plan = plain_plan(split, 0, Resize((300, 448)))._replace(store=split.store.folder)
    found = Detections(boxes, np.zeros(2, int), np.ones(2))
    for ringed in (None, boxes[0].tolist()):
        pixels = np.asarray(Image.open(io.BytesIO(side_by_side(Pair(plan, found, ringed)).jpeg)))
        for half in np.hsplit(pixels, 2):
            assert half[40:60, 15:30].max() > 100
            assert (half[170:270, 290:380].max() > 100) == (ringed is None)


@pytest.mark.parametrize(
    ("present", "subfolder"),
    [
        (["scores.json"], ""),
        (["report.html", "images.csv", "label_errors.csv"], ""),
        (["images.csv"], "analysis"),
        (["images.csv", "theirs"], "analysis"),
        (["events.jsonl"], "analysis"),
    ],
)
def test_only_an_earlier_analysis_is_replaced(present, subfolder, tmp_path):
    for name in present:
        header = "image_id,image,doubt,kind,labelled,predicted" * (name == "label_errors.csv")
        (tmp_path / name.replace("theirs", "label_errors.csv")).write_text(header)
    assert analysis_folder(tmp_path, SILENT) == tmp_path / subfolder


@pytest.mark.parametrize("value", ["good", "1.5", "nan"])
def test_a_threshold_is_a_score_or_best(value, capsys):
    assert run(["predict", "model", "photo.jpg", "--threshold", value]) == 2
    assert "give a score from 0 to 1, or best" in capsys.readouterr().err
