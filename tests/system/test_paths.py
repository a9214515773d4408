"""Paths and names as Windows users have them."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import tiny
import windows
from coco_files import annotation, coco, image, picture, split, write
from label_files import read, tree, voc, voc_object
from PIL import Image
from pipelines import pipeline
from tf_records import example, features, record

import steadydet
from steadydet.cli import tfod_flags
from steadydet.config.paths import PathFinder
from steadydet.core import windows_paths
from steadydet.core.reporter import SILENT
from steadydet.data.dataset import open_labels
from steadydet.data.finding.run_data import run_sources
from steadydet.data.image_check import CASE_TWINS
from steadydet.data.indexing import cache
from steadydet.data.options import DataOptions
from steadydet.formats.discovery.readings import readings
from steadydet.report.prediction_files import PredictionFiles
from steadydet.report.tracking.trackers import _for_mlflow
from steadydet.run_folder import folder

DEEP = Path("a" * 100, "b" * 100, "c" * 60)


def as_share(path):
    """The same place by its network name."""
    shared = Path(rf"\\localhost\{path.drive[0]}$", *path.parts[1:])
    if not shared.exists():
        pytest.skip(f"{shared.drive} is not shared with this user")
    return shared


def train_and_use(data, place):
    """All that is written goes to `place`, and the converted set is read from there."""
    options = tiny.options(data, place / "run", steps=1, workers=1, cache_dir=place / "cache")
    assert steadydet.train(**options)["saved_step"] == 1
    assert steadydet.train(place / "run" / "config.yaml", steps=2)["saved_step"] == 2
    found = steadydet.predict(place / "run", data / "valid", out=place / "found", device="cpu")
    converted = steadydet.convert(data, place / "voc", "voc")
    assert (found["images"], converted["images"]) == (5, 19)
    assert len(read(place / "voc", "val", images_too=True)[0]) == 5


@pytest.mark.parametrize("written", ["C://ws//train.record", r"C:\\ws\\train.record"])
@pytest.mark.parametrize("rule", ["C:/ws", "C://ws", r"C:\ws"])
def test_a_drive_with_two_slashes_is_no_url(written, rule, tmp_path):
    config = tree(tmp_path, {"moved/train.record": b""}) / "pipeline.config"
    assert PathFinder(config, [], []).find(written, required=True) is None
    found = PathFinder(config, [f"{rule}={tmp_path}/moved"], []).find(written, required=True)
    assert Path(found) == tmp_path / "moved" / "train.record"


def test_a_config_with_doubled_slashes_finds_the_records_beside_it(shapes, tmp_path):
    steadydet.convert(shapes, tmp_path, "tfrecord")
    records = ("C://ws//train.record", "C://ws//val.record")
    config = pipeline(tmp_path, records=records, labels="C://ws//label_map.pbtxt")
    translated = steadydet.translate(config)
    assert translated["problems"] == []
    assert Path(translated["config"]["data"]) == tmp_path / "train.record"


def test_flags_and_image_names_take_doubled_slashes(tmp_path):
    assert "C://ws//run" in tfod_flags.rewrite(["eval", "--checkpoint_dir=C://ws//run"], SILENT)
    picture(tmp_path / "100%25.png")
    source = write(tmp_path / "a.json", coco(images=[image(name="C://ws//100%25.png")]))
    assert split(source)[0].path(0) == tmp_path / "100%25.png"


@windows.only("are there drives and UNC paths")
def test_the_run_can_be_on_a_network_share_and_the_data_on_a_drive(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parent)  # Under Wine this is a third drive.
    train_and_use(shapes, as_share(tmp_path))


@windows.only("is there a limit of 260 characters")
def test_long_paths_work_with_their_prefix(shapes, tmp_path, monkeypatch):
    if windows.IS_WINE:  # Its GetFinalPathNameByHandle fails past 260 characters.
        monkeypatch.setattr(os.path, "realpath", lambda path, strict=False: os.path.abspath(path))
    deep = Path(rf"\\?\{tmp_path / DEEP}")
    train_and_use(shutil.copytree(shapes, deep / "data"), deep)


@pytest.mark.parametrize("option", ["out", "cache_dir", "data"])
def test_a_path_too_long_for_windows_is_refused_before_training(
    option, shapes, tmp_path, monkeypatch
):
    monkeypatch.setattr(windows_paths, "limits_length", lambda: True)
    # For a folder, 240 characters leave too few for the files inside it.
    deep = tmp_path / DEEP if option == "data" else Path(str(tmp_path / DEEP)[:239] + "d")
    with pytest.raises(steadydet.InputError, match=r"Windows allows 259.*LongPathsEnabled"):
        steadydet.train(**tiny.options(shapes, tmp_path / "run") | {option: deep})
    assert not os.path.exists(tmp_path / "run")


def test_the_room_asked_for_covers_a_run_and_its_cache(shapes, tmp_path):
    run, cached = tmp_path / "run", tmp_path / "cache"
    steadydet.train(**tiny.options(shapes, run, steps=1, cache_dir=cached))
    assert len(steadydet.Dataset(shapes, cache_dir=cached)) == 14
    for top, room in ((run, folder._INNER_LENGTH), (cached, cache._INNER_LENGTH)):
        longest = max(len(str(path)) - len(str(top)) for path in top.rglob("*"))
        assert longest + len(".partial") <= room


def test_two_names_for_one_file_are_reported(tmp_path):
    picture(tmp_path / "a.png")
    twin = "A.png" if windows.IS_WINDOWS else "a.PNG"  # Elsewhere only the ending's case is free.
    source = write(tmp_path / "a.json", coco(images=[image(1, "a.png"), image(2, twin)]))
    for _ in range(2):  # The second time it comes from the cache.
        assert f"{CASE_TWINS} (1: a.png and {twin})" in "".join(split(source)[1])


@windows.only("are these names forbidden")
@pytest.mark.parametrize("name", ["aux.png", "con.png", "a:b.png"])
def test_an_image_that_windows_cannot_hold_is_explained(name, tmp_path):
    source = write(tmp_path / "a.json", coco(images=[image(name=name)]))
    with pytest.raises(steadydet.InputError, match=f"Windows may allow no file named {name}"):
        split(source)


@pytest.mark.parametrize("to", ["coco", "voc", "yolo", "tfrecord"])
def test_classes_keep_names_that_no_file_could_have(to, tmp_path):
    names = ["aux", "a:b", "Cat", "cat", "螺丝"]
    objects = [annotation(id=n, category_id=n) for n in range(1, 6)]
    classes = [{"id": n, "name": name} for n, name in enumerate(names, 1)]
    picture(tmp_path / "set" / "1.png")
    source = write(tmp_path / "set" / "a.json", coco(objects, categories=classes))
    steadydet.convert(source, tmp_path / "out", to)
    store, _ = read(tmp_path / "out")
    assert [store.classes[n].name for n in store.objects(0, masks=False).labels] == names


def test_pictures_of_predictions_get_names_that_windows_allows(tmp_path):
    written, blank = PredictionFiles(tmp_path, [], masks=False), Image.new("RGB", (4, 4))
    names = [written.save_picture(1, name, blank) for name in ("aux.png", "ab:c.png", "Nul.a.png")]
    mark = "_" * windows.IS_WINDOWS
    assert names == [f"pictures/{mark}aux.jpg", "pictures/ab_c.jpg", f"pictures/{mark}Nul.a.jpg"]
    assert len(list((tmp_path / "pictures").iterdir())) == 3


def test_mlflow_gets_a_file_name_for_each_class():
    tags = {f"PerformanceByCategory/mAP/{name}": 0.0 for name in ("aux", "a:b", "Cat", "cat")}
    ignores_case = sys.platform in ("win32", "darwin")
    names = [name.rpartition("/")[2] for name in _for_mlflow(tags)]
    assert names == ["_" * windows.IS_WINDOWS + "aux", "a_b", "Cat", "cat" + "_" * ignores_case]


def test_labels_have_one_order_on_every_system(tmp_path):
    """Or a run that moves would be refused. Windows sorts its slash after digits, not before."""
    folders = ("day1", "day10", "Day2")
    tree(tmp_path, {f"{day}/a.xml": voc(voc_object(day)) for day in folders})
    tree(tmp_path, {f"{day}/a.jpg": None for day in folders})
    store, _ = read(tmp_path / "*" / "*.xml")
    ids = [store.image_id(row) for row in range(3)]
    classes = [store.classes[store.objects(row, masks=False).labels[0]].name for row in range(3)]
    assert classes == ["Day2", "day1", "day10"]
    assert not any("\\" in image_id for image_id in ids), ids


@windows.only("do the two orders differ")
def test_a_run_that_began_in_windows_own_order_keeps_it(tmp_path):
    for day, label in (("day1", 1), ("day10", 2)):
        tree(tmp_path, {f"{day}/a.record": record(example(features(label=[label])))})
    pattern, options = tmp_path / "*" / "a.record", DataOptions()
    today, earlier = (
        readings(pattern, in_system_order=flag)[0].training_file() for flag in (False, True)
    )
    assert today != earlier
    for source in (today, earlier):
        digests = {"data": open_labels(source, options).digest, "val": None}
        assert run_sources(pattern, None, options, digests).training == [source]
