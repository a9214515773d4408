import shutil

import numpy as np
import pytest
from coco_files import bitmap_of, picture
from label_files import YOLO_ROW, contents, read, tree, voc, voc_object
from PIL import ExifTags, Image
from tf_records import encoded

from steadydet import InputError
from steadydet.data.finding.choice import find_layout
from steadydet.data.finding.run_data import open_for_training
from steadydet.data.options import DataOptions

CAT, DOG = ("cat", 2, 3, 10, 20), ("dog", 2, 3, 10, 20)
NAMES = "names: [cat, dog]\n"


def names(data):
    return {split: list(contents(read(data, split)[0])) for split in find_layout(data).splits()}


@pytest.mark.parametrize(
    ("label", "image"),
    [
        ("a.xml", "a.jpg"),
        ("a.XML", "a.JPG"),
        ("a.jpg.xml", "a.jpg"),
        ("Annotations/a.xml", "JPEGImages/a.png"),
        ("annotations/xmls/a.xml", "annotations/images/a.jpg"),
        ("VOCdevkit/VOC2012/Annotations/a.xml", "VOCdevkit/VOC2012/JPEGImages/a.jpg"),
        ("annotations/train/a.xml", "images/train/a.jpg"),
        ("boxes/a.xml", "photos/a.jpg"),
    ],
)
def test_a_voc_file_finds_its_image(tmp_path, label, image):
    text = voc(name="a", extra=r"<path>C:\Users\me\photos\a.jpg</path>")
    tree(tmp_path, {label: text, image: None, "__MACOSX/a.xml": b"\0", "._a.xml": b"\0"})
    split, _ = read(tmp_path, images_too=True)
    assert (split.path(0), *contents(split.store).values()) == (tmp_path / image, [CAT])


def test_a_stale_filename_yields_to_the_files_own_name(tmp_path):
    tree(tmp_path, {"a.xml": voc(name="b.jpg"), "a.jpg": None, "b.jpg": None})
    split, said = read(tmp_path, images_too=True)
    assert split.path(0).name == "a.jpg" and "name another image" in said
    tree(tmp_path, {"a.png": None})
    with pytest.raises(InputError, match=r"a\.jpg or to .*a\.png"):
        read(tmp_path)


def test_joined_folders_never_lend_each_other_an_image(tmp_path):
    files = {"x/1.xml": voc(), "x/a.jpg": None, "y/1.xml": voc()}
    split, _ = read(tree(tmp_path, files), tolerant=True)
    assert (split.images.tolist(), split.path(1)) == ([0], tmp_path / "y/a.jpg")
    assert [split.store.image_id(image) for image in range(2)] == [1, "a.jpg"]


def test_voc_objects_are_read_by_name_and_from_direct_children(tmp_path):
    part = voc_object("head", (0, 0, 1, 1)).replace("object>", "part>")
    roboflow = "<object><name> dog </name><bndbox><xmin>2</xmin><xmax>12</xmax><ymin>3,0</ymin>"
    roboflow += "<ymax>23.0</ymax></bndbox><difficult>1</difficult><polygon><x1>2</x1><y1>3</y1>"
    roboflow += "<x2>12</x2><y2>3</y2><x3>2</x3><y3>23</y3></polygon></object>"
    store, said = read(tree(tmp_path, {"a.xml": voc(voc_object(extra=part), roboflow)}))
    objects = store.objects(0, masks=True)
    assert (contents(store), said) == ({"a.jpg": [CAT, DOG]}, "")
    assert (objects.difficult.tolist(), objects.areas.tolist()) == ([0, 1], [200, 100])


@pytest.mark.parametrize(
    ("corners", "problem", "kept"),
    [
        ((12, 23, 2, 3), "corners swapped", [CAT]),
        ((2, 3, 2, 23), "no width", [("cat", 2, 3, 0, 20)]),
        ((50, 3, 60, 23), "outside", [("cat", 50, 3, 10, 20)]),
        ((0.1, 0.2, 0.5, 0.6), "normalised", [("cat", 0.1, 0.2, 0.4, 0.4)]),
        ((2, 3, "", 23), "no usable box", []),
        ((2, "nan", 12, 23), "no usable box", []),
        ((2, 3, 12, "nan"), "no usable box", []),
    ],
)
def test_faulty_voc_boxes_are_counted_and_placed(tmp_path, corners, problem, kept):
    tree(tmp_path, {"Annotations/a.xml": voc(voc_object("dog"), voc_object("cat", corners))})
    store, said = read(tmp_path)
    assert problem in said and "(1: Annotations/a.xml object 2)" in said
    assert (contents(store)["a.jpg"][1:], store.listed_counts) == (kept, {"cat": 1, "dog": 1})


def test_image_sets_split_and_classes_keep_one_id(tmp_path):
    files = {
        f"Annotations/{n}.xml": voc(voc_object(n), name=n) for n in ("ant", "bee", "cow", "doe")
    }
    lists = {"train": "bee\r\n", "val": "cow\nsky\n", "trainval": "bee\ncow", "test": "ant.jpg"}
    lists |= {"bee_train": "bee  1\nant -1\n"}
    files |= {f"ImageSets/Main/{name}.txt": text for name, text in lists.items()}
    tree(tmp_path, files | {"JPEGImages/sky.jpg": None})
    splits = {"train": ["bee"], "val": ["cow", "sky.jpg"], "test": ["ant"], "unlisted": ["doe"]}
    assert names(tmp_path) == splits
    for data in (tmp_path, tmp_path / "ImageSets/Main/test.txt"):
        assert read(data)[0].classes == [(1, "ant"), (2, "bee"), (3, "cow"), (4, "doe")]
    (tmp_path / "ImageSets/Main/train.txt").unlink()
    assert names(tmp_path)["train"] == ["bee", "cow"]


def test_a_split_named_alone_has_the_ids_of_the_whole_set(tmp_path):
    tree(tmp_path, {"train/a.xml": voc(), "valid/b.xml": voc(voc_object("dog"))})
    tree(tmp_path, {"test_of_eels/c.xml": voc(voc_object("eel")), "classes.txt": "eel"})
    assert read(tmp_path / "valid")[0].classes == [(1, "cat"), (2, "dog")]
    assert read(tree(tmp_path / "other", {"a.txt": YOLO_ROW}))[0].classes == [(0, "0")]


@pytest.mark.parametrize(
    ("name", "text", "classes"),
    [
        (
            "m.pbtxt",
            "item { id: 7 name: 'cat' } item { id: 3 name: 'dog' }",
            [(3, "dog"), (7, "cat")],
        ),
        ("classes.txt", "\ufeffdog\r\ncat \r\n\r\n", [(0, "dog"), (1, "cat")]),
        ("obj.names", "dog\ncat", [(0, "dog"), (1, "cat")]),
        ("data.yaml", "names: {0: no, 5: cat}", [(0, "no"), (5, "cat")]),
        (
            "labelmap.txt",
            "# label:x\nbackground:0,0,0::\ndog:1,2,3::\ncat:::",
            [(1, "dog"), (2, "cat")],
        ),
    ],
)
def test_labels_gives_the_ids(tmp_path, name, text, classes):
    tree(tmp_path, {"set/a.xml": voc(), f"lists/{name}": text})
    options = {"labels": str(tmp_path / "lists" / name)}
    store, _ = read(tmp_path / "set", **options)
    assert (store.classes, contents(store)) == (classes, {"a.jpg": [CAT]})
    tree(tmp_path, {"set/b.xml": voc(voc_object("cats"))})
    with pytest.raises(InputError, match=r"b\.xml object 1: the class 'cats' is not in .*mean cat"):
        read(tmp_path / "set", **options)


def test_a_list_of_image_and_xml_pairs(tmp_path):
    files = {
        "VOC/JPEGImages/x y.jpg": None,
        "VOC/Annotations/a.xml": voc(),
        "label_list.txt": "dog\ncat",
    }
    tree(tmp_path, files | {"trainval.txt": "VOC/JPEGImages/x y.jpg VOC\\Annotations\\a.xml\n"})
    split, _ = read(
        tmp_path / "trainval.txt", images_too=True, labels=str(tmp_path / "label_list.txt")
    )
    assert contents(split.store) == {"x y.jpg": [CAT]} and split.store.classes[1] == (1, "cat")


def test_voc_masks_number_their_objects(tmp_path):
    indexes = np.random.default_rng(0).choice(np.array([0, 1, 2, 255], np.uint8), (30, 40))
    files = {"Annotations/a.xml": voc(voc_object(), voc_object("dog"), voc_object("eel"))}
    store, _ = read(tree(tmp_path, files | {"SegmentationObject/a.png": encoded(indexes)}))
    first, second, third = store.objects(0, masks=True).masks
    assert np.array_equal(bitmap_of(first), indexes == 1) and third is None
    assert np.array_equal(bitmap_of(second), indexes == 2)


def test_any_changed_file_is_indexed_again_and_a_copy_keeps_the_digest(tmp_path):
    data = tree(tmp_path / "one", {"a.xml": voc(), "b.xml": voc(name="b.jpg")})
    first = read(data)[0]
    assert read(data)[0].folder == first.folder
    assert read(shutil.copytree(data, tmp_path / "two"))[0].digest == first.digest
    tree(data, {"b.xml": voc(voc_object("cat", (2, 3, 12, 24)), name="b.jpg")})
    assert read(data)[0].digest != first.digest
    (data / "b.xml").unlink()
    assert len(read(data)[0]) == 1


def yolo_pair(image, label):
    return {image: None, label: YOLO_ROW}


ROBOFLOW = yolo_pair("train/images/a.jpg", "train/labels/a.txt")
ROBOFLOW |= yolo_pair("valid/images/b.jpg", "valid/labels/b.txt")
ULTRALYTICS = yolo_pair("images/train/a.jpg", "labels/train/a.txt")
ULTRALYTICS |= yolo_pair("images/val/x/b.jpg", "labels/val/x/b.TXT")
DARKNET = yolo_pair("obj/a.jpg", "obj/a.txt") | yolo_pair("obj/b.jpg", "obj/b.txt")
DARKNET |= {"train.txt": "data/obj/a.jpg\n", "valid.txt": "D:\\x\\obj\\b.JPG", "obj.names": "cat"}


@pytest.mark.parametrize(
    "files",
    [
        ROBOFLOW
        | {
            "data.yaml": NAMES
            + "train: ../train/images\nval: ../valid/images\ntest: ../test/images"
        },
        ROBOFLOW | {"data.yaml": NAMES + "path: G:\\x\ntrain: train\nval: val/images"},
        ROBOFLOW
        | {"data.yaml": NAMES + "train: /content/x/train/images\nval: C:\\x\\valid\\images"},
        ROBOFLOW | {"Classes.TXT": "cat"},
        ROBOFLOW | {"data.yaml": "train: train\rval: valid\rNames: [cat]"},
        ULTRALYTICS
        | {"set.yml": NAMES + "path: ../datasets/x\ntrain: [images/train]\nval: images/val"},
        ULTRALYTICS
        | {"data.yaml": NAMES + "path: ./\ntrain: t.txt\nvalidation: v.txt\ndownload: |\n  exit()"}
        | {"t.txt": "data/images/train/a.jpg", "v.txt": "./images/val/x/b.jpg"},
        DARKNET
        | {"obj.data": "classes = 1\ntrain = train.txt\nvalid=valid.txt\nnames = data/obj.names"},
        DARKNET,
    ],
)
def test_yolo_layouts(tmp_path, files):
    tree(tmp_path, files)
    found = {
        name: read(tmp_path, name, images_too=True)[0] for name in find_layout(tmp_path).splits()
    }
    assert {name: contents(split.store) for name, split in found.items()} == {
        "train": {"a.jpg": [CAT]},
        "val": {"b.jpg": [CAT]},
    }


def test_label_studios_yolo_export_with_backgrounds(tmp_path):
    files = yolo_pair("images/a.jpg", "labels/a.txt") | {"labels/b.txt": "", "classes.txt": "cat"}
    files |= {"images/b.png": None, "images/c.jpg": None, "notes.json": {"categories": []}}
    store, said = read(tree(tmp_path, files))
    assert contents(store) == {"a.jpg": [CAT], "b.png": [], "c.jpg": []}
    assert "no label file" in said and store.classes == [(0, "cat")]


@pytest.mark.parametrize(
    ("row", "settings", "problem", "kept"),
    [
        ("1.0 0,175 0,433333 0,25 0,666667", "", "", [DOG]),
        ("1;0,175;0,433333;0,25;0,666667", "", "", [DOG]),
        ("1,0.175,0.433333,0.25,0.666667", "", "", [DOG]),
        ("1 0.05 0.1 0.3 0.1 0.05 0.766667", "", "", [DOG]),
        ("1 0.175 0.433333 0.25 0.666667 17", "", "sixth", [DOG]),
        ("1 0.175 0.433333 0.25 0.666667 0.1 0.1", "kpt_shape: [1, 2]", "keypoints", [DOG]),
        ("1 7 13 10 20", "", "in pixels", []),
        ("1 0.05 0.1 0.3 0.1 0.05 0.7 0.9", "", "polygons", []),
        ("1 0.5 nan 0.1 0.1", "", "no usable box", []),
        ("1 0.5 0.5 -0.1 0.1", "", "inverted", [("dog", 22, 13.5, -4, 3)]),
        (YOLO_ROW, "", "duplicate", [CAT]),
    ],
)
def test_yolo_rows(tmp_path, row, settings, problem, kept):
    files = {
        "data.yaml": f"train: .\n{NAMES}{settings}",
        "a.txt": f"{YOLO_ROW}\n{row}",
        "a.jpg": None,
    }
    store, said = read(tree(tmp_path, files))
    assert contents(store) == {"a.jpg": [CAT, *kept]} and sum(store.listed_counts.values()) == 2
    assert problem in said and ("a.txt line 3" in said) == bool(problem)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"a.txt": YOLO_ROW + "2 .5 .5 .1 .1"},
            r"a\.txt line 2: the class 2 is not in .*ends at 1",
        ),
        ({"a.txt": YOLO_ROW + "cat .5 .5 .1 .1"}, r"a\.txt, line 2: .* number, not 'cat'"),
        ({"a.txt": YOLO_ROW + "0 .5 .5"}, "line 2: it has 3 values"),
        ({"data.yaml": "nc: 3\n" + NAMES}, "nc is 3, but there are 2 names"),
        ({"data.yaml": "names:\n 0: a\n 0: b"}, "given twice"),
        ({"data.yaml": "names: [a"}, "broken YAML"),
        ({"data.yaml": "names: c.txt", "c.txt": "a\n\nb\nc"}, "line 2: a blank line"),
    ],
)
def test_yolo_faults_name_their_cause(tmp_path, files, message):
    tree(tmp_path, {"data.yaml": NAMES, "a.txt": YOLO_ROW, "a.jpg": None} | files)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def test_yolo_shares_are_of_the_upright_image_as_it_is_now(tmp_path):
    tree(tmp_path, {"a.txt": "0 0.5 0.5 1 1"})
    store, said = read(tmp_path)
    assert store.has_shares and contents(store) == {"a.jpg": [("0", 0, 0, 1, 1)]}
    assert "go by number" in said and "normalised" not in said
    with pytest.raises(InputError, match=r"a\.txt: the image a\.jpg is missing"):
        read(tmp_path, images_too=True)
    picture(tmp_path / "a.jpg")
    assert contents(read(tmp_path)[0]) == {"a.jpg": [("0", 0, 0, 40, 30)]}
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (40, 30)).save(tmp_path / "a.jpg", exif=exif)
    split, _ = read(tmp_path, images_too=True)
    assert split.frames[0, :3].tolist() == [30, 40, 6] and not split.store.has_shares


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "0 7 13 10 20"}, "are in pixels.*Divide"),
        ({"a.xml": voc(voc_object("cat", (0.1, 0.2, 0.5, 0.6)))}, "run from 0 to 1.*Multiply"),
    ],
)
def test_training_refuses_a_set_in_the_wrong_units(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        open_for_training(tree(tmp_path, files | {"a.jpg": None}), None, 0, DataOptions())


def test_a_tolerant_open_lists_every_faulty_image(tmp_path):
    files = {f"{n}.xml": voc(name=f"{n}.jpg") for n in "abc"} | {"d.xml": voc(size=(80, 60))}
    tree(tmp_path, files | {"a.jpg": None, "c.jpg": b"<html>", "d.jpg": None})
    split, _ = read(tmp_path, tolerant=True)
    places = {kind.split()[0]: found[0][:5] for kind, found in split.problems.places.items()}
    assert places == {"missing": "b.xml", "corrupt": "c.xml", "images": "d.xml"}
    assert split.images.tolist() == [0] and split.store.object_place(3, 0) == "d.xml object 1"
    with pytest.raises(InputError, match=r"b\.xml: the image b\.jpg is missing"):
        read(tmp_path, images_too=True)


@pytest.mark.parametrize(
    ("points", "settings"),
    [
        (".1 .2 .3 .4", {"data.yaml": "kpt_shape: [2, 2]\nnames: [cat]"}),
        (".1 .2 2 .3 .4 1", {"classes.txt": "cat"}),
        ("0 0 0 0 0 0", {"classes.txt": "cat"}),
    ],
)
def test_keypoints_never_pass_for_a_polygon(tmp_path, points, settings):
    files = {"images/train/a.jpg": None, "labels/train/a.txt": f"{YOLO_ROW.strip()} {points}"}
    store, said = read(tree(tmp_path, files | settings) / "labels/train")
    assert contents(store) == {"a.jpg": [CAT]} and "keypoints are ignored" in said


def test_darknets_data_folder_keeps_its_splits(tmp_path):
    files = {"data/obj.data": "train = data/train.txt\nvalid = data/test.txt\nnames = data/o.names"}
    files |= {"data/o.names": "cat", "cfg/yolo.cfg": "[net]"}
    for split, stem in (("train", "a"), ("test", "b")):
        files[f"data/{split}.txt"] = f"data/obj/{stem}.jpg"
        files |= {f"data/obj/{stem}.jpg": None, f"data/obj/{stem}.txt": YOLO_ROW}
    tree(tmp_path, files)
    assert contents(read(tmp_path, "train")[0]) == {"a.jpg": [CAT]}
    assert contents(read(tmp_path, "val")[0]) == {"b.jpg": [CAT]}


def test_predictions_under_runs_are_no_labels(tmp_path):
    files = {"labels/train/a.txt": YOLO_ROW, "runs/detect/val/labels/b.txt": YOLO_ROW}
    assert list(find_layout(tree(tmp_path, files)).splits()) == ["train"]


def test_a_subset_of_no_known_split_is_named(tmp_path):
    files = {"data.yaml": "train: train.txt\nnight: night.txt\nnames: [cat]", "a.jpg": None}
    files |= {"train.txt": "a.jpg", "a.txt": YOLO_ROW}
    assert "passed over (night.txt)" in read(tree(tmp_path, files))[1]


@pytest.mark.parametrize("prefix", ["1a2b3c4d-", "1a2b3c4d__"])
def test_label_studios_prefix_need_not_be_on_the_image(tmp_path, prefix):
    files = {"classes.txt": "cat", "images/a.jpg": None, f"labels/{prefix}a.txt": YOLO_ROW}
    split, said = read(tree(tmp_path, files), images_too=True)
    assert (contents(split.store), len(split), said) == ({"a.jpg": [CAT]}, 1, "")
    tree(tmp_path, {"labels/99999999-a.txt": YOLO_ROW})  # Another upload of that name.
    with pytest.raises(InputError, match="is missing"):
        read(tmp_path, images_too=True)


def test_cvats_rotation_attribute_turns_a_voc_box(tmp_path):
    turn = (
        "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    )
    store, _ = read(tree(tmp_path, {"a.xml": voc(voc_object("cat", (10, 10, 30, 20), turn))}))
    assert contents(store) == {"a.jpg": [("cat", 15, 5, 10, 20)]}


def test_cvats_labelmap_is_never_taken_for_plain_names(tmp_path):
    listed = "# label:color_rgb:parts:actions\nbackground:0, 0, 0::\ndog:1;2;3::\ncat:::\n"
    tree(tmp_path, {"Annotations/a.xml": voc(), "labelmap.TXT": listed})
    assert read(tmp_path)[0].classes == [(1, "dog"), (2, "cat")]
    with pytest.raises(InputError, match="'bird' is not name:r,g,b::"):
        read(tree(tmp_path, {"labelmap.TXT": listed + "bird"}))
    with pytest.raises(InputError, match="is not name:r,g,b::"):
        read(tree(tmp_path, {"labelmap.TXT": listed + '"bird:1","2","3::"'}))
