import errno
import json
import shutil
from pkgutil import resolve_name

import numpy as np
import pytest
from coco_files import annotation, coco, image, picture, write
from PIL import Image, ImageOps

import steadydet
from steadydet import InputError
from steadydet.api import convert as module
from steadydet.cli.main import run
from steadydet.formats.writers.base import Writer

FORMATS = ("coco", "voc", "yolo", "tfrecord", "labelme", "labelstudio", "cvat")


def files(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("to", FORMATS)
def test_names_in_the_labels_never_lead_outside_the_folder(tmp_path, to):
    data = tmp_path / "a" / "in"
    names = ["../up.png", str(tmp_path / "far.png"), "x/same.png", "y/SAME.png", "y/classes.png"]
    data.mkdir(parents=True)
    for number, name in enumerate(names):
        picture(data / name, colour=(number, 0, 0))
    images = [image(number, name) for number, name in enumerate(names)]
    objects = [annotation(image_id=n, bbox=[n, 0, 5, 5]) for n in range(len(names))]
    labels = write(data / "a.json", coco(objects, images, [{"id": 1, "name": "../../cat"}]))
    before, out = files(tmp_path), tmp_path / "b" / "out"
    steadydet.convert(labels, out, to)
    assert files(tmp_path) - before == files(out)
    assert len({str(path).lower() for path in files(out)}) == len(files(out))
    pairs = [
        (own.getpixel((0, 0))[0], round(t["boxes"][0, 0])) for own, t in steadydet.Dataset(out)
    ]
    assert sorted(pairs) == [(n, n) for n in range(len(names))]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_copies_show_the_labels_frame_with_or_without_exif(tmp_path, suffix):
    stored = Image.new("RGB", (48, 32))
    stored.paste("white", (0, 0, 16, 8))
    images, expected = [], []
    (tmp_path / "in").mkdir()
    for orientation, upright in [*((n, True) for n in range(1, 9)), (6, False), (8, False)]:
        exif, file = Image.Exif(), tmp_path / "in" / f"{len(images)}.{suffix}"
        exif[274] = orientation
        stored.save(file, exif=exif, quality=95)
        with Image.open(file) as saved:
            expected.append(np.array(ImageOps.exif_transpose(saved) if upright else saved, int))
        images.append(image(len(images), file.name, *expected[-1].shape[1::-1]))
    write(tmp_path / "in" / "a.json", coco([], images))
    steadydet.convert(tmp_path / "in", tmp_path / "out", "coco")
    for number, pixels in enumerate(expected):
        (file,) = tmp_path.glob(f"out/train/{number}.*")
        with Image.open(file) as copy:
            assert copy.getexif().get(274, 1) == 1
            is_turned = suffix == "jpg" and 0 < number < 8
            assert np.abs(np.array(copy) - pixels).max() <= 6 * is_turned


def test_records_hold_only_what_tensorflow_decodes(tmp_path):
    picture(tmp_path / "in" / "1.tif", colour="red")
    write(tmp_path / "in" / "a.json", coco(images=[image(1, "1.tif")]))
    steadydet.convert(tmp_path / "in", tmp_path / "out", "tfrecord")
    assert b"\x89PNG" in (tmp_path / "out" / "train.record").read_bytes()
    assert steadydet.Dataset(tmp_path / "out")[0][0].getpixel((0, 0)) == (255, 0, 0)


def test_nothing_is_overwritten(shapes, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    for out, message in ((tmp_path, "nothing is overwritten"), (tmp_path / "mine.txt", "a folder")):
        with pytest.raises(InputError, match=message):
            steadydet.convert(shapes, out, "voc")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("to", FORMATS)
def test_a_conversion_that_stops_leaves_no_data_set(shapes, tmp_path, monkeypatch, to):
    out, killed = tmp_path / "out", tmp_path / "killed"

    def fill_the_disk(writer: Writer, splits):
        shutil.copytree(out, killed)  # What a kill at this moment would leave.
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(resolve_name(module.WRITERS[to]), "finish", fill_the_disk)
    with pytest.raises(InputError, match="No space left"):
        steadydet.convert(shapes, out, to)
    assert not out.exists() and files(killed)
    with pytest.raises(InputError):
        steadydet.check(killed)
    with pytest.raises(InputError, match="running or was stopped"):
        steadydet.convert(shapes, killed, to)


def test_labels_convert_with_no_images_but_not_with_some(tmp_path):
    labels = write(tmp_path / "in" / "a.json", coco(images=[image(1), image(2)]))
    for to in FORMATS:
        (said,) = (
            own["count"]
            for own in steadydet.convert(labels, tmp_path / to, to)["changes"]
            if "only the labels" in own["kind"]
        )
        found = steadydet.check(tmp_path / to)
        assert (said, found["images"], found["objects"]) == (2, 2, 1)
    with pytest.raises(InputError, match="do not give its size"):
        steadydet.convert(tmp_path / "yolo", tmp_path / "out", "coco")
    picture(tmp_path / "in" / "1.png")
    with pytest.raises(InputError, match=r"2\.png is missing"):
        steadydet.convert(labels, tmp_path / "out", "voc")
    assert not (tmp_path / "out").exists()


def test_the_command(shapes, tmp_path, capsys):
    assert run(["convert", str(shapes), str(tmp_path / "a"), "--to", "yolo"]) == 0
    assert "Wrote 19 images (train 14, val 5)" in capsys.readouterr().out
    assert run(["convert", str(shapes), str(tmp_path / "b"), "--to", "yollo", "--json"]) == 2
    assert "Did you mean yolo?" in json.loads(capsys.readouterr().out)["error"]


def test_crowds_can_be_kept_in_yolo(tmp_path):
    labels = write(tmp_path / "a.json", coco([annotation(iscrowd=1)]))
    result = steadydet.convert(labels, tmp_path / "out", "yolo", crowds_are_objects=True)
    assert result["objects"] == 1


@pytest.mark.parametrize(
    ("name", "split"),
    [("x/instances_val2017.json", "val"), ("Test/a.json", "test"), ("my-test/a.json", "train")],
)
def test_a_lone_file_keeps_the_split_that_its_name_tells(tmp_path, name, split):
    result = steadydet.convert(write(tmp_path / name, coco()), tmp_path / "out", "coco")
    assert list(result["splits"]) == [split]
