"""Every label file is read or accounted for, and a reading is chosen on evidence."""

import json
import random
import shutil
import unicodedata
from collections import Counter

import label_writers as writers
import pytest
import tiny
from label_files import HEADER, YOLO_ROW, read, tree, voc
from notes import Notes

import steadydet
from steadydet.cli.main import run
from steadydet.data.dataset import open_labels
from steadydet.data.finding.run_data import open_for_training
from steadydet.data.options import DataOptions
from steadydet.formats.sources import LabelSet

SCENE = writers.scene(random.Random(0), [f"i{n}" for n in range(12)])
OTHER = writers.scene(random.Random(1), SCENE)


def classes_of(name, *scenes):
    return Counter(
        writers.ONLY_CLASS.get(name, each[0])
        for scene in scenes
        for objects in scene.values()
        for each in objects
    )


def part(scene, count):
    return dict(list(scene.items())[:count])


def for_training(data, digests=None, **options):
    training, _ = open_for_training(
        data, None, 0, DataOptions(reporter=(said := Notes()), **options), digests
    )
    return training, "\n".join(said)


def add_labels(name, data, scene):
    tree(data, writers.WRITERS[name](scene)[0])


def ledger(data, **options):
    return {
        entry["path"].removeprefix(str(data)).replace("\\", "/"): (entry["files"], entry["reason"])
        for entry in steadydet.check(data, **options)["passed_over"]
    }


@pytest.mark.parametrize("seed", range(8 * len(writers.WRITERS)))
def test_a_disturbed_set_is_counted_rightly_or_the_cause_is_named(seed, tmp_path):
    rng, name = random.Random(seed), list(writers.WRITERS)[seed % len(writers.WRITERS)]
    data = tmp_path / rng.choice(["set", "my data (2)", "runs", "test"])
    inner = data.joinpath(
        *rng.choices(["export", "2024", "cam 1", "é", "runs"], k=rng.choice([0, 0, 1, 2, 6]))
    )
    splits = rng.choice([[""], ["train", "valid"], ["Train", "val", "test"], ["monday", "tuesday"]])
    scenes = [
        writers.scene(rng, [f"{rng.choice(['', split])}{n}" for n in range(rng.randint(2, 5))])
        for split in splits
    ]
    for split, scene in zip(splits, scenes, strict=True):
        writers.write(name, inner / split, scene)
    first, causes = inner / splits[0], []
    for _ in range(rng.randint(0, 2)):
        kind = rng.choice(["copy", "stale copy", "hidden", "strays", "converted", "rival"])
        if kind in ("copy", "hidden") and kind not in causes:
            shutil.copytree(
                shutil.copytree(first, tmp_path / kind),
                first / (".ipynb_checkpoints" if kind == "hidden" else "backup"),
            )
        elif kind == "stale copy":
            stale = writers.write(name, tmp_path / "stale", scenes[0])
            add_labels(name, stale, writers.scene(rng, scenes[0]))
            shutil.copytree(stale, first / "old", dirs_exist_ok=True)
        elif kind == "strays":
            tree(
                first,
                {
                    "README.txt": "Hello",
                    "stats.json": {"a": 1},
                    "logo.png": None,
                    "Thumbs.db": b"\1",
                    "e.zip": b"PK",
                },
            )
        elif kind in ("converted", "rival"):
            other = rng.choice([each for each in ("coco", "csv", "voc", "via") if each != name])
            if (
                not any((first / file).exists() for file in writers.WRITERS[other](scenes[0])[0])
                and name not in writers.ONLY_CLASS
            ):
                add_labels(
                    other,
                    first,
                    scenes[0] if kind == "converted" else writers.scene(rng, scenes[0]),
                )
        causes.append(kind)
    try:
        result = steadydet.check(data)
    except steadydet.InputError as error:
        is_explained = "disagree" in str(error) and "rival" in causes
        assert is_explained or ("several label files" in str(error) and splits[0] == "monday"), (
            error
        )
        return
    is_right = +Counter(result["classes"]) == classes_of(name, *scenes) and result["images"] == sum(
        map(len, scenes)
    )
    # Masks give way to any other labels, and say so.
    gave_way = name == "segmentation" and any(
        "mask labels" in entry["reason"] for entry in result["passed_over"]
    )
    assert is_right or gave_way, (causes, result["passed_over"], result["splits"])
    assert result["passed_over"] or not {"copy", "stale copy", "hidden", "strays"} & set(causes)


def test_formats_that_agree_are_one_reading_and_the_other_is_listed(tmp_path):
    add_labels("csv", data := writers.write("voc", tmp_path, SCENE), SCENE)
    assert ledger(data) == {"/boxes.csv": (1, "CSV labels: the VOC labels hold the same objects")}
    assert ledger(data, format="CSV") == {"/Annotations": (12, "VOC labels: --format is csv")}


def test_formats_that_disagree_stop_every_command_until_one_is_named(tmp_path, capsys):
    add_labels("voc", data := writers.write("yolo", tmp_path / "set", SCENE), OTHER)
    (tmp_path / "none.json").write_text("[]")
    options = tiny.command("train", tiny.options(data, tmp_path / "run", "ssdlite", steps=1))[4:]
    for command in (
        ["check", data],
        ["score", data, tmp_path / "none.json"],
        ["convert", data, tmp_path / "out", "--to=coco"],
        ["train", *options],
    ):
        assert run(list(map(str, command))) == 2
        assert "--format voc: " in (error := capsys.readouterr().err) and "--format yolo: " in error
        assert run([*map(str, command), "--format=yolo"]) == 0
    assert len(steadydet.Dataset(data, format="yolo")) == 12
    assert steadydet.train(**tiny.options(data, tmp_path / "run", "ssdlite", steps=2))["steps"] == 2
    assert steadydet.evaluate(tmp_path / "run", data, format="voc")["images"] == 12
    with pytest.raises(steadydet.InputError, match=r"no COCO labels. Use --format voc or yolo"):
        steadydet.check(data, format="coco")


def test_a_stray_file_or_empty_settings_hide_nothing(tmp_path):
    add_labels("voc", data := writers.write("yolo", tmp_path / "a", SCENE), part(OTHER, 1))
    training, said = for_training(data)
    assert len(training) == 12 and "1 file passed over" in said and "i0.xml" in said
    settings = {
        "obj.data": "train = train.txt\nnames = obj.names",
        "obj.names": "car",
        "train.txt": "images/i0.jpg",
    }
    assert (
        steadydet.check(tree(writers.write("cvat", tmp_path / "b", SCENE), settings))["format"]
        == "cvat"
    )


def test_a_validation_file_does_not_become_training_data(tmp_path):
    data = writers.write("yolo", tmp_path / "a", SCENE)
    writers.write("coco", data / "valid", OTHER)
    training, said = for_training(data)
    assert training.source.format == "yolo" and "--val can name them" in said
    writers.write("coco", (data := tmp_path / "b") / "valid", SCENE)
    assert "it is the only split" in for_training(data)[1]
    with pytest.raises(steadydet.InputError, match="no training labels"):
        for_training(tree(data, {"train/a.jpg": None}))


def test_a_backup_is_passed_over_and_an_unnamed_rival_stops(tmp_path):
    data = writers.write("yolo", tmp_path / "set", SCENE)
    add_labels("yolo", tmp_path, OTHER)
    shutil.copytree(tmp_path / "labels", data / "labels_old")
    assert ledger(data)["/labels_old"][0] == 12 and len(for_training(data)[0]) == 12
    (data / "labels_old").rename(data / "labels2")
    with pytest.raises(steadydet.InputError, match=r"labels and .*labels2 label some images twice"):
        steadydet.check(data)


def test_a_copied_label_file_is_not_a_second_image(tmp_path):
    store, said = read(tree(tmp_path, {"a.jpg": None, "a.xml": voc(), "a - Copy.xml": voc()}))
    assert len(store) == 1 and "a - Copy.xml" in said


def test_a_run_of_the_first_release_finds_what_it_read(tmp_path):
    """That release joined labels_old, and missed the deep folder."""
    data = writers.write("yolo", tmp_path / "set", SCENE)
    shutil.copytree(data / "labels", data / "labels_old")
    writers.write("yolo", data / "a/b/c/d/e", OTHER)
    began = LabelSet(
        "yolo", "", data, (data / "labels", data / "labels_old"), class_file=data / "classes.txt"
    )
    digest = open_labels(began, DataOptions()).digest
    assert for_training(data, {"data": digest, "val": None})[0].store.digest == digest
    assert for_training(data)[0].store.digest != digest


def test_no_depth_or_name_hides_a_splits_folders(tmp_path):
    files = {"data.yaml": "train: images\nnames: [cat]"}
    for number, folder in enumerate(["a", "b/c/d/e/f/g/h", "runs"]):
        files |= {f"images/{folder}/{number}.jpg": None, f"labels/{folder}/{number}.txt": YOLO_ROW}
    result = steadydet.check(tree(tmp_path, files | {"runs/predict/labels/9.txt": YOLO_ROW}))
    assert result["objects"] == 3 and [
        "a tool's files" in entry["reason"] for entry in result["passed_over"]
    ] == [True]


def test_each_folder_is_read_by_its_own_class_list(tmp_path):
    files = {"x/classes.txt": "cat\ndog", "y/classes.txt": "dog\ncat", "z/classes.txt": "owl"}
    files |= {
        f"{name}/{name}.{suffix}": content
        for name in "xyz"
        for suffix, content in (("jpg", None), ("txt", YOLO_ROW))
    }
    assert steadydet.check(tree(tmp_path, files))["classes"] == {"cat": 1, "dog": 1, "owl": 1}


def test_the_ledger_of_many_folders_is_short_and_adds_up(tmp_path):
    data = writers.write("voc", tmp_path, SCENE)
    tree(
        data,
        {f"extra/{n // 10}/{n}/{copy}.jpg": b"" for n in range(200) for copy in "ab"}
        | {"x.json": "{}"},
    )
    assert ledger(data) == {
        "/x.json": (1, "in no format that is known"),
        "/extra": (400, "images that the labels do not name"),
    }


def test_an_open_quote_does_not_swallow_rows(tmp_path):
    rows = [
        f"{n}.jpg,40,30,cat,2,3,12,23,{note}\n"
        for n, note in enumerate(['"two\nlines"', '"open', "", ""])
    ]
    assert (
        len(read(tree(tmp_path / "a", {"b.csv": HEADER.replace("\n", ",note\n") + rows[0]}))[0])
        == 1
    )
    with pytest.raises(steadydet.InputError, match=r"line [34]: a quote opens"):
        read(tree(tmp_path / "b", {"b.csv": HEADER.replace("\n", ",note\n") + "".join(rows)}))


def test_split_accents_pair_with_composed_ones(tmp_path):
    name = unicodedata.normalize("NFD", "café")
    result = steadydet.check(
        tree(tmp_path, {"images/café.jpg": None, f"labels/{name}.txt": YOLO_ROW})
    )
    assert (result["images"], result["objects"], result["problems"], result["passed_over"]) == (
        1,
        1,
        [],
        [],
    )


def test_classes_that_labelmap_cannot_hold_survive_conversion(tmp_path):
    data = writers.write("coco", tmp_path / "a", SCENE)
    labels = json.loads((file := data / "_annotations.coco.json").read_text())
    labels["categories"] = [each | {"name": f"a:{each['name']}"} for each in labels["categories"]]
    file.write_text(json.dumps(labels))
    steadydet.convert(data, tmp_path / "b", to="voc")
    assert steadydet.check(tmp_path / "b")["classes"] == steadydet.check(data)["classes"]


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_is_to_be_unpacked(kind, tmp_path):
    archive = shutil.make_archive(
        tmp_path / "downloads" / "export", kind, writers.write("yolo", tmp_path / "a", SCENE)
    )
    for data in (archive, tmp_path / "downloads"):
        with pytest.raises(steadydet.InputError, match=r"is an archive. Unpack it"):
            steadydet.check(data)


def test_of_readings_that_agree_the_one_with_a_validation_split_is_read(tmp_path):
    scenes = {"train": part(SCENE, 8), "valid": dict(list(SCENE.items())[8:])}
    for split, scene in scenes.items():
        writers.write("voc", tmp_path / split, scene)
    add_labels("coco", tmp_path, SCENE)
    result = steadydet.check(tmp_path)
    assert (result["format"], result["splits"]["val"]["images"]) == ("voc", 4)


def test_of_readings_that_agree_the_one_with_masks_is_read(tmp_path):
    files = {"a.jpg": None, "b.xml": voc(), "b.jpg": None}
    ring = [[2, 3], [12, 3], [12, 23]]
    drawn = {"imagePath": "b.jpg", "shapes": [{"label": "cat", "points": ring}]}
    assert steadydet.check(tree(tmp_path, files | {"b.json": drawn}))["masks"] == 1


@pytest.mark.parametrize("name", ["train - Copy.json", "train_old.json", "backup/train.json"])
@pytest.mark.parametrize("kind", ["createml", "coco"])
def test_a_copied_file_neither_joins_nor_replaces_its_original(kind, name, tmp_path):
    def labels(scene):
        return next(iter(writers.WRITERS[kind](scene)[0].values()))

    files = {"train.json": labels(SCENE), name: labels(OTHER), "val.json": labels(part(SCENE, 2))}
    result = steadydet.check(tree(tmp_path, files))
    assert result["splits"]["train"]["objects"] == classes_of(kind, SCENE).total()
    assert result["splits"]["val"]["images"] == 2 and "a copy" in ledger(tmp_path)[f"/{name}"][1]


@pytest.mark.parametrize(
    "names", [("old_town/a.json", "harbour/a.json"), ("labels (1).json", "labels.json")]
)
def test_a_word_alone_makes_no_copy(names, tmp_path):
    (labels,) = writers.WRITERS["coco"](SCENE)[0].values()
    with pytest.raises(steadydet.InputError, match="several label files"):
        steadydet.check(tree(tmp_path, dict.fromkeys(names, labels)))


def test_predictions_and_an_unused_validation_list_are_named(tmp_path):
    writers.write("yolo", writers.write("yolo", tmp_path, SCENE) / "predictions", OTHER)
    training, said = for_training(tree(tmp_path, {"splits/val.txt": "images/i0.jpg"}))
    assert len(training) == 12 and "predictions" in said and "validation list" in said
