"""`predict --to`, and `convert` on a folder of predictions."""

import errno
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as mask_api

import steadydet
from steadydet import InputError
from steadydet.cli.main import run as command
from steadydet.formats.writers.coco import CocoWriter

OPTIONS = {"device": "cpu", "precision": "fp32", "threshold": 0.2}


@pytest.fixture(scope="module")
def photos(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number in range(1, 4):
        shutil.copy(shapes / f"train/{number:04}.jpg", folder)
    exif = Image.Exif()
    exif[0x0112] = 6
    with Image.open(shapes / "train/0004.jpg") as upright:
        turned = upright.resize((96, 80)).transpose(Image.Transpose.ROTATE_90)
    turned.save(folder / "0004.jpg", exif=exif, quality=95)
    (folder / "0005.jpg").write_text("no image")
    return folder


@pytest.fixture(scope="module")
def predictions(trained, photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("predicted")
    steadydet.predict(trained, photos, out=out, **OPTIONS)
    return out


def labels_of(data):
    """For each image, its size and its sorted (class, x0, y0, x1, y1)."""
    dataset = steadydet.Dataset(data)
    return [
        (
            picture.size,
            sorted(
                (dataset.classes[label].name, *box.round(2).tolist())
                for label, box in zip(target["labels"], target["boxes"], strict=True)
            ),
        )
        for picture, target in dataset
    ]


@pytest.mark.parametrize("to", ["coco", "voc", "yolo", "labelme", "labelstudio", "cvat"])
def test_predictions_read_back_in_every_format(predictions, tmp_path, capsys, to):
    result = steadydet.convert(predictions, tmp_path, to)
    assert "images that got no result are left out (1: " in capsys.readouterr().err
    detections = json.loads((predictions / "detections.json").read_bytes())
    assert (result["images"], result["objects"]) == (4, len(detections)) and len(detections) > 4
    after = labels_of(tmp_path)
    assert [size for size, _ in after] == [(80, 80)] * 3 + [(96, 80)]
    for found in detections:
        x, y, width, height = found["bbox"]
        if to not in ("coco", "voc") and mask_api.area(found["segmentation"]):  # One shape each.
            x, y, width, height = mask_api.toBbox(found["segmentation"])
        name = ("disc", "square", "triangle")[found["category_id"] - 1]
        boxes = [box for label, *box in after[found["image_id"] - 1][1] if label == name]
        assert np.abs(np.array(boxes) - [x, y, x + width, y + height]).max(axis=1).min() < 0.01


def test_the_command_writes_only_a_data_set(trained, photos, predictions, tmp_path, capsys):
    options = [f"--{key}={value}" for key, value in OPTIONS.items()]
    out = tmp_path / "out"
    arguments = ["predict", str(trained), str(photos), "--to=cvat", f"--out={out}", *options]
    assert command(arguments) == 0
    assert re.search(r"Wrote 4 images.* as cvat: .*Correct them", capsys.readouterr().out, re.S)
    steadydet.convert(predictions, tmp_path / "converted", "cvat")
    assert labels_of(out) == labels_of(tmp_path / "converted")
    assert steadydet.check(out)["passed_over"] == []
    assert command(arguments) == 2 and "nothing is overwritten" in capsys.readouterr().err


def test_detections_outlive_a_failure_to_write_them(trained, photos, tmp_path, monkeypatch, capsys):
    def fill_the_disk(writer, splits):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space left"):
        patch.setattr(CocoWriter, "finish", fill_the_disk)
        steadydet.predict(trained, photos, to="coco", out=tmp_path / "out", **OPTIONS)
    folder, out = re.search(r'convert "(.*)" "(.*)" --to coco', capsys.readouterr().err).groups()
    assert steadydet.convert(folder, out, "coco")["images"] == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "cocoa"}, "Did you mean coco"),
        ({"overwrite": True}, "may hold corrections"),
        ({"images": np.zeros((8, 8, 3), np.uint8)}, "copies image files"),
    ],
)
def test_mistakes_are_refused_before_the_model_is_read(photos, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        steadydet.predict("absent", **{"images": photos, "to": "coco", "out": tmp_path} | options)


def test_moved_images_are_asked_for(trained, photos, tmp_path):
    first = shutil.copytree(photos, tmp_path / "first")
    steadydet.predict(trained, first / "0001.jpg", out=tmp_path / "found", **OPTIONS)
    first.rename(tmp_path / "second")
    with pytest.raises(InputError, match=r"0001\.jpg is missing"):
        steadydet.convert(tmp_path / "found", tmp_path / "out", "voc")
    steadydet.convert(tmp_path / "found", tmp_path / "out", "voc", images=tmp_path / "second")
    assert (tmp_path / "out/JPEGImages/0001.jpg").exists()
