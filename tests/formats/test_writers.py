"""Round trips through every writer, on seeded scenes and on real data."""

import json
import os
import subprocess
from collections import Counter
from hashlib import sha256
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from coco_files import annotation, bitmap_of, coco, encode, image, picture, write
from PIL import Image
from pycocotools.coco import COCO

import steadydet
from steadydet.core.geometry.masks import Polygons, Rle
from steadydet.data.dataset import open_split
from steadydet.data.finding.choice import find_layout
from steadydet.data.options import DataOptions
from steadydet.formats.writers.file_names import FileNames
from steadydet.formats.writers.outlines import one_ring

TENSORFLOW = os.environ.get("STEADYDET_TEST_TENSORFLOW")
FORMATS = ("coco", "voc", "yolo", "tfrecord")
NAMES = ["cat", "no", "1", "a b", "q\"u\\o'te", "<&>", "a:b # c", "собака", "猫😀", "../up", "[x]"]


def read(data):
    """For each split and image stem: its size, and each object's name, box and bitmap."""
    found = {}
    for name, source in find_layout(data).splits().items():
        split = open_split(source, DataOptions())
        store = split.store
        for row in split.images:
            objects, (width, height) = store.objects(row, masks=True), split.size(row)
            masks = [own and bitmap_of(own.to_rle(height, width)) for own in objects.masks]
            names = [store.classes[label].name for label in objects.labels]
            stem = PureWindowsPath(store.image_name(row)).stem
            found[name, stem] = (width, height), list(zip(names, objects.xywh, masks, strict=True))
    return found


def changes(result):
    return {own["kind"]: own["count"] for own in result["changes"]}


def scene(rng, folder, first_id):
    """Objects lie in cells of their own, so that every format can hold them whole."""
    ids = rng.choice(200, len(NAMES), replace=False).tolist()
    images, objects = [], []
    for image_id in range(first_id, first_id + 4):
        (width, height), cells = rng.integers(48, 90, 2).tolist(), rng.permutation(9)
        images.append(image(image_id, None, width, height))
        picture(folder / f"{image_id}.png", (width, height))
        for cell in cells[: rng.integers(0, 9)]:
            corner, outline = np.array(divmod(cell, 3)) * 16, []
            box = [*(corner + rng.uniform(0, 7, 2)), *rng.uniform(1, 8, 2)]
            if (kind := rng.integers(3)) == 1:
                bitmap = np.zeros((height, width), bool)
                bitmap[corner[1] :, corner[0] :][:15, :15] = rng.random((15, 15)) < 0.6
                outline = encode(bitmap)
                box = Rle(height, width, outline["counts"].encode()).xywh()
            elif kind == 2:
                squares = np.array([[0, 0], [6, 0], [6, 6], [0, 6]]) + rng.integers(0, 9, (2, 1, 2))
                parts = (corner + squares + rng.integers(0, 4, (2, 4, 2)) / 4)[: rng.integers(1, 3)]
                outline = [part.ravel().tolist() for part in parts]
                box = Polygons(outline).xywh()
            links = {"image_id": image_id, "category_id": int(rng.choice(ids))}
            objects.append(annotation(bbox=list(map(float, box)), segmentation=outline, **links))
    classes = [{"id": key, "name": name} for key, name in zip(ids, NAMES, strict=True)]
    write(folder / "_annotations.coco.json", coco(objects, images, classes))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("to", FORMATS)
def test_a_round_trip_keeps_boxes_classes_and_masks(tmp_path, to, seed):
    rng = np.random.default_rng(seed)
    for number, split in enumerate(("train", "valid", "test")):
        scene(rng, tmp_path / "in" / split, 10 * number)
    result = steadydet.convert(tmp_path / "in", tmp_path / "out", to)
    steadydet.convert(tmp_path / "out", tmp_path / "back", "coco")
    before = read(tmp_path / "in")
    assert result["objects"] == sum(len(objects) for _, objects in before.values()) > 0
    for after in (read(tmp_path / "out"), read(tmp_path / "back")):
        assert after.keys() == before.keys()
        for key, (size, objects) in before.items():
            assert after[key][0] == size
            for (name, box, mask), theirs in zip(objects, after[key][1], strict=True):
                assert theirs[0] == name
                # In YOLO, parts that overlap are traced again, along the edges of pixels.
                slack = 1 if to == "yolo" and mask is not None else 2e-4
                assert np.abs(theirs[1] - box).max() <= slack
                assert np.array_equal(theirs[2], mask)
    assert steadydet.check(tmp_path / "out")["classes"].keys() == set(NAMES)


@pytest.mark.parametrize("to", FORMATS)
def test_hundreds_of_overlapping_masks_come_back(tmp_path, to):
    rng, objects = np.random.default_rng(0), []
    for _ in range(260):
        x, y = rng.integers(0, 20, 2).tolist()
        bitmap = np.pad(rng.random((10, 20)) < 0.9, ((y, 20 - y), (x, 20 - x)))
        objects.append(annotation(bbox=[x, y, 20, 10], segmentation=encode(bitmap)))
    picture(tmp_path / "in" / "train" / "1.png")
    write(tmp_path / "in" / "train" / "a.json", coco(objects))
    assert steadydet.convert(tmp_path / "in", tmp_path / "out", to)["masks"] == 260
    before, after = (read(tmp_path / own)["train", "1"][1] for own in ("in", "out"))
    assert np.array_equal([own[2] for own in before], [own[2] for own in after])


@pytest.mark.parametrize("count", [3, 300])
def test_vocs_class_picture_has_the_colours_of_its_label_map(tmp_path, count):
    bitmaps, ids = np.zeros((2, 30, 40), bool), (count, 2)
    bitmaps[0, 3:9, 2:8], bitmaps[1, 20:, 30:] = True, True
    objects = [
        annotation(category_id=key, bbox=None, segmentation=encode(bitmap))
        for key, bitmap in zip(ids, bitmaps, strict=True)
    ]
    classes = [{"id": key, "name": f"class {key}"} for key in range(1, count + 1)]
    picture(tmp_path / "in" / "1.png")
    write(tmp_path / "in" / "a.json", coco(objects, categories=classes))
    steadydet.convert(tmp_path / "in", out := tmp_path / "out", "voc")
    colours = dict(line.split(":")[:2] for line in (out / "labelmap.txt").read_text().splitlines())
    expected = np.zeros((30, 40, 3), np.uint8)
    for key, bitmap in zip(ids, bitmaps, strict=True):
        expected[bitmap] = list(map(int, colours[f"class {key}"].split(",")))
    with Image.open(out / "SegmentationClass/1.png") as by_class:
        assert np.array_equal(by_class.convert("RGB"), expected)
        assert count > 254 or by_class.getpixel((2, 3)) == count
    assert steadydet.check(out)["format"] == "voc"


def test_one_ring_fills_exactly_the_masks_pixels():
    rng = np.random.default_rng(0)
    for _ in range(300):
        height, width = rng.integers(1, 14, 2).tolist()
        bitmap = rng.random((height, width)) < rng.choice([0, 0.1, 0.5, 0.9, 1])
        ring = one_ring(Rle(height, width, encode(bitmap)["counts"].encode()), width, height)
        if not bitmap.any():
            assert ring is None
            continue
        assert np.array_equal(bitmap_of(Polygons([ring.ravel()]).to_rle(height, width)), bitmap)


def test_a_polygon_far_past_the_edge_keeps_its_pixels():
    mask = Polygons([[-30, 5, 20, -10, 55, 28]])
    ring = one_ring(mask, 40, 30)
    assert (ring == ring.clip(0, (40, 30))).all()
    assert Polygons([ring.ravel()]).to_rle(30, 40) == mask.to_rle(30, 40)


def test_pycocotools_reads_the_same_from_the_copy(real_data, tmp_path):
    folder = real_data("coco_val2017")
    assert steadydet.convert(folder / "instances.json", tmp_path, "coco")["changes"] == []
    (file,) = tmp_path.glob("*/*.json")
    ours, theirs = COCO(file), COCO(folder / "instances.json")
    assert len(ours.anns) == len(theirs.anns) and 0 not in ours.anns
    assert ours.cats == {key: {"id": key, "name": own["name"]} for key, own in theirs.cats.items()}
    for key, entry in theirs.imgs.items():
        assert ours.imgs[key].items() <= entry.items()
        name = entry["file_name"]
        assert (file.parent / name).read_bytes() == (folder / "images" / name).read_bytes()
        for one, other in zip(ours.imgToAnns[key], theirs.imgToAnns[key], strict=True):
            assert all(one[n] == other[n] for n in ("bbox", "area", "iscrowd", "category_id"))
            assert ours.annToRLE(one)["counts"] in (
                counts := theirs.annToRLE(other)["counts"],
                counts.decode(),
            )


def test_ids_that_are_text_become_numbers_that_pycocotools_can_look_up(tmp_path):
    objects = [annotation(image_id="img_b", category_id="c")]
    images = [image("img_a", "a.png"), image("img_b", "b.png")]
    labels = write(tmp_path / "a.json", coco(objects, images, [{"id": "c", "name": "cat"}]))
    result = steadydet.convert(labels, tmp_path / "out", "coco")
    copy = COCO(tmp_path / "out" / "train" / "_annotations.coco.json")
    (own,) = copy.loadAnns(copy.getAnnIds(2))
    assert copy.loadImgs(own["image_id"])[0]["file_name"] == "b.png"
    assert copy.loadCats(own["category_id"]) == [{"id": 1, "name": "cat"}]
    assert [count for kind, count in changes(result).items() if "from 1" in kind] == [1, 2]


@pytest.mark.parametrize("to", FORMATS)
def test_images_in_no_split_are_not_lost(tmp_path, to):
    for number, folder in enumerate(("train", "extra")):
        picture(tmp_path / "in" / folder / "1.png", colour=(number * 200, 0, 0))
        write(tmp_path / "in" / folder / "a.json", coco())
    result = steadydet.convert(tmp_path / "in", tmp_path / "out", to)
    assert list(result["splits"]) == ["train", "other"]
    if to == "yolo":
        assert any("ignored by trainers" in kind for kind in changes(result))
        assert (tmp_path / "out/other/labels/1.txt").read_text()
    else:
        assert steadydet.check(tmp_path / "out")["objects"] == 2


@pytest.mark.skipif(not TENSORFLOW, reason="STEADYDET_TEST_TENSORFLOW names no Python that has it")
def test_tensorflow_reads_the_same_from_the_records(shapes, tmp_path):
    steadydet.convert(shapes, tmp_path, "tfrecord")
    record, oracle = tmp_path / "train.record", Path(__file__).with_name("tensorflow_oracle.py")
    found = json.loads(subprocess.check_output([TENSORFLOW, oracle, tmp_path, record]))
    source = COCO(shapes / "train" / "_annotations.coco.json")
    for theirs, (key, entry) in zip(found[str(record)], source.imgs.items(), strict=True):
        objects, file = source.imgToAnns[key], shapes / "train" / entry["file_name"]
        assert theirs["image"] == sha256(file.read_bytes()).hexdigest()
        assert theirs["ids"] == [own["category_id"] for own in objects]
        bitmaps = (source.annToMask(own).astype(bool).tobytes() for own in objects)
        assert theirs["masks"] == [sha256(bitmap).hexdigest() for bitmap in bitmaps]
        for (x0, y0, x1, y1), own in zip(theirs["xyxy"], objects, strict=True):
            assert [x0, y0, x1 - x0, y1 - y0] == pytest.approx(own["bbox"], abs=1e-3)


def test_png_masks_of_real_records_come_back_through_yolo(real_data, tmp_path):
    steadydet.convert(real_data("tfod_masks"), tmp_path, "yolo")
    before, after = read(real_data("tfod_masks")), read(tmp_path)
    assert len(before) == 32
    for key, (_, objects) in before.items():
        for one, other in zip(objects, after[key][1], strict=True):
            assert one[0] == other[0] and np.array_equal(one[2], other[2])


def test_the_files_say_what_each_formats_own_tools_expect(tmp_path):
    picture(tmp_path / "in" / "1.png")
    classes = [{"id": 5, "name": "no"}, {"id": 7, "name": "猫😀\"'"}]
    labels = coco([annotation(category_id=7, difficult=1)], categories=classes)
    write(tmp_path / "in" / "a.json", labels)
    for to in FORMATS:
        steadydet.convert(tmp_path / "in", tmp_path / to, to)
    assert (
        tmp_path / "yolo/train/labels/1.txt"
    ).read_text() == "1 0.175 0.43333333 0.25 0.66666667\n"
    assert yaml.safe_load((tmp_path / "yolo/data.yaml").read_bytes()) == {
        "train": "train/images",
        "nc": 2,
        "names": {0: "no", 1: "猫😀\"'"},
    }
    entry = ElementTree.parse(tmp_path / "voc/Annotations/1.xml").find("object")
    sides = {side.tag: int(side.text) for side in entry.find("bndbox")}
    assert sides == {"xmin": 2, "ymin": 3, "xmax": 12, "ymax": 23}
    assert entry.findtext("difficult") == "1"
    assert "id: 7" in (tmp_path / "tfrecord/label_map.pbtxt").read_text("utf-8")
    written = json.loads((tmp_path / "coco/train/_annotations.coco.json").read_bytes())
    assert written["annotations"] == [labels["annotations"][0] | {"segmentation": []}]


@pytest.mark.parametrize(
    ("to", "objects", "said"),
    [
        ("coco", 7, []),
        ("voc", 7, ["crowds become", "<polygon>", "ids are not kept"]),
        (
            "yolo",
            4,
            ["crowds are left", "inverted", "nothing inside", "clipped", "difficult", "mix boxes"],
        ),
        ("tfrecord", 5, ["inverted", "nothing inside", "clipped", "empty entry", "from 1"]),
    ],
)
def test_what_a_format_cannot_hold_is_said(tmp_path, to, objects, said):
    listed = [
        {"iscrowd": 1},
        {"difficult": 1},
        {"bbox": [9, 9, -4, 4]},
        {"bbox": [50, 9, 4, 4]},
        {"bbox": [35, 9, 9, 4]},
        {"segmentation": [[2, 3, 12, 3, 12, 23]]},
        {"segmentation": [[2, 3, 12, 3, 12, 23, 2, 23]]},
        {"bbox": None},
    ]
    entries = [annotation(category_id=0, **own) for own in listed]
    picture(tmp_path / "in" / "1.png")
    write(tmp_path / "in" / "a.json", coco(entries, categories=[{"id": 0, "name": "cat"}]))
    result = steadydet.convert(tmp_path / "in", tmp_path / "out", to)
    assert result["objects"] == steadydet.check(tmp_path / "out")["objects"] == objects
    for words in [*said, "cannot be read"]:
        counts = [count for kind, count in changes(result).items() if words in kind]
        assert counts == [3 if words == "empty entry" else 1], words


@pytest.mark.parametrize("to", FORMATS[1:])
def test_classes_of_one_name_stay_apart(tmp_path, to):
    names = ["cat", "cat", "cat-2", "a\nb\x00", "", "\udc80", "background", "#1"]
    classes = [{"id": n, "name": name} for n, name in enumerate(names, 1)]
    objects = [annotation(category_id=n) for n in range(1, len(names) + 1) for _ in range(n)]
    picture(tmp_path / "in" / "1.png")
    write(tmp_path / "in" / "a.json", coco(objects, categories=classes))
    result = steadydet.convert(tmp_path / "in", tmp_path / "out", to)
    counts = steadydet.check(tmp_path / "out")["classes"]
    assert Counter(counts.values()) == Counter(range(1, len(names) + 1))
    assert (counts["cat"], counts["cat-2"]) == (1, 3)
    assert any("class names" in kind for kind in changes(result))


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        (["../../a.png", "/etc/b.png", "C:\\x\\c.JPG"], ["a.png", "b.png", "c.JPG"]),
        (["a.jpg", "A.jpg", "a.png", "a-2.jpg"], ["a.jpg", "A-2.jpg", "a-3.png", "a-2-2.jpg"]),
        (["é.jpg", "e\u0301.jpg"], ["é.jpg", "e\u0301-2.jpg"]),
        (["NUL.jpg", "com1.x.png", "aux .png"], ["_NUL.jpg", "_com1.x.png", "_aux.png"]),
        (["..", "", ".h.png", "a. "], ["image.jpg", "image-2.jpg", "h.png", "a.jpg"]),
        (["C:a.png", "a\n*\udc80.png"], ["C_a.png", "a___.png"]),
        (["a.jpg.png", "b.xml"], ["a_jpg.png", "b_xml.jpg"]),
        (["classes.png", "data.yaml"], ["classes-2.png", "data.yaml.jpg"]),
        (["猫" * 200 + ".png"] * 2, ["猫" * 60 + ".png", "猫" * 60 + "-2.png"]),
    ],
)
def test_file_names_are_safe_and_distinct(wanted, expected):
    names = FileNames()
    assert [names.claim(name, ".jpg") for name in wanted] == expected
