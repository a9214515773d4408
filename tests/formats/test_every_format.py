"""Each format gives the same scene, however its files are saved, and its own details rightly."""

import random

import label_writers as writers
import numpy as np
import pytest
from coco_files import annotation, bitmap_of, coco, image
from label_files import CORNER, contents, drawn, labelme, read, studio_task, tree, voc, voc_object
from PIL import Image
from tf_records import encoded

import steadydet
from steadydet.data.finding.choice import find_layout
from steadydet.formats.table import FORMATS

SCENE = writers.scene(random.Random(0), ["a", "b c", "d.1"])
TEXT_FORMATS = [
    "dota",
    "kitti",
    "visdrone",
    "keras-yolo",
    "makesense",
    "automl",
    "openimages",
    "createml",
    "vott",
    "supervisely",
]
SAVED_AS = {
    "Windows": lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "empty rows": lambda text: ("\n" + text.replace("\n", " \n\n")).encode(),
}


def found(data, **options):
    store = read(data, images_too=True, **options)[0].store
    return {name.removesuffix(".jpg"): sorted(objects) for name, objects in contents(store).items()}


def expected(name):
    return {
        stem: sorted((writers.ONLY_CLASS.get(name, c), *box) for c, *box in objects)
        for stem, objects in SCENE.items()
    }


def problems(data, **options):
    return " ".join(read(data, images_too=True, **options)[1].split())


def test_every_format_has_a_writer_here():
    assert set(writers.WRITERS) == set(FORMATS) - {"labelme-instances"}


@pytest.mark.parametrize("name", writers.WRITERS)
def test_a_scene_is_read_whole_and_nothing_is_passed_over(name, tmp_path):
    data = writers.write(name, tmp_path / "set", SCENE)
    assert found(data) == expected(name)
    result = steadydet.check(data)
    assert (result["format"], result["passed_over"], result["problems"]) == (name, [], [])


@pytest.mark.parametrize("saving", SAVED_AS)
@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_text_as_people_save_it(name, saving, tmp_path):
    data = writers.write(name, tmp_path / "set", SCENE)
    for file in [file for file in data.rglob("*.*") if file.suffix != ".jpg"]:
        file.write_bytes(SAVED_AS[saving](file.read_text()))
        file.rename(file.with_suffix(file.suffix.upper()))
    assert found(data) == expected(name)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        (name, ",", new)
        for name in ("makesense", "automl", "openimages", "visdrone")
        for new in (";", "\t", ", ")
    ]
    + [
        ("dota", " ", "\t"),
        ("kitti", " ", "  "),
        ("visdrone", "\n", ",\n"),
        ("automl", "TRAIN,", ""),
        ("automl", "TRAIN", "training"),
    ],
)
def test_other_separators_and_spellings(name, old, new, tmp_path):
    data = writers.write(name, tmp_path / "set", SCENE)
    for file in (*data.rglob("*.csv"), *data.rglob("*.txt")):
        file.write_text(file.read_text().replace(old, new))
    assert found(data) == expected(name)


@pytest.mark.parametrize(
    ("files", "objects", "said"),
    [
        (
            {"a.txt": "20 5 30 15 20 25 10 15 small vehicle 1"},
            [("small vehicle", 10, 5, 20, 20)],
            "rotated",
        ),
        (
            {"a.txt": "traffic light -1 -1 -1 2 3 12 23 -1 -1 -1 -1 -1 -1 -1 1.0"},
            [("traffic light", 2, 3, 10, 20)],
            "",
        ),
        (
            {"a.txt": "DontCare -1 -1 -10 2 3 12 23 -1 -1 -1 -1000 -1000 -1000 -10"},
            [("DontCare", 2, 3, 10, 20)],
            "as crowds",
        ),
        ({"a.txt": "2,3,10,20,0,0,0,0"}, [("ignored region", 2, 3, 10, 20)], "as crowds"),
        ({"b.csv": "cat,2,3,10,20,a.jpg,40,30"}, [("cat", 2, 3, 10, 20)], ""),
        ({"b.csv": "a.jpg,cat,.25,.1,.5,.1,.5,.5,.25,.5,"}, [("cat", 10, 3, 10, 12)], ""),
        (
            {
                "b.json": [
                    {
                        "imagefilename": "a.jpg",
                        "annotation": [
                            {
                                "label": "cat",
                                "coordinates": {"x": 7, "y": 13, "width": 10, "height": 20},
                            }
                        ],
                    }
                ]
            },
            [("cat", 2, 3, 10, 20)],
            "",
        ),
        (
            {
                "b.json": {
                    "frames": {
                        "a.jpg": [
                            {
                                "x1": 1,
                                "y1": 1,
                                "x2": 6,
                                "y2": 9,
                                "width": 20,
                                "height": 15,
                                "tags": ["cat"],
                                "box": {"x1": 2, "y1": 3, "x2": 12, "y2": 23},
                            }
                        ]
                    }
                }
            },
            [("cat", 2, 3, 10, 20)],
            "",
        ),
        (
            {
                "b.json": coco(
                    [annotation(bbox=[10, 10, 20, 4], attributes={"rotation": 90.0})],
                    [image(name="a.jpg")],
                )
            },
            [("cat", 18, 2, 4, 20)],
            "rotated",
        ),
        (
            {
                "a.xml": voc(
                    "<object><name>cat</name><robndbox><cx>20</cx><cy>12</cy>"
                    "<w>20</w><h>4</h><angle>1.5707963</angle></robndbox></object>"
                )
            },
            [("cat", 18, 2, 4, 20)],
            "rotated",
        ),
        (
            {
                "a.xml": voc(
                    "<object><name>cat</name><bndbox>"
                    + "".join(
                        f"<x{n}>{x}</x{n}><y{n}>{y}</y{n}>"
                        for n, (x, y) in enumerate([(20, 5), (30, 15), (20, 25), (10, 15)])
                    )
                    + "</bndbox></object>"
                )
            },
            [("cat", 10, 5, 20, 20)],
            "rotated",
        ),
        ({"a.txt": "0 .5 .1 .75 .5 .5 .9 .25 .5"}, [("0", 10, 3, 20, 24)], "OBB"),
        (
            {"a.txt": "0 .5 .5 .5 .8 .3 .2 .7 .8", "data.yaml": "names: [cat]\nflip_idx: [1, 0]"},
            [("cat", 10, 3, 20, 24)],
            "keypoints",
        ),
        (
            {"a.txt": "0 .8 .8 .1 .2 .78 .75 .82 .85 .8 .8\n" * 2},
            [("0", 30, 21, 4, 6)] * 2,
            "keypoints",
        ),
        ({"a.txt": "0 .5 .5 .5 .8 .3 .2 1 .7 .8 1"}, [("0", 10, 3, 20, 24)], "keypoints"),
        ({"a.txt": "0 .5 .5 .55 .5 .6 .55 .5 .6 .45 .55\n" * 2}, [("0", 18, 15, 6, 3)] * 2, ""),
        (
            {
                "b.json": [
                    studio_task(
                        {"x": 5, "y": 10, "width": 25, "height": 50, "labels": ["cat"]},
                        image="/data/local-files/?d=old%5Ca.jpg",
                    )
                ]
            },
            [("cat", 2, 3, 10, 15)],
            "",
        ),
    ],
)
def test_geometry_is_read_as_its_exporter_meant(files, objects, said, tmp_path):
    data = tree(tmp_path, files | {"a.jpg": None})
    assert list(found(data).values()) == [objects]
    assert said in problems(data)


def masks_of(data, **options):
    store = read(data, images_too=True, **options)[0].store
    objects = store.objects(0, masks=True)
    return [
        (store.classes[label].name, bitmap_of(mask.to_rle(30, 40)))
        for label, mask in zip(objects.labels, objects.masks, strict=True)
    ]


SHAPE = np.zeros((30, 40), np.uint8)
SHAPE[7:9, 5:8] = CORNER
IN_COLOUR = encoded(SHAPE[..., None] * np.array([128, 0, 0], np.uint8))


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"x/images/x.png": None, "x/masks/0f3a.png": encoded(SHAPE * 255)}, "object"),
        ({"images/a.jpg": None, "masks/a/1.png": encoded(SHAPE * 255)}, "object"),
        (
            {
                "shapes/10.jpg": None,
                "shapes/100.jpg": None,
                "annotations/100_red_fox_0.png": encoded(SHAPE * 255),
            },
            "red_fox",
        ),
        ({"a.jpg": None, "a_mask.png": IN_COLOUR}, "object"),
        ({"imgs/a.jpg": None, "gt/a.png": encoded(SHAPE.astype(np.uint16) * 300)}, "object"),
        (
            {
                "a.jpg": None,
                "b.json": [
                    studio_task(
                        {"rle": writers.brush_code(SHAPE * 255), "brushlabels": ["cat"]},
                        image="a.jpg",
                    )
                ],
            },
            "cat",
        ),
        (
            {
                "img/a.jpg": None,
                "ann/a.json": {
                    "size": {"width": 40, "height": 30},
                    "objects": [
                        {"classTitle": "cat", "bitmap": writers.supervisely_bitmap(CORNER, [5, 7])}
                    ],
                },
            },
            "cat",
        ),
        (
            {
                "JPEGImages/a.jpg": None,
                "SegmentationObject/a.png": encoded(SHAPE * 3),
                "SegmentationClass/a.png": encoded(SHAPE * 2),
                "class_names.txt": "_background_\ndog\ncat",
            },
            "cat",
        ),
        (
            {
                "JPEGImages/a.jpg": None,
                "SegmentationObject/a.png": IN_COLOUR,
                "Annotations/a.xml": voc(voc_object(corners=(5, 7, 8, 9))),
            },
            "cat",
        ),
    ],
)
def test_masks_keep_every_pixel(files, name, tmp_path):
    ((found_name, bitmap),) = masks_of(tree(tmp_path / "set", files))
    assert found_name == name and np.array_equal(bitmap, SHAPE)


def test_a_supervisely_polygon_keeps_its_hole(tmp_path):
    outline = {
        "exterior": [[0, 0], [20, 0], [20, 20], [0, 20]],
        "interior": [[[5, 5], [9, 5], [9, 9], [5, 9]]],
    }
    labels = {
        "size": {"width": 40, "height": 30},
        "objects": [{"classTitle": "cat", "geometryType": "polygon", "points": outline}],
    }
    ((_, bitmap),) = masks_of(tree(tmp_path, {"img/a.jpg": None, "ann/a.jpg.json": labels}))
    assert bitmap.sum() == 400 - 16 and not bitmap[5:9, 5:9].any()


def test_a_mask_of_classes_is_not_taken_for_instances_in_silence(tmp_path):
    two_blobs = writers.painted([("", 1, 1, 5, 5), ("", 20, 1, 5, 5)], [255, 255])
    assert "separate pieces" in problems(
        tree(tmp_path, {"images/a.jpg": None, "masks/a.png": encoded(two_blobs)})
    )


def test_labelmes_numbered_instances(tmp_path):
    def shapes(*names):
        return labelme(
            *(
                drawn("polygon", [[x, 0], [x + 4, 0], [x, 4]], name)
                for x, name in zip((0, 10, 20), names, strict=False)
            )
        )

    data = tree(tmp_path / "cows", {"a.jpg": None, "a.json": shapes("cow-1", "cow-1", "cow-2")})
    assert found(data)["a"] == [("cow-1", 0, 0, 14, 4), ("cow-2", 20, 0, 4, 4)]
    assert "--format labelme-instances" in problems(data)
    assert steadydet.check(data, format="labelme-instances")["classes"] == {"cow": 2}
    data = tree(tmp_path / "viruses", {"a.jpg": None, "a.json": shapes("covid-19", "covid-19")})
    assert len(found(data)["a"]) == 2


def test_automls_rows_name_their_splits(tmp_path):
    rows = [
        f"{split},{n}.jpg,cat,.1,.1,,,.5,.5,,"
        for n, split in enumerate(["TRAIN", "UNASSIGNED", "VALIDATE", "TEST"])
    ]
    data = tree(
        tmp_path, {"b.csv": "\n".join([*rows, "TEST,4.jpg"])} | {f"{n}.jpg": None for n in range(5)}
    )
    counts = {
        name: (split["images"], split["objects"])
        for name, split in steadydet.check(data)["splits"].items()
    }
    assert counts == {"train": (2, 2), "val": (1, 1), "test": (2, 1)}


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("b.csv", "TRIAN,a.jpg,cat,.1,.1,,,.5,.5,,", "TRAIN,a.jpg,cat,.1,.1,,,.5,.5,,"),
        ("annotations/b.txt", "#DIV/0!,8,6,18,1,4,0,0", "1,8,6,18,1,4,0,0"),
        ("labels/b.txt", "#N/A,.5,.5,.2,.2", "0 .5 .5 .2 .2"),
        ("labels/b.txt", "#REF!,.5,.5,.2,.2", "0 .5 .5 .2 .2"),
        ("b.txt", "#VALUE!,1,2,8,9,0", "images/a.jpg 1,2,8,9,0"),
    ],
)
def test_a_faulty_first_row_is_not_taken_for_a_title_or_a_comment(name, first, second, tmp_path):
    files = {name.replace("b.txt", "a.txt"): second} if "/" in name else {}
    files |= {name: f"{first}\n{second}\n", "images/a.jpg": None, "images/b.jpg": None}
    with pytest.raises(steadydet.InputError, match=rf"line 1: .*{first.split(',')[0]}"):
        steadydet.check(tree(tmp_path, files))


def test_open_images_groups_are_crowds_and_absent_images_are_reported(tmp_path):
    table = "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\n"
    table += "a,cat,.1,.5,.1,.5,1\nb,cat,.1,.5,.1,.5,-1\n"
    files = {"ours/boxes.csv": table, "ours/images/a.jpg": None, "test_of_others/b.jpg": None}
    result = steadydet.check(tree(tmp_path, files) / "ours")
    assert (result["images"], result["crowds"], result["problems"][0]["place"]) == (1, 1, "b")


@pytest.mark.parametrize("evidence", ["area", "mask", "edge", None])
def test_coco_boxes_written_as_corners_are_named_and_not_trained_on(evidence, tmp_path):
    x1 = 38 if evidence == "edge" else 20
    fields = {"bbox": [10, 8, x1, 20], "area": 120 if evidence == "area" else None}
    fields["segmentation"] = [[10, 8, 20, 8, 20, 20]] if evidence == "mask" else []
    data = tree(
        tmp_path, {"b.json": coco([annotation(id=n, **fields) for n in range(3)]), "1.png": None}
    )
    assert ("corners" in problems(data)) == bool(evidence)
    if evidence:
        with pytest.raises(steadydet.InputError, match="Subtract each box's"):
            steadydet.plan(data=data, val_split=0)


@pytest.mark.parametrize(
    ("info", "size", "said"),
    [
        ({"contributor": "Label Studio"}, (30, 40), "as Label Studio showed"),
        ({}, (40, 30), "fit only if"),
    ],
)
def test_a_turned_photo_whose_labels_state_its_stored_size(info, size, said, tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (40, 30)).save(tmp_path / "a.jpg", exif=exif)
    data = tree(
        tmp_path,
        {
            "result.json": coco([annotation(bbox=[2, 3, 10, 35])], [image(name="a.jpg")])
            | {"info": info}
        },
    )
    assert read(data, images_too=True)[0].size(0) == size and said in problems(data)


@pytest.mark.parametrize(("highest", "brightest"), [(3000, 187), (48_000, 187)])
def test_twelve_bit_images_are_stretched_and_named(highest, brightest, tmp_path):
    data = tree(
        tmp_path, {"b.json": coco(), "1.png": encoded(np.full((30, 40), highest, np.uint16))}
    )
    assert np.asarray(steadydet.Dataset(data)[0][0]).max() == brightest
    assert ("12-bit" in problems(data)) == (highest < 4096)


def test_a_pattern_over_several_splits_does_not_join_them(tmp_path):
    for split in ("train", "valid"):
        writers.write("yolo", tmp_path / split, SCENE)
    assert list(find_layout(str(tmp_path / "*" / "labels" / "*.txt")).splits()) == ["train", "val"]


def test_vott_finds_its_source_folder_from_another_machines_path(tmp_path):
    asset = {"name": "a%20b.jpg", "path": "file:C:/me/project/source/a%20b.jpg"}
    files = {"target/1-asset.json": {"asset": asset, "regions": []}, "source/a b.jpg": None}
    result = steadydet.check(tree(tmp_path, files))
    assert (result["images"], result["passed_over"]) == (1, [])


@pytest.mark.parametrize("hidden", ["0.46 0.75", "-1 -1"])
def test_face_landmarks_are_no_polygon(hidden, tmp_path):
    row = f"0 0.5 0.68 0.2 0.3 0.46 0.64 0.55 0.64 0.5 0.7 0.54 0.75 {hidden}\n"
    result = steadydet.check(tree(tmp_path, {"a.jpg": None, "a.txt": row + "0 .5 .5 .2 .2"}))
    assert (result["objects"], result["masks"]) == (2, 0)


@pytest.mark.parametrize("folder", ["cells", "cell_segmentation"])
@pytest.mark.parametrize("names", [("a.png", "a_mask.png"), ("a_img.png", "a_masks.png")])
@pytest.mark.parametrize(("edge", "problem"), [(0, "separate pieces"), (90, "soft edges")])
def test_masks_beside_their_images(folder, names, edge, problem, tmp_path):
    mask = np.zeros((30, 40), np.uint8)
    for top in (2, 18):
        mask[top : top + 9, 5:30] = edge
        mask[top + 1 : top + 8, 6:29] = 255
    data = tree(tmp_path / folder, {names[0]: None, names[1]: encoded(mask)})
    result = steadydet.check(data)
    assert (result["images"], result["objects"]) == (1, 1) and problem in problems(data)
