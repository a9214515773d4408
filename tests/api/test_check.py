import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from coco_files import annotation, coco, encode, image, picture, write
from PIL import Image
from tf_records import features, write_records

import steadydet
from steadydet import InputError
from steadydet.cli.main import run

BCCD = {"RBC": 4155, "WBC": 372, "Platelets": 361}
ANKI = {"car-red": 19, "car-blue": 17, "phone": 16}
CVAT = "cvat_format coco_format_v1 pascalvoc_format imagenet_format yolo_format tfrecord_format"


@pytest.mark.parametrize(
    ("data", "kind", "images", "objects", "masks", "classes"),
    [
        ("bccd", "voc", 364, 4888, 0, BCCD),
        ("coco_val2017", "coco", 206, 1786, 1786, 80),
        ("eval_cases", "coco", 100, 839, 839, 80),
        ("raccoon", "voc", 200, 217, 0, 1),
        ("raccoon/data/test.record", "tfrecord", 40, 44, 0, 1),
        ("roboflow_seg", "coco", 156, 5337, 5337, 10),
        ("roboflow_tfrecord", "tfrecord", 300, 300, 0, {"cube": 300}),
        ("roboflow_yolo", "yolo", 87, 8802, 0, 1),
        ("tfod_masks", "tfrecord", 32, 49, 49, {"speaker076": 24, "cup026": 25}),
        ("tfod_records/anki_cars", "tfrecord", 36, 52, 0, ANKI),
        ("tfod_records/hyphal_tips", "tfrecord", 251, 1075, 0, 1),
        ("tfod_records/wind_turbine", "tfrecord", 80, 82, 0, {"wind turbine": 82}),
        ("yolo_seg", "yolo", 58, 1368, 1338, 1),
        *((f"cvat_voc100/{own}", None, 100, 273, 0, 20) for own in CVAT.split()),
    ],
)
def test_real_sets_give_their_published_counts(
    real_data, data, kind, images, objects, masks, classes
):
    result = steadydet.check(real_data(data))
    assert (result["images"], result["objects"], result["masks"]) == (images, objects, masks)
    assert kind in (None, result["format"])
    assert classes in (result["classes"], len(result["classes"]))
    assert sum(result["classes"].values()) == objects


def photo(path, seed, size=(160, 120), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    cells = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC).save(path, **options)
    return path


def places(result, words):
    return [own["place"] for own in result["problems"] if words in own["kind"]]


def test_each_faulty_label_is_named_and_still_counted(tmp_path):
    empty = encode(np.zeros((30, 40)))
    faults = [
        ("no width or height", {"bbox": [5, 5, 0, 4]}),
        ("inverted", {"bbox": [9, 9, -4, 4]}),
        ("mostly outside", {"bbox": [50, 9, 4, 4]}),
        ("past the image's edge", {"bbox": [35, 9, 9, 4]}),
        ("look normalised", {"bbox": [0.1, 0.2, 0.3, 0.4]}),
        ("no usable box or mask", {"bbox": None}),
        ("under 3 points", {"bbox": [1, 1, 9, 9], "segmentation": [[1, 1, 9, 9]]}),
        ("flat or crossed", {"bbox": [2, 2, 8, 8], "segmentation": [[2, 2, 10, 10, 10, 2, 2, 10]]}),
        ("do not match their box", {"bbox": [9, 9, 9, 9], "segmentation": [[0, 0, 1, 0, 1, 1]]}),
        ("no pixels", {"bbox": [3, 3, 9, 9], "segmentation": empty}),
        ("duplicate objects", {}),
    ]
    sound = annotation(segmentation=[[2, 3, 12, 3, 12, 23]])
    picture(tmp_path / "1.png")
    file = write(tmp_path / "a.json", coco([sound, *(annotation(**own) for _, own in faults)]))
    result = steadydet.check(file)
    for position, (words, _) in enumerate(faults, 1):
        assert places(result, words) == [f"annotations[{position}]"], words
    assert [own["file"] for own in result["problems"]] == [str(file)] * len(faults)
    assert result["classes"] == {"cat": 12} and result["sheet"]


def test_each_faulty_image_is_named(tmp_path):
    names = ["good.jpg", "gone.jpg", "text.jpg", "cut.jpg", "cut.png", "small.jpg", "twin.jpg"]
    for seed, name in enumerate(names):
        file = photo(tmp_path / name, seed, (80, 60) if "small" in name else (160, 120))
        if "cut" in name:
            file.write_bytes(file.read_bytes()[:-200])
    (tmp_path / "gone.jpg").unlink()
    (tmp_path / "text.jpg").write_text("Not found")
    shutil.copy(tmp_path / "good.jpg", tmp_path / "twin.jpg")
    images = [image(n, name, 160, 120) for n, name in enumerate(names)]
    result = steadydet.check(write(tmp_path / "a.json", coco(images=images)))
    expected = {"missing": [1], "corrupt": [2, 3, 4], "not the size": [5], "duplicate images": [6]}
    for words, rows in expected.items():
        for row, place in zip(rows, places(result, words), strict=True):
            assert f"images[{row}]" in place and names[row] in place
    assert (result["images"], len(result["problems"])) == (7, 6)


def test_an_image_in_two_splits_is_found_by_its_content(tmp_path):
    train, valid = tmp_path / "train", tmp_path / "valid"
    for seed in range(5):
        photo(train / f"{seed}.png", seed)
    photo(valid / "copy.png", 0)
    photo(valid / "saved.jpg", 1, quality=85)
    photo(valid / "larger.jpg", 2, (640, 480))
    photo(valid / "3.png", 99)  # Only the name is the same.
    with Image.open(train / "4.png") as later:  # The same scene, with something new in it.
        later.paste("white", (70, 50, 74, 54))
        later.save(valid / "later.png")
    for folder in (train, valid):
        sized = [(file.name, *Image.open(file).size) for file in sorted(folder.iterdir())]
        images = [image(n, *own) for n, own in enumerate(sized)]
        write(folder / "_annotations.coco.json", coco(images=images))
    result = steadydet.check(tmp_path)
    assert [(own["split"], own["place"].partition(": ")[2]) for own in result["problems"]] == [
        ("val", f"{valid / ours} and {train / theirs}")
        for ours, theirs in (("copy.png", "0.png"), ("larger.jpg", "2.png"), ("saved.jpg", "1.png"))
    ]


def test_classes_are_joined_by_name_and_doubtful_ones_named(tmp_path):
    for split, names in (("train", ["cat", "dog"]), ("valid", ["dog", "Cat"])):
        classes = [{"id": n, "name": name} for n, name in enumerate(names, 1)]
        objects = [annotation(category_id=n) for n in (1, 2)]
        write(tmp_path / split / "_annotations.coco.json", coco(objects, categories=classes))
    result = steadydet.check(tmp_path)
    assert result["classes"] == {"cat": 1, "dog": 2, "Cat": 1}
    assert places(result, "only in case") == ["'cat' and 'Cat'"]
    assert places(result, "cannot be learned") == ["class 'Cat'"]
    assert len(places(result, "missing")) == 2 and result["sheet"] is None


@pytest.mark.parametrize(
    ("options", "bands", "median"),
    [
        ({"size": 100}, (2, 1, 0, 0), 4),
        ({"size": "500,1000"}, (0, 1, 1, 1), 40),
        ({"model": "ssd-vgg16"}, (1, 1, 1, 0), 16),
    ],
)
def test_sizes_are_those_at_the_training_resolution(tmp_path, options, bands, median):
    objects = [annotation(image_id=2, bbox=[0, 0, side, side]) for side in (10, 40, 200)]
    labels = coco(objects, [image(1), image(2, "b.png", 1000, 500)])
    result = steadydet.check(write(tmp_path / "a.json", labels), **options)
    sizes = result["object_sizes"]
    assert tuple(sizes[band] for band in ("tiny", "small", "medium", "large")) == bands
    assert sizes["median"] == median
    assert result["most_crowded"] == {"split": "all", "image": "b.png", "objects": 3}


@pytest.mark.parametrize("name", ["sheet.png", "sheet.jpg"])
def test_the_sheet_shows_a_mask_where_it_is_and_replaces_only_a_sheet(tmp_path, name):
    own = picture(tmp_path / "1.jpg", (420, 420), "black")
    outline = [[200, 200, 400, 200, 400, 400]]
    objects = [annotation(bbox=[200, 200, 200, 200], segmentation=outline)]
    labels = write(tmp_path / "a.json", coco(objects, [image(1, "1.jpg", 420, 420)]))
    for _ in range(2):
        steadydet.check(labels, sheet=tmp_path / name)
    with Image.open(tmp_path / name) as sheet:
        assert sheet.getpixel((370, 270))[0] > 60 > sheet.getpixel((250, 390))[0]
    with pytest.raises(InputError, match="is no contact sheet"):
        steadydet.check(labels, sheet=own)


def test_the_command_shows_names_as_text(tmp_path, capsys):
    classes = [{"id": 1, "name": "\x1b[2Jcat\n\udc80"}]
    picture(tmp_path / "1.png")
    labels = coco(images=[image(1), image(2, "\x1b[1m\n.png")], categories=classes)
    file = str(write(tmp_path / "a.json", labels))
    assert run(["check", file]) == 0
    shown = capsys.readouterr()
    assert "Missing images stop training (1)" in shown.out and "missing images" not in shown.err
    assert "\\x1b[2Jcat\\n" in shown.out and "\x1b" not in shown.out + shown.err
    assert run(["check", file, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["objects"] == 1
    assert run(["check", file, "--size", "big"]) == 2


def test_a_clean_set_has_no_problems_and_needs_no_torch(shapes, tmp_path):
    code = """import sys, steadydet
assert steadydet.check(sys.argv[1])["problems"] == []
steadydet.convert(sys.argv[1], sys.argv[2], "tfrecord")
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code, shapes, tmp_path], check=True)


@pytest.mark.parametrize("size", [{}, {"width": None, "height": None}])
def test_a_corrupt_image_in_a_record_is_listed_and_stops_the_other_commands(tmp_path, size):
    broken = features(image={"encoded": b"text", "filename": "b.jpg"} | size)
    file = write_records(tmp_path / "a.record", [features(image={"filename": "a.jpg"}), broken])
    result = steadydet.check(file)
    (place,) = places(result, "corrupt")
    assert "record 1 (b.jpg)" in place and (result["images"], result["objects"]) == (2, 2)
    with pytest.raises(InputError, match=r"record 1 \(b.jpg\): cannot read its image"):
        steadydet.convert(file, tmp_path / "out", "coco")
