import json
import subprocess
import sys

import label_files as samples
import numpy as np
import pytest
from coco_files import bitmap_of, coco, write
from label_files import HEADER, ONE_CAT, contents, cvat, cvat_image, labelme, read, region, tree
from tf_records import features, write_records

import steadydet
from steadydet import InputError
from steadydet.core.geometry.masks import placed_bitmap
from steadydet.data.finding.choice import find_layout
from steadydet.data.indexing import store_builder
from steadydet.formats.parsing import json_stream
from steadydet.formats.table import format_of

CAT = ("cat", 2, 3, 10, 20)
CORNER = np.pad(samples.CORNER, ((7, 21), (5, 32))) == 1


@pytest.mark.parametrize("kind", ONE_CAT)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_format_is_found_and_read_however_it_is_saved(tmp_path, kind, encoding):
    tree(tmp_path, ONE_CAT[kind] | {"a.jpg": None})
    for name in ONE_CAT[kind]:
        text = (tmp_path / name).read_text().replace("cat", "кот 猫").replace("\n", "\r\n")
        (tmp_path / name).write_bytes(f"\r\n{text}\r\n\r\n".encode(encoding))
    for data in (tmp_path, tmp_path / next(iter(ONE_CAT[kind]))):
        split, said = read(data, images_too=True)
        label = "face" if kind == "widerface" else "кот 猫"
        assert contents(split.store) == {"a.jpg": [(label, *CAT[1:])]}
        assert (format_of(split.source).name, split.size(0), said) == (
            kind.split()[0],
            (40, 30),
            "",
        )


@pytest.mark.parametrize("kind", sorted(ONE_CAT.keys() - {"widerface"}))
def test_a_class_in_a_legacy_code_page_is_refused(tmp_path, kind):
    for name in ONE_CAT[kind]:
        file = tree(tmp_path, ONE_CAT[kind] | {"a.jpg": None}) / name
    file.write_bytes(file.read_text().replace("cat", "café").encode("cp1252"))
    with pytest.raises(InputError, match="not UTF-8 text"):
        read(tmp_path)


def test_xml_may_declare_its_encoding_or_have_odd_bytes_in_a_path(tmp_path):
    declared = '<?xml version="1.0" encoding="GBK"?>' + samples.voc(samples.voc_object("猫"))
    undeclared = samples.voc(name="b.jpg", extra="<folder>桌面</folder>")
    tree(tmp_path, {"a.xml": declared.encode("gbk"), "b.xml": undeclared.encode("gbk")})
    assert contents(read(tmp_path)[0]) == {"a.jpg": [("猫", *CAT[1:])], "b.jpg": [CAT]}


@pytest.mark.parametrize("kind", ["voc", "yolo", "via", "cvat"])
def test_detections_are_scored_by_the_sets_own_ids(tmp_path, kind):
    data = tree(tmp_path / "set", ONE_CAT[kind] | {"a.jpg": None})
    image, label = {"yolo": ("a", 0), "cvat": (0, 2)}.get(kind, ("a", 1))
    found = [{"image_id": image, "category_id": label, "bbox": CAT[1:], "score": 1}]
    result = steadydet.score(data, write(tmp_path / "found.json", found), quiet=True)
    assert result["metrics"]["bbox"]["AP"] == pytest.approx(1)


def test_scoring_takes_sizes_from_the_images_where_labels_have_none(tmp_path):
    files = {"via.json": [{"filename": "007.jpg", "regions": samples.VIA_REGIONS[:1]}]}
    data = tree(tmp_path / "via", files | {"007.jpg": None})
    found = {"image_id": "007", "category_id": 1, "segmentation": [[0, 0, 4, 0, 0, 4]], "score": 1}
    result = steadydet.score(data, write(tmp_path / "found.json", [found]), quiet=True)
    assert result["metrics"]["segm"]["AP"] == pytest.approx(1)
    with pytest.raises(InputError, match="cannot be scored in pixels"):
        steadydet.score(tree(tmp_path / "yolo", ONE_CAT["yolo"]), tmp_path / "found.json")


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\nFileName;Width;Height;Class;XMin;YMin;XMax;YMax\na.jpg;40;30;cat;2,0;3;12;23\n;;;;;;;",
        "Boxes of May,,,\n\n,ymax,xmax,ymin,xmin,label,image\n0,23,12,3,2,cat,a.jpg\n",
        HEADER.replace(",", "\t") + 'a.jpg\t40.0\t30\t"cat"\t2\t3\t12\t23\n',
        HEADER + 'a.jpg, 40, 30, cat, "2,00", 3, 12, 23\n' + HEADER,
        "a.jpg,2,3,12,23,cat\na.jpg,,,,,\n",
    ],
)
def test_csv_as_spreadsheets_save_it(tmp_path, text):
    assert contents(read(tree(tmp_path, {"a.csv": text}))[0]) == {"a.jpg": [CAT]}


def test_csv_rows_of_one_image_need_not_be_together(tmp_path):
    rows = "x\\a.jpg,40,30,7,2,3,12,23\ny/a.JPG,40,30,0,2,3,12,23\nx\\a.jpg,40,30,0,1,1,5,5\n"
    tree(tmp_path, {"a.csv": HEADER + rows, "images/x/a.jpg": None, "images/y/a.jpg": None})
    split, _ = read(tmp_path, images_too=True)
    assert split.object_counts().tolist() == [2, 1] and split.path(1).is_file()
    assert split.store.classes == [(0, "0"), (7, "7")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "a.jpg,40,30,cat,2,5,3,5,12,23", "line 2: the row has 10 cells.*decimal comma"),
        (HEADER + 'a.jpg,4000,3000,cat,"1,234",3,2000,23', "thousands separator"),
        ((HEADER + "a.jpg,4000,3000,cat,1.234,3,2000,23").replace(",", ";"), "thousands"),
        (HEADER + "a.jpg,40,30,cat,2,3,12,23\na.jpg,80,60,cat,2,3,12,23", "80 x 60 here"),
        (HEADER + "a.jpg,40,30,cat,2,3,12,23\nTotal: 1", "line 3: 'Total: 1' is no image"),
        (HEADER + "a.jpg,40,30,cat,20,32,3,23\n" * 3, "ymin and xmax changed places"),
        (HEADER.replace("class", "kind") + "a.jpg,40,30,cat,2,3,12,23", "no column class"),
        ("file,kind,w,h,left,top,right,low\na.jpg,cat,40,30,2,3,12,23", "no column class"),
    ],
)
def test_doubtful_csv_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tree(tmp_path, {"a.csv": text}) / "a.csv")


def test_wider_face_as_downloaded(tmp_path):
    faces = "0--P/a.jpg\n0\n0 0 0 0 0 0 0 0 0 0 \n0--P/b.jpg\n2\n2 3 10 20 0 0 0 0 0 0 \n"
    files = {"wider_face_split/readme.txt": "Attached the mappings"}
    for split in ("train", "val"):
        files[f"wider_face_split/wider_face_{split}_bbx_gt.txt"] = faces + "1 1 5 5 2 0 0 1 0 0 \n"
        files |= {f"WIDER_{split}/images/0--P/{name}.jpg": None for name in "ab"}
    split, said = read(tree(tmp_path, files), "val", images_too=True)
    assert split.path(1) == tmp_path / "WIDER_val/images/0--P/b.jpg"
    assert split.object_counts().tolist() == [0, 2] and "invalid" in said
    assert split.store.objects(1, masks=False).crowd.tolist() == [False, True]
    with pytest.raises(InputError, match=r"line 4: .*count of 2 faces, but 1 follow"):
        read(tree(tmp_path, {"cut.txt": faces}) / "cut.txt")


def test_labelme_shapes(tmp_path):
    store, said = read(tree(tmp_path, {"a.json": labelme(*samples.LABELME_SHAPES)}))
    boxes = [("dog", 15, 10, 10, 10), ("cat", 5, 7, 3, 2), ("cat", 0, 0, 14, 14)]
    assert contents(store) == {"a.jpg": boxes} and store.listed_counts == {"cat": 3, "dog": 1}
    objects = store.objects(0, masks=True)
    assert objects.areas.tolist() == pytest.approx([25 * np.pi, 4, 16], rel=0.01)
    assert np.array_equal(bitmap_of(objects.masks[1]), CORNER)
    assert "no area are passed over (1: a.json shapes[4])" in said and "a.json shapes[5]" in said


def test_labelme_images_by_path_or_from_the_file_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(json_stream, "CHUNK_BYTES", 61)
    pixels = np.random.default_rng(0).integers(0, 256, (30, 40), np.uint8)
    inside = json.dumps(labelme(imageData=samples.as_base64(pixels))).replace("/", "\\/")
    files = {
        "j/a.json": inside,
        "j/b.json": labelme(imagePath="..\\pics\\b.png"),
        "pics/b.png": None,
    }
    split, _ = read(tree(tmp_path, files), images_too=True)
    assert split.path(0).read_bytes() == samples.encoded(pixels)
    assert split.path(1) == tmp_path / "pics/b.png"


def test_a_via_project_with_old_style_regions_and_no_attributes(tmp_path):
    image = {"filename": "a.jpg", "regions": dict(enumerate(samples.VIA_REGIONS))}
    project = {"_via_settings": {}, "_via_img_metadata": {"a.jpg1": image}, "_via_attributes": {}}
    boxes = [(0, 0, 4, 4), (15, 10, 10, 10), (17, 9, 6, 12)]
    store, _ = read(tree(tmp_path, {"via.json": project}))
    assert contents(store) == {"a.jpg": [("object", *box) for box in boxes]}


def test_the_via_attribute_that_is_the_class(tmp_path):
    def opened(attributes):
        regions = [region("rect", attributes, x=2, y=3, width=10, height=20)]
        return read(tree(tmp_path, {"via.json": {"a": {"filename": "a.jpg", "regions": regions}}}))

    assert contents(opened({"blur": "no", "Class": {"cat": True}})[0]) == {"a.jpg": [CAT]}
    with pytest.raises(InputError, match="could be the class"):
        opened({"blur": "no", "animal": "cat"})


def test_cvat_shapes(tmp_path):
    store, said = read(tree(tmp_path, {"annotations.xml": cvat(cvat_image(samples.CVAT_SHAPES))}))
    boxes = [
        ("cat", 15, 5, 10, 20),
        ("dog", 0, 0, 4, 4),
        ("cat", 5, 7, 3, 2),
        ("cat", 14, 12, 12, 6),
    ]
    objects = store.objects(0, masks=True)
    assert contents(store) == {"a.jpg": boxes} and store.classes == [(1, "dog"), (2, "cat")]
    assert np.array_equal(bitmap_of(objects.masks[2]), CORNER) and not objects.crowd.any()
    assert objects.difficult.tolist() == [0, 1, 0, 0] and "rotated" in said


def test_cvat_video_and_projects(tmp_path):
    frames = {"images/frame_000003.PNG": None, "images/frame_000004.PNG": None}
    split, _ = read(tree(tmp_path / "v", {"a.xml": samples.CVAT_VIDEO} | frames), images_too=True)
    assert split.object_counts().tolist() == [2, 1] and split.path(1).name == "frame_000004.PNG"
    body = cvat_image(extra='subset="Train"') + cvat_image(samples.CVAT_BOX, extra='subset="Test"')
    files = {"annotations.xml": cvat(body, "project", "<subsets>Train\nTest</subsets>")}
    data = tree(tmp_path / "p", files | {"images/Train/a.jpg": None, "images/Test/a.jpg": None})
    split, _ = read(data, "test", images_too=True)
    assert (split.path(0), split.store.object_count) == (data / "images/Test/a.jpg", 1)
    assert read(data)[0].object_count == 0


def test_label_studio_percentages(tmp_path):
    turned = samples.STUDIO_BOX | {"x": 75, "rotation": 90}
    outline = {"points": [[0, 0], [10, 0], [0, 10]], "polygonlabels": ["dog"]}
    tasks = [samples.studio_task(turned, outline), samples.studio_task(was_cancelled=True)]
    split, said = read(tree(tmp_path, {"p.json": tasks, "images/a.jpg": None}), images_too=True)
    assert [*contents(split.store).values()] == [[("cat", 10, 3, 20, 10), ("dog", 0, 0, 4, 3)]]
    assert split.store.image_id(0) == 7 and "nobody annotated" in said


@pytest.mark.parametrize("seed", range(20))
def test_a_bitmap_lands_where_it_is_placed(seed):
    rng = np.random.default_rng(seed)
    bitmap, (left, top) = rng.random(rng.integers(1, 12, 2)) < 0.7, rng.integers(-6, 9, 2)
    canvas = np.zeros((50, 50), bool)
    canvas[10 + top :, 10 + left :][: len(bitmap), : bitmap.shape[1]] = bitmap
    placed = placed_bitmap(bitmap, int(left), int(top), 5, 8)
    assert np.array_equal(bitmap_of(placed), canvas[10:15, 10:18])


def test_records_of_a_training_split_beat_the_xml_they_were_made_from(tmp_path):
    tree(tmp_path, {"images/train/a.xml": samples.voc(), "names.txt": "dog\ncat"})
    write_records(tmp_path / "annotations/train.record", [features()])
    assert format_of(find_layout(tmp_path).training_file()).name == "tfrecord"
    assert read(tmp_path, labels=str(tmp_path / "names.txt"))[0].classes == [(1, "dog"), (2, "cat")]


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.xml", lambda: '<!DOCTYPE annotation [<!ENTITY a "b">]><annotation/>', "entities"),
        ("a.xml", lambda: "<annotation>" + "<a>" * 70, "nested over 64"),
        ("a.xml", lambda: "<annotation><a>" + "a" * (17 << 20), "16 MiB"),
        ("a.xml", lambda: samples.voc(size=(10**6, 10**6)), "limit is 2,147,483,647"),
        ("a.txt", lambda: samples.YOLO_ROW + "0" * (17 << 20), "line 2: .*16 MiB"),
        ("a.txt", lambda: "a.jpg\n100001\n", "100,000 objects"),
        ("data.yaml", lambda: ALIASES + "names: *a39", "aliases"),
        ("data.yaml", lambda: "names: " + "[" * 70, "nested over 64"),
    ],
)
def test_limits(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read(tree(tmp_path, {name: text()}) / name)


def test_objects_are_limited_for_each_image_not_for_the_set(tmp_path, monkeypatch):
    monkeypatch.setattr(store_builder, "MAX_OBJECTS_PER_IMAGE", 300)
    rows = [f"{name}.jpg,40,30,cat,2,3,12,23\n" for name in "ab" * 300]
    assert read(tree(tmp_path, {"a.csv": HEADER + "".join(rows)}))[0].object_count == 600
    with pytest.raises(InputError, match=r"line \d+: one image has over"):
        read(tree(tmp_path, {"a.csv": HEADER + "".join(rows) + rows[0]}))
    with pytest.raises(InputError, match=r"annotations\[\d+\]: one image has over"):
        read(write(tmp_path / "b.json", coco(coco()["annotations"] * 301)))


def test_the_data_plane_loads_no_config_library():
    code = (
        "import sys, steadydet.data.dataset; sys.exit(len({'yaml', 'pydantic'} & {*sys.modules}))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("kind", ["voc", "labelme"])
def test_an_image_saved_in_another_format_is_reported(tmp_path, kind):
    files = {"a.jpg": None, "b.jpg": None, "b.txt": samples.YOLO_ROW}
    with pytest.raises(InputError, match=f"(?s)--format {kind}: 1 object.*--format yolo: 1 object"):
        read(tree(tmp_path, ONE_CAT[kind] | files))
    result = steadydet.check(tmp_path, format=kind)
    assert result["images"] == 1 and [each["place"] for each in result["problems"]] == ["b.jpg"]


def test_label_studios_short_form_repeats_a_task_for_each_annotator(tmp_path):
    box = samples.STUDIO_BOX | {"original_width": 40, "original_height": 30}
    tasks = [{"id": 1, "image": "a.jpg", "label": [box], "annotator": n} for n in (1, 2)]
    store, said = read(tree(tmp_path, {"p.json": tasks}))
    assert (len(store), contents(store)) == (1, {"a.jpg": [CAT]}) and "count once" in said


def test_a_label_studio_region_with_no_size_is_not_dropped(tmp_path):
    task = samples.studio_task(result=[{"value": samples.STUDIO_BOX}], completed_by=1)
    with pytest.raises(InputError, match=r"task \[0\]: a region has no original_width"):
        read(tree(tmp_path, {"p.json": [task]}))


def test_broken_labels_beside_records_do_not_stop_them(tmp_path):
    write_records(tmp_path / "test.record", [features()])
    store, said = read(tree(tmp_path, {"data.yaml": "names: [cat"}))
    assert len(store) == 1 and "broken YAML" in said


def test_a_row_of_totals_is_no_via_image(tmp_path):
    with pytest.raises(InputError, match="line 3: 'Total' is no image"):
        read(tree(tmp_path, {"via.csv": ONE_CAT["via csv"]["via.csv"] + "Total,99,,\n"}))
