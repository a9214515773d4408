"""The writers for labelling tools: round trips, and what each tool expects of the files."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
from coco_files import annotation, bitmap_of, coco, encode, image, picture, write
from PIL import Image, ImageDraw, ImageFilter
from test_writers import changes, read, scene

import steadydet
from steadydet.core.geometry.masks import Polygons, Rle
from steadydet.formats.writers.outlines import one_ring

TOOLS = ("labelme", "labelstudio", "cvat")


def by_place(objects):
    """The scene has a cell of 16 pixels for each object."""
    return sorted(objects, key=lambda entry: ((entry[1][:2] + 0.01) // 16).tolist())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("to", TOOLS)
def test_a_round_trip_keeps_boxes_classes_and_masks(tmp_path, to, seed):
    rng = np.random.default_rng(seed)
    for number, split in enumerate(("train", "valid", "test")):
        scene(rng, tmp_path / "in" / split, 10 * number)
    result = steadydet.convert(tmp_path / "in", tmp_path / "out", to)
    before, after = read(tmp_path / "in"), read(tmp_path / "out")
    assert result["objects"] == sum(len(objects) for _, objects in before.values()) > 0
    assert after.keys() == before.keys()
    for key, (size, objects) in before.items():
        assert after[key][0] == size
        for ours, theirs in zip(by_place(objects), by_place(after[key][1]), strict=True):
            assert ours[0] == theirs[0] and (ours[2] is None) == (theirs[2] is None)
            # A polygon in several parts may become pixels, whose extent is whole.
            is_whole = ours[2] is None or not (ours[1] % 1).any()
            assert np.abs(ours[1] - theirs[1]).max() <= (2e-4 if is_whole else 1)
            assert to == "labelme" or np.array_equal(ours[2], theirs[2])
    assert steadydet.check(tmp_path / "out")["passed_over"] == []


def test_a_simplified_outline_has_few_points_and_stays_within_a_pixel():
    rng = np.random.default_rng(0)
    for _ in range(30):
        canvas, (x, y), (width, height) = Image.new("L", (120, 100)), *rng.integers(30, 50, (2, 2))
        ImageDraw.Draw(canvas).ellipse([x, y, x + width, y + height], 255)
        ImageDraw.Draw(canvas).ellipse([x + 10, y + 10, x + 20, y + 20], 0)
        mask = Rle(100, 120, encode(np.array(canvas) > 0)["counts"].encode())
        ring = one_ring(mask, 120, 100, tolerance=1)
        assert len(ring) < len(one_ring(mask, 120, 100)) / 2
        assert Polygons([ring.ravel()]).xywh() == mask.xywh()
        filled = bitmap_of(Polygons([ring.ravel()]).to_rle(100, 120))
        assert (np.array(canvas.filter(ImageFilter.MinFilter(3))) > 0)[~filled].sum() == 0
        assert (np.array(canvas.filter(ImageFilter.MaxFilter(3))) > 0)[filled].all()


@pytest.mark.parametrize("to", TOOLS)
def test_masks_that_fill_rows_or_are_one_pixel_come_back(tmp_path, to):
    bitmaps = np.zeros((4, 300, 400), bool)
    bitmaps[0], bitmaps[1, 5:9], bitmaps[2, -1, -1], bitmaps[3, 0, 0] = True, True, True, True
    objects = [annotation(bbox=None, segmentation=encode(bitmap)) for bitmap in bitmaps]
    picture(tmp_path / "in" / "a b.png", (400, 300))
    write(tmp_path / "in" / "a.json", coco(objects, [image(1, "a b.png", 400, 300)]))
    steadydet.convert(tmp_path / "in", tmp_path / "out", to)
    ((_, after),) = read(tmp_path / "out").values()
    assert np.array_equal([entry[2] for entry in after], bitmaps)


def test_the_files_say_what_each_tool_expects(tmp_path):
    bitmap = np.zeros((30, 40), bool)
    bitmap[3:5, 2:5], bitmap[4, 2] = True, False
    objects = [annotation(), annotation(bbox=[2, 3, 3, 2], segmentation=encode(bitmap))]
    picture(tmp_path / "in" / "1.png")
    write(tmp_path / "in" / "a.json", coco(objects, categories=[{"id": 1, "name": "<cat>"}]))
    for to in TOOLS:
        steadydet.convert(tmp_path / "in", tmp_path / to, to)

    shape = json.loads((tmp_path / "labelme/train/1.json").read_bytes())["shapes"][0]
    assert (shape["shape_type"], shape["points"]) == ("rectangle", [[2, 3], [12, 23]])

    box, mask = ElementTree.parse(tmp_path / "cvat/train/annotations.xml").find("image")
    assert [box.get(key) for key in ("label", "xtl", "ybr")] == ["<cat>", "2", "23"]
    assert [mask.get(key) for key in ("rle", "left", "width")] == ["0, 3, 1, 2", "2", "3"]

    (task,) = json.loads((tmp_path / "labelstudio/train/tasks.json").read_bytes())
    assert task["data"] == {"image": "/data/local-files/?d=train/images/1.png"}
    results = task["annotations"][0]["result"]
    assert [results[0]["value"][key] for key in ("x", "y", "width")] == pytest.approx([5, 10, 25])
    view = ElementTree.parse(tmp_path / "labelstudio/label_config.xml")
    for result in results:
        tool = view.find(f"*[@name='{result['from_name']}']")
        assert tool.tag.lower() == result["type"] and tool[0].get("value") == "<cat>"


def test_label_studio_gets_no_percentage_over_100(tmp_path):
    """Its validation refuses one, and 427 / (427 / 100) is a little more."""
    whole, corner = [0, 0, 427, 113], [[400, 100, 427, 100, 427, 113]]
    objects = [annotation(bbox=whole), annotation(bbox=None, segmentation=corner)]
    picture(tmp_path / "in" / "1.png", (427, 113))
    write(tmp_path / "in" / "a.json", coco(objects, [image(1, "1.png", 427, 113)]))
    steadydet.convert(tmp_path / "in", tmp_path / "out", "labelstudio")
    (task,) = json.loads((tmp_path / "out/train/tasks.json").read_bytes())
    box, polygon = (result["value"] for result in task["annotations"][0]["result"])
    assert [box["width"], box["height"]] == polygon["points"][2] == [100, 100]


@pytest.mark.parametrize("to", TOOLS)
def test_what_a_tool_cannot_hold_is_said(tmp_path, to):
    names = ["cat", "cat", "a\nb\x00", "\udc80", "__ignore__", "$image", "cow-1", "cow-2"]
    classes = [{"id": n, "name": name} for n, name in enumerate(names, 1)]
    square = [[2, 3, 6, 3, 6, 7, 2, 7]]
    objects = [annotation(category_id=n, segmentation=square) for n in [*range(1, 9), 7]]
    objects += [annotation(iscrowd=1), annotation(difficult=1)]
    picture(tmp_path / "in" / "1.png")
    write(tmp_path / "in" / "a.json", coco(objects, categories=classes))
    result = steadydet.convert(tmp_path / "in", tmp_path / "out", to)
    assert sorted(steadydet.check(tmp_path / "out")["classes"].values()) == [1] * 6 + [2, 2]
    for words in ("class names", "crowds are left", "difficult", "mask's extent"):
        assert any(words in kind for kind in changes(result)), words
