"""Starting from an earlier model, with classes added, dropped or numbered otherwise."""

import json
import shutil

import pytest
import tiny
import torch

import steadydet
from steadydet.core.classes import Category
from steadydet.data.combining.joined_classes import grown_classes
from steadydet.models.weights.files import read_weights, write_weights

CPU = {"device": "cpu", "precision": "fp32"}


def categories(text):
    pairs = (word.split(":") for word in text.split())
    return [Category(int(key) if key.isdigit() else key, name) for key, name in pairs]


@pytest.mark.parametrize(
    ("earlier", "in_data", "expected"),
    [
        ("1:cat 2:dog", "1:ant 2:cat 3:dog", "1:cat 2:dog 3:ant"),
        ("0:cat 1:dog", "0:ant 1:bee 2:cat", "0:cat 2:ant 3:bee"),
        ("1:cat 2:dog", "1:cat 2:dog 70:owl", "1:cat 2:dog 70:owl"),
        ("c:cat d:dog", "a:ant c:cow x:dog", "d:dog a:ant 1:cow"),
        ("1:cat 2:dog", "1:car 2:bus", "1:car 2:bus"),
        ("5:cat", "1:cat 2:cat", "1:cat 2:cat"),
        ("1:cat", "1:ant 2:ant 3:cat", "1:ant 2:ant 3:cat"),
    ],
)
def test_old_classes_keep_their_ids_and_new_ones_follow(earlier, in_data, expected):
    assert grown_classes(categories(earlier), categories(in_data)) == categories(expected)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_an_added_class_changes_no_detection(family, tmp_path):
    source = tiny.model(family, classes=tiny.CLASSES[:1], score_threshold=0)
    generator, (images, _) = torch.Generator().manual_seed(0), tiny.batch([0])
    for key, tensor in source.state_dict().items():  # As after training, some objects score high.
        if key.startswith(source.class_layers):
            tensor += 0.05 * torch.randn(tensor.shape, generator=generator)
            tensor *= not key.endswith("bias")
    write_weights(tmp_path / "w", source.state_dict(), source.spec)
    grown = tiny.model(family, classes=tiny.CLASSES[:2], start=read_weights(tmp_path / "w"))
    with torch.no_grad():
        before, after = (model.detect(images, 5)[0] for model in (source, grown))
    assert len(before.scores) >= 3 and not after.labels[: len(before.scores)].any()
    for box, score in zip(before.xyxy, before.scores, strict=True):
        same = ((after.xyxy - box).abs().amax(1) < 1e-3) & (after.labels == 0)
        assert ((after.scores[same] / score - 1).abs() < 0.007).any()


def test_old_classes_are_trained_under_the_earlier_numbering(trained, shapes, tmp_path):
    data = shutil.copytree(shapes / "train", tmp_path / "data")
    labels = json.loads((data / "_annotations.coco.json").read_bytes())
    labels["categories"] = [
        {"id": key, "name": name} for key, name in enumerate(["square", "arrow", "disc"], 1)
    ]
    for entry in labels["annotations"]:  # Discs and squares move, and triangles become arrows.
        entry["category_id"] = {1: 3, 2: 1, 3: 2}[entry["category_id"]]
    (data / "_annotations.coco.json").write_text(json.dumps(labels))
    run = tmp_path / "run"
    settings = {"weights": trained, "val": data, "max_dets": 100, "optimizer": {"lr": 2e-3}}
    options = tiny.options(data, run, steps=1, schedule={"name": "constant"}, **settings)
    steadydet.train(**options)
    summary = steadydet.train(**options | {"steps": 25})  # Resuming must number them alike.
    assert steadydet.load(run, **CPU).classes == {1: "disc", 2: "square", 4: "arrow"}
    notes = "\n".join(event["message"] for event in tiny.events(run, "note"))
    assert "will not find: 'triangle'" in notes and "'disc' is 1, 'square' is 2" in notes
    earlier = json.loads((trained / "summary.json").read_bytes())
    before, after = (
        {entry["name"]: entry["bbox"]["AP50"] for entry in result["per_class"]}
        for result in (earlier, summary)
    )
    assert summary["best_step"] == 25
    # Only discs are judged, since this small model takes the dropped triangles for squares.
    assert after["disc"] > 0.7 * before["disc"] > 0.2
