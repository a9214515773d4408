"""Joining data sets, and keeping or renaming their classes."""

import json
from collections import Counter

import numpy as np
import pytest
import tiny
from coco_files import annotation, coco, image, picture, write
from notes import Notes
from PIL import Image

import steadydet
from steadydet import InputError
from steadydet.cli.main import run as command
from steadydet.data.combining.class_edits import ClassEdits
from steadydet.data.finding.run_data import open_for_training
from steadydet.data.options import DataOptions
from steadydet.data.pixels.image_copy import open_bytes
from steadydet.data.shapes import write_shapes

CPU = {"device": "cpu", "precision": "fp32", "set": {"workers": 0}}


def labelled_set(folder, names, seed=0):
    """Five images whose red level tells them apart. Returns each object's (red, class, x, mask)."""
    rng, objects, listed = np.random.default_rng(seed), [], []
    for number in range(1, 6):
        picture(folder / f"{number}.png", colour=(red := 10 * seed + number, 0, 0))
        for name in [*rng.choice(names, rng.integers(0, 4)).tolist(), *names * (number == 1)]:
            x, has_mask = len(objects) + 1, bool(rng.integers(2))
            links = {"image_id": number, "category_id": names.index(name) + 1}
            outline = [[x, 3, x + 5, 3, x + 5, 9]] * has_mask
            objects.append(annotation(bbox=[x, 3, 5, 6], segmentation=outline, **links))
            listed.append((red, name, x, has_mask))
    classes = [{"id": key, "name": name} for key, name in enumerate(names, 1)]
    rng.shuffle(objects)
    write(folder / "a.json", coco(objects, list(map(image, range(1, 6))), classes))
    return listed


def contents(split):
    found = []
    for row in split.images:
        with open_bytes(split.path(row)) as file, Image.open(file) as opened:
            red = opened.getpixel((0, 0))[0]
        objects = split.store.objects(row, masks=True)
        for label, box, mask in zip(objects.labels, objects.xywh, objects.masks, strict=True):
            found.append((red, split.store.classes[label].name, round(box[0]), mask is not None))
    return sorted(found)


def opened(data, val=None, share=0, keep=(), rename=(), **options):
    where = DataOptions(reporter=(said := Notes()), **options)
    splits = open_for_training(data, val, share, where, None, ClassEdits(keep, rename))
    return *splits, "\n".join(said)


@pytest.mark.parametrize("to", ["coco", "voc", "yolo", "tfrecord", "labelme", "cvat"])
def test_every_object_keeps_its_image_and_class(tmp_path, to):
    expected = labelled_set(tmp_path / "a", ["cat", "dog"], 1)
    expected += labelled_set(tmp_path / "b", ["owl", "cat"], 2)
    steadydet.convert(tmp_path / "b", tmp_path / to, to)
    training, _, said = opened([tmp_path / "a", tmp_path / to], format="coco")
    assert len(training) == 10 and contents(training) == sorted(expected)
    assert {(1, "cat"), (2, "dog")} < set(training.store.classes)
    assert "has no class 'owl', which another" in said and "has no class 'dog'" in said


def test_ids_stay_unless_they_clash_and_shared_files_are_named(tmp_path):
    labelled_set(tmp_path / "a", ["cat"])
    picture(tmp_path / "b" / "9.png")
    write(tmp_path / "b" / "a.json", coco([annotation(image_id=9)], [image(9)]))
    training, _, said = opened([tmp_path / "b", tmp_path / "a"])
    assert list(map(training.store.image_id, range(6))) == [9, 1, 2, 3, 4, 5]
    assert "Warning" not in said and "clash" not in said
    training, _, said = opened([tmp_path / "a", tmp_path / "a"])
    assert list(map(training.store.image_id, range(10))) == list(range(1, 11))
    assert "numbered from 1" in said and "5 of the 5 images" in said


def test_validation_splits_join_too(tmp_path):
    labelled_set(tmp_path / "c", ["cat"], 5)
    expected = []
    for seed, name in enumerate("ab"):
        labelled_set(tmp_path / name / "train", ["cat"], seed)
        expected += labelled_set(tmp_path / name / "valid", ["cat"], seed + 2)
    training, validation, _ = opened([tmp_path / name for name in "abc"])
    assert len(training) == 15 and contents(validation) == sorted(expected)
    _, validation, _ = opened(tmp_path / "c", [tmp_path / "a", tmp_path / "b"])
    assert contents(validation) == sorted(expected)
    _, _, said = opened([tmp_path / "a", tmp_path / "c"], tmp_path / "c")
    assert "5 of its 5 images are read from training's own files" in said


@pytest.mark.parametrize("seed", range(20))
def test_edits_equal_those_made_by_hand(tmp_path, seed):
    rng, names = np.random.default_rng(seed), ["ant", "bee", "cat", "dog"]
    listed = labelled_set(tmp_path, names, seed)
    renames = {old: str(rng.choice([*names, "pet"])) for old in names if rng.random() < 0.5}
    after = sorted({renames.get(name, name) for name in names})
    keep = [name for name in after if rng.random() < 0.5]
    expected = [(red, renames.get(name, name), *rest) for red, name, *rest in listed]
    expected = [entry for entry in expected if entry[1] in (keep or after)]
    rules = [f"{old}={new}" for old, new in renames.items()]
    training, _, _ = opened(tmp_path, keep=keep, rename=rules)
    assert len(training) == 5 and contents(training) == sorted(expected)
    assert sorted(category.name for category in training.store.classes) == (keep or after)
    checked = steadydet.check(tmp_path, keep_class=keep, rename_class=rules)
    assert checked["classes"] == Counter(entry[1] for entry in expected)
    assert checked["masks"] == sum(entry[3] for entry in expected)


def test_convert_writes_the_edited_classes_and_says_what_is_left_out(tmp_path, capsys):
    listed = labelled_set(tmp_path / "in", ["auto", "bus", "car"])
    edits = ["--rename-class=auto=car", "--keep-class=auto"]
    assert (
        command(["convert", str(tmp_path / "in"), str(tmp_path / "out"), "--to=coco", *edits]) == 0
    )
    buses = sum(entry[1] == "bus" for entry in listed)
    assert f"leaves out {buses} objects of 1 class ('bus')" in capsys.readouterr().err
    written = json.loads((tmp_path / "out/train/_annotations.coco.json").read_bytes())
    assert written["categories"] == [{"id": 3, "name": "car"}]
    assert len(written["annotations"]) == len(listed) - buses


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"keep_class": "cats"}, "--keep-class: the data has no class 'cats'. Did you mean cat"),
        ({"rename_class": "cow=ox"}, "--rename-class: the data has no class 'cow'. It has 'cat'"),
        ({"rename_class": "cat"}, "write it as OLD=NEW"),
        ({"rename_class": ["cat=a", "cat=b"]}, "two new names"),
    ],
)
def test_a_wrong_name_is_refused(tmp_path, edits, message):
    labelled_set(tmp_path, ["cat"])
    with pytest.raises(InputError, match=message):
        steadydet.check(tmp_path, **edits)


def test_a_voc_set_and_a_coco_set_train_resume_and_are_scored_as_one(shapes, tmp_path):
    write_shapes(tmp_path / "more", images=6, side=80, seed=5)
    steadydet.convert(tmp_path / "more", tmp_path / "voc", "voc")
    data, run = [shapes / "train", tmp_path / "voc"], tmp_path / "run"
    options = tiny.options(data, run, steps=1, rename_class="disc=round", val_split=0.2)
    steadydet.train(**options)
    summary = steadydet.train(**options | {"steps": 2})
    assert [entry["name"] for entry in summary["per_class"]] == ["round", "square", "triangle"]
    assert steadydet.evaluate(run, **CPU)["per_class"] == summary["per_class"]
    assert summary["images"] == 4
    whole = steadydet.evaluate(run, [data[0], data[1] / "ImageSets/Main/train.txt"], **CPU)
    objects = sum(steadydet.check(each)["objects"] for each in data)
    assert (whole["images"], sum(entry["objects"] for entry in whole["per_class"])) == (20, objects)
    checkpoint = run / f"checkpoints/step-{summary['best_step']:08}"
    with pytest.raises(InputError, match="the ones to score both by"):
        steadydet.compare(run, checkpoint, shapes, **CPU)
    compared = steadydet.compare(run, checkpoint, shapes, rename_class="disc=round", **CPU)
    assert compared["metrics"]["bbox"]["AP"]["difference"] == 0
    assert steadydet.evaluate(run, [shapes, tmp_path / "voc"], **CPU)["images"] == 5
    with pytest.raises(InputError, match="rename_class"):
        steadydet.train(**options | {"rename_class": "disc=ball"})


def test_eval_takes_a_split_and_keeps_a_class(trained, shapes):
    whole = steadydet.evaluate(trained, shapes, split="valid", **CPU)
    discs = steadydet.evaluate(trained, shapes, keep_class="disc", **CPU)
    assert whole["images"] == 5 and discs["per_class"] == whole["per_class"][:1]
    assert steadydet.evaluate(trained, split="train", **CPU)["images"] == 14
    with pytest.raises(InputError, match=r"no split called 'test'\. Name one of train, val"):
        steadydet.evaluate(trained, split="test", **CPU)
