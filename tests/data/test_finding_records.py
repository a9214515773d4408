import sys
import uuid

import pytest
from coco_files import coco, labels, picture, split, write
from notes import Notes
from tf_records import example, features, record, write_label_map, write_records

from steadydet import InputError
from steadydet.data.finding.choice import find_layout
from steadydet.data.finding.run_data import open_for_training
from steadydet.data.options import DataOptions
from steadydet.data.pixels.decode import read_header
from steadydet.formats.remote import Url


def shards(folder, name, count, first=0):
    names = [f"{name}-{n:05}-of-{count:05}" for n in range(first, first + count)]
    return [write_records(folder / n, [features(image={"filename": n})]) for n in names]


def images(data):
    store = labels(find_layout(data).training_file())[0]
    return [store.image_name(image) for image in range(len(store))]


def training(data, val=None, **options):
    said = Notes()
    return *open_for_training(data, val, 0.1, DataOptions(**options, reporter=said)), "\n".join(
        said
    )


def names(store):
    return [category.name for category in store.classes]


@pytest.mark.parametrize("name", ["", "x.record-?????-of-00003", "x.record@3", "x*"])
@pytest.mark.parametrize("first", [0, 1])
def test_ways_to_name_shards(tmp_path, name, first):
    files = shards(tmp_path / "set [1]", "x.record", 3, first)
    data = tmp_path / "set [1]" / name
    assert images(data) == images(str(data)) == images(files) == [file.name for file in files]
    assert len({find_layout(data).training_file(), find_layout(files).training_file()}) == 1


@pytest.mark.parametrize("name", ["", "x-*", "x@4"])
def test_missing_shards_are_named(tmp_path, name):
    files = shards(tmp_path, "x", 4)
    files[1].unlink()
    for data in (tmp_path / name, [tmp_path / name, files[0]]):
        with pytest.raises(InputError, match=r"lacks 1 of its 4 shards: x-00001-of-00004\. Copy"):
            find_layout(data).training_file()
    for data in (files[0], files[2:]):
        assert "only the files named are read" in labels(find_layout(data).training_file())[1][0]


def test_several_patterns_are_one_set(tmp_path):
    files = shards(tmp_path, "val", 2) + shards(tmp_path, "train", 2)
    files[1].write_bytes(b"")  # A writer leaves a shard empty when it has too few images.
    data = [tmp_path / "val-*", tmp_path / "train@2", files[0]]
    assert images(data) == [files[n].name for n in (0, 2, 3)]
    with pytest.raises(InputError, match="only those can be joined"):
        find_layout([files[0], write(tmp_path / "a.json", coco())])
    with pytest.raises(InputError, match="does not exist"):
        find_layout([files[0], tmp_path / "test-*"])


def test_a_pattern_says_what_it_passes_over(tmp_path):
    write_records(tmp_path / "part0", [features()])
    (tmp_path / "part1").write_bytes(b"damaged at its start")
    assert "passed over" in labels(find_layout(tmp_path / "part*").training_file())[1][0]


@pytest.mark.parametrize("name", ["", "*-of-*"])
def test_splits_are_told_by_name(tmp_path, name):
    shards(tmp_path, "pets_train", 3)
    shards(tmp_path, "pets_val", 2)
    write_records(tmp_path / "eval" / "events.out.tfevents.1", [b"\x09abcdefgh"])
    train, validation, _ = training(tmp_path / name)
    assert (len(train), len(validation)) == (3, 2)
    assert str(validation.source) == str(tmp_path / "pets_val-?????-of-00002")


def test_one_file_as_both_splits_is_reported(tmp_path):
    path = write_records(tmp_path / "a.record", [features()])
    assert "its scores will mislead" in training(path, path)[2]


def test_images_that_share_one_name_can_be_held_out(tmp_path):
    path = write_records(tmp_path / "a.record", [features(image={"filename": "a.jpg"})] * 20)
    assert [len(part) for part in training(path)[:2]] == [18, 2]


@pytest.mark.parametrize(
    ("maps", "expected", "line"),
    [
        ({}, ["cat"], "no label map is near"),
        ({"set/a": ["cat", "dog"], "b": ["cat", "cow"]}, ["cat", "dog"], "a.pbtxt. --labels"),
        ({"set/a": ["tree"], "b": ["cat", "cow"]}, ["cat", "cow"], "b.pbtxt. --labels"),
        ({"set/a": ["cat", "dog"], "set/b": ["cat", "dog"]}, ["cat", "dog"], "a.pbtxt"),
        ({"set/a": ["cat", "dog"], "set/b": ["cat", "cow"]}, ["cat"], "several label maps fit"),
        ({"set/a": ["cat01"]}, ["cat01"], "so the ids decide"),
        ({"a": ["tree"]}, ["cat"], "a.pbtxt is not used"),
        ({"set/a": ["it's"]}, ["cat"], "a.pbtxt, line 1"),
    ],
)
def test_finding_the_label_map(tmp_path, maps, expected, line):
    for name, classes in maps.items():
        write_label_map(tmp_path / f"{name}.pbtxt", classes)
    store, said = labels(write_records(tmp_path / "set" / "a.record", [features()]))
    assert names(store) == expected and line in "\n".join(said)


def test_each_split_may_have_its_own_label_map(tmp_path):
    write_records(tmp_path / "train.record", [features(text=None)])
    write_records(tmp_path / "val.record", [features(text=None, label=[2])])
    first = str(write_label_map(tmp_path / "a.pbtxt", ["cat", "dog"]))
    second = str(write_label_map(tmp_path / "b.pbtxt", ["dog", "cat"]))
    third = str(write_label_map(tmp_path / "c.pbtxt", ["dog", "lion"]))
    assert names(training(tmp_path, labels=first)[1].store) == ["cat", "dog"]
    _, validation, said = training(tmp_path, labels=first, val_labels=second)
    assert (names(validation.store), said) == (["dog", "cat"], "")
    assert "lacks ('lion')" in training(tmp_path, labels=first, val_labels=third)[2]
    with pytest.raises(InputError, match=r"d\.pbtxt: cannot read it"):
        training(tmp_path, labels=str(tmp_path / "d.pbtxt"))


def test_options_without_effect_are_reported(tmp_path):
    picture(tmp_path / "1.png")
    assert "has no effect" in split(write(tmp_path / "a.json", coco()), labels="a.pbtxt")[1][0]
    path = write_records(tmp_path / "a.record", [features()])
    assert "--images has no effect" in split(path, images=tmp_path)[1][-1]


def test_real_folders(real_data):
    train, validation, _ = training(real_data("tfod_records/hyphal_tips"))
    assert (len(train), len(validation)) == (203, 23)
    root = real_data("roboflow_tfrecord")
    assert find_layout(root).scoring_file() == root / "valid" / "box.tfrecord"
    assert "so the ids decide ('" in training(real_data("tfod_masks"))[2]


@pytest.fixture
def bucket():
    system, root = pytest.importorskip("fsspec").filesystem("memory"), f"memory://{uuid.uuid4()}"
    for name in ("train-00000-of-00002", "train-00001-of-00002", "val"):
        system.pipe(f"{root}/set/{name}", record(example(features(text=None))))
    system.pipe(f"{root}/set/map.pbtxt", b"item { id: 1 name: 'lion' }")
    yield system, f"{root}/set"
    system.rm(root, recursive=True)


@pytest.mark.parametrize("name", ["", "/", "/train-*", "/train@2"])
def test_urls_are_copied_once(bucket, name, monkeypatch):
    _, root = bucket
    found, _ = split(find_layout(root + name).training_file())
    assert (len(found), names(found.store)) == (2, ["lion"])
    assert str(found.path(1)).startswith(f"{root}/train-00001-of-00002, record 0")
    monkeypatch.delattr(Url, "chunks")
    again, _ = split(find_layout(root + name).training_file(), labels=f"{root}/map.pbtxt")
    assert read_header(again.path(1))[:2] == (40, 30)


def test_a_changed_url_is_copied_again(bucket):
    system, root = bucket
    assert names(labels(find_layout(root).scoring_file())[0]) == ["lion"]
    system.pipe(f"{root}/map.pbtxt", b"item { id: 1 name: 'lynx' }")
    system.pipe(f"{root}/val", record(example(features(text=None))) * 3)
    store, _ = labels(find_layout(root).scoring_file())
    assert (len(store), names(store)) == (3, ["lynx"])


def test_url_faults(bucket, monkeypatch):
    system, root = bucket
    with pytest.raises(InputError, match="does not exist"):
        find_layout(f"{root}/test-*")
    with pytest.raises(InputError, match=r"none\.pbtxt does not exist"):
        labels(find_layout(root).scoring_file(), labels=f"{root}/none.pbtxt")
    with pytest.raises(InputError, match="no driver knows"):
        find_layout("unheard-of://a/b")

    def refuse(*arguments, **options):
        raise RuntimeError("403 Forbidden")

    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"403.*credentials"):
        patch.setattr(type(system), "info", refuse)
        find_layout(f"{root}/val")
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"install .*\[cloud\]"):
        patch.setitem(sys.modules, "fsspec", None)  # With no driver, nothing is contacted.
        find_layout("gs://bucket/a.record")
