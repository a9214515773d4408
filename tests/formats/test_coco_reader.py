import copy
import math
import re

import numpy as np
import pytest
from coco_files import annotation, coco, detection, image, labels, write

import steadydet
from steadydet import InputError
from steadydet.core.classes import Category
from steadydet.core.geometry.instances import Detections
from steadydet.core.geometry.masks import Rle
from steadydet.formats.coco_results import read_results, result_lines, write_results

SQUARE = [2, 3, 12, 3, 12, 23, 2, 23]
RLE = {"size": [30, 40], "counts": [63, 20, 1117]}
ODD_VALUES = [
    *(None, True, False, -1, 0, 2.5, 10**400, 1e308, math.nan, math.inf),
    *("", "x", "12", "\ud800", [], [None], [[]], [[1], 2], ["a"] * 4, {}, {"a": 1}),
]


def only_object(tmp_path, **fields):
    store, said = labels(write(tmp_path / "a.json", coco([annotation(**fields)])))
    return store.objects(0, masks=True), said


@pytest.mark.parametrize(
    "fields",
    [
        {"id": 0, "ignore": 1, "attributes": {"occluded": False}},
        {"id": None, "iscrowd": None},
        {"image_id": "1", "category_id": 1.0},
        {"bbox": ["2", "3.0", " 10", "2e1"], "area": "200", "iscrowd": "0"},
        {"iscrowd": False},
        *({"segmentation": empty} for empty in (None, [], [[]], {}, "")),
    ],
    ids=str,
)
def test_other_spellings_of_one_box(tmp_path, fields):
    found, said = only_object(tmp_path, **fields)
    assert (found.xywh.tolist(), found.areas.tolist()) == ([[2, 3, 10, 20]], [200])
    assert (found.crowd.tolist(), found.masks, said) == ([False], [None], [])


@pytest.mark.parametrize(
    ("segmentation", "area"),
    [
        ([SQUARE], 200),
        (SQUARE, 200),
        ([list(map(str, SQUARE)), []], 200),
        (RLE, 20),
        ({"size": [30.0, "40"], "counts": [63.0, "20", 1117]}, 20),
        (RLE | {"counts": Rle.from_runs(RLE["counts"], 30, 40).counts.decode()}, 20),
    ],
)
def test_forms_of_a_mask(tmp_path, segmentation, area):
    found, said = only_object(tmp_path, segmentation=segmentation)
    rle = found.masks[0].to_rle(30, 40)
    assert (rle.area(), rle.xywh()[:2], said) == (area, (2, 3), [])


def test_any_order_and_any_ids(tmp_path):
    big = 2**70
    entries = [(big, 90, 1), ("a", 0, 2), (big, 0, 3)]
    document = coco(
        [annotation(image_id=i, category_id=c, area=a) for i, c, a in entries],
        [image("a"), image(0), image(big)],
        [{"id": 90, "name": "żubr"}, {"id": 0}],
    )
    store, _ = labels(write(tmp_path / "a.json", dict(reversed(document.items())) | {"info": 3}))
    assert store.classes == [(0, "0"), (90, "żubr")]
    assert [store.image_id(row) for row in range(3)] == ["a", 0, big]
    found = [store.objects(row, masks=False) for row in range(3)]
    assert [objects.areas.tolist() for objects in found] == [[2], [], [1, 3]]
    assert [objects.labels.tolist() for objects in found] == [[0], [], [1, 0]]


@pytest.mark.parametrize("rest", [{}, {"annotations": None}, {"annotations": []}])
def test_annotations_may_be_absent(tmp_path, rest):
    store, _ = labels(write(tmp_path / "a.json", {"images": [image()], "categories": []} | rest))
    assert (len(store), store.object_count, store.classes) == (1, 0, [])


@pytest.mark.parametrize(
    ("parents", "used", "ids"),
    [(("none", "cat"), 1, [1]), (("none", "cat"), 0, [0, 1]), ((None, None), 1, [0, 1])],
)
def test_only_roboflows_unused_parent_is_dropped(tmp_path, parents, used, ids):
    categories = [{"id": n, "name": "cat", "supercategory": p} for n, p in enumerate(parents)]
    document = coco([annotation(category_id=used)], categories=categories)
    store, _ = labels(write(tmp_path / "a.json", document))
    assert [category.id for category in store.classes] == ids
    assert store.classes[store.objects(0, masks=False).labels[0]].id == used


def test_cvat_brush_masks_can_be_objects(tmp_path):
    path = write(tmp_path / "a.json", coco([annotation(iscrowd=1, segmentation=RLE)]))
    assert labels(path)[0].crowd_count == 1
    assert labels(path, crowds_are_objects=True)[0].crowd_count == 0


def test_an_image_without_a_size_takes_its_masks(tmp_path):
    images = [image(1, width=None, height=None), image(2, width=0, height=0)]
    store, _ = labels(write(tmp_path / "a.json", coco([annotation(segmentation=RLE)], images)))
    assert [store.declared_size(0), store.declared_size(1)] == [(40, 30), None]


@pytest.mark.parametrize(
    ("fields", "problem", "boxes", "areas"),
    [
        ({"area": None}, "no usable area", [[2, 3, 10, 20]], [200]),
        ({"area": -1, "segmentation": RLE}, "no usable area", [[2, 3, 10, 20]], [20]),
        ({"bbox": [], "segmentation": RLE}, "take their mask's", [[2, 3, 1, 20]], [200]),
        ({"bbox": None, "segmentation": SQUARE}, "take their mask's", [[2, 3, 10, 20]], [200]),
        ({"bbox": [1, 2, math.nan, None]}, "left out of training and scoring", [], []),
        ({"segmentation": [[1, 2, 3, 4], SQUARE]}, "under 3 points", [[2, 3, 10, 20]], [200]),
        ({"segmentation": [[*SQUARE, 1e9, 0]]}, "impossible", [[2, 3, 10, 20]], [200]),
        ({"bbox": [2, 3, 0, 5]}, "no width or height", [[2, 3, 0, 5]], [200]),
        ({"bbox": [9, 9, -2, -5]}, "inverted", [[9, 9, -2, -5]], [200]),
        ({"bbox": [40, 3, 5, 5]}, "outside their image", [[40, 3, 5, 5]], [200]),
        ({"bbox": [39, 3, 50, 5]}, "outside their image", [[39, 3, 50, 5]], [200]),
        ({"bbox": [30, 3, 15, 5]}, "clipped in training", [[30, 3, 15, 5]], [200]),
    ],
)
def test_problems_are_announced_every_time(tmp_path, fields, problem, boxes, areas):
    for _ in range(2):
        found, (line,) = only_object(tmp_path, **fields)
        assert re.search(rf"a\.json: .*{problem}.*\(1: annotations\[0\]\)", line)
        assert (found.xywh.tolist(), found.areas.tolist()) == (boxes, areas)


def second(**fields):
    return coco([annotation(), annotation(**fields)])


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([], "holds a list.*A COCO data set is"),
        (3, "line 1, column 1.*Expecting '{'"),
        ({"categories": []}, 'no "images" list.*Export'),
        ({"images": [image()]}, 'no "categories" list.*Export'),
        (coco([], []), "lists no images.*Export"),
        (coco({}), '"annotations" must appear once, and be a list'),
        (coco([7]), r"annotations\[0\]: expected an object.*Correct"),
        (coco(images=[image(), image("1")]), r"image id '1' is declared twice \(entries 0 and 1"),
        (coco(categories=[{"id": 1}] * 2), "category id 1 is declared twice.*Give"),
        (coco(categories=[{"id": 1, "name": ["a"]}]), r'categories\[0\]: "name" must be text'),
        (coco(images=[image(name=["a"])]), r'images\[0\]: "file_name" must be text'),
        (coco(images=[image(width=-4)]), r"images\[0\]: an image cannot be -4 x 30"),
        (coco(images=[image(width=40.5)]), "cannot be 40.5 x 30"),
        (coco(images=[image(width=10**9)]), "cannot be 1e\\+09 x 30"),
        (second(image_id=9), r"annotations\[1\]: .*no image with id 9.*Add the image"),
        (second(category_id=9), r"annotations\[1\]: .*no category with id 9.*Add the category"),
        (second(image_id=None), r'annotations\[1\]: "image_id" is missing.*Correct'),
        (second(category_id=1.5), '"category_id" must be a whole number or a string, not 1.5'),
        (second(iscrowd=2), '"iscrowd" must be 0 or 1, not 2'),
        (second(area=True), '"area" must be a number'),
        (second(area="1,5"), '"area" must be a number'),
        *((second(bbox=box), '"bbox" must be') for box in ([1, 2, 3], "1234", [True] * 4)),
        *(
            (second(segmentation=mask), '"segmentation" must be polygons')
            for mask in ("abc", 5, [[[1, 2]] * 3], [RLE], [[True] * 6])
        ),
        *(
            (second(segmentation=mask), "an RLE needs")
            for mask in (
                {"counts": [1200]},
                {"size": "12", "counts": [2]},
                RLE | {"counts": [600.5, 600.5]},
                RLE | {"counts": {"1200": 0}},
            )
        ),
        (second(segmentation=RLE | {"counts": [5]}), "cover 5 pixels, but its size is 30 x 40"),
        (second(segmentation=RLE | {"counts": [1201, -1]}), "negative"),
        (second(segmentation=RLE | {"counts": "b'12'"}), "not a COCO run-length string"),
        (
            second(segmentation=RLE | {"size": [40, 30]}),
            r"annotations\[1\]: the RLE's size.*Encode",
        ),
        (
            coco(
                [annotation(segmentation=RLE), annotation(segmentation=RLE | {"size": [40, 30]})],
                [image(width=None)],
            ),
            r"annotations\[1\]: the RLE's size is \[40, 30\]",
        ),
    ],
)
def test_errors_name_file_place_and_cause(tmp_path, document, message):
    with pytest.raises(InputError, match=rf"a\.json.*{message}"):
        labels(write(tmp_path / "a.json", document))


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({}, "holds an object.*Detections are a list"),
        ([detection(), 1], r"detection \[1\]: expected an object.*Correct"),
        ([detection(score=math.nan)], '"score" is missing or not finite'),
        ([detection(score=True)], '"score" must be a number'),
        ([detection(bbox=None)], 'neither a "bbox" nor a "segmentation"'),
        ([detection(bbox=[math.nan] * 4, segmentation=RLE)], '"bbox" must be finite'),
        ([detection(segmentation=[[1, 2]])], "under 3 points"),
    ],
)
def test_errors_in_results(tmp_path, document, message):
    with pytest.raises(InputError, match=rf"d\.json.*{message}"):
        list(read_results(write(tmp_path / "d.json", document)))


def places(value, path=()):
    if isinstance(value, dict | list):
        # One member stands for a whole list.
        for key in value if isinstance(value, dict) else range(min(len(value), 1)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def replaced(document, path, value):
    holder = document = copy.deepcopy(document)
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return document


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("mask", [[SQUARE], RLE], ids=["polygon", "rle"])
def test_any_value_in_any_field_is_scored_or_refused(tmp_path, monkeypatch, mask):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    files = {"a": coco([annotation(segmentation=mask)]), "d": [detection(segmentation=mask)]}
    for name, document in files.items():
        paths = {key: write(tmp_path / f"{key}.json", value) for key, value in files.items()}
        for place in places(document):
            if mask is RLE and "segmentation" not in place:
                continue
            for value in ODD_VALUES:
                write(paths[name], replaced(document, place, value))
                try:
                    result = steadydet.score(*paths.values(), quiet=True)
                except InputError as error:
                    assert re.search(r"[ad]\.json", str(error)), (place, value)
                else:
                    scores = [figures["AP"] for figures in result["metrics"].values()]
                    assert -1 <= min(scores) <= max(scores) <= 1, (place, value)


def test_written_results_read_back_exactly(tmp_path):
    rle, box = Rle.from_runs(RLE["counts"], 30, 40), (0.1, 1 / 3, 2.0, 3.0)
    found = Detections(np.array([box]), np.array([1]), np.array([1 / 7]), [rle])
    with write_results(tmp_path / "new" / "d.json") as writer:
        writer.add(result_lines("none", found.select(np.arange(0)), []))
        writer.add(result_lines(2**40, found, [Category(5, "a"), Category("x", "b")]))
    (read,) = read_results(tmp_path / "new" / "d.json")
    assert (list(read.image_ids), list(read.class_ids), read.masks) == ([2**40], ["x"], [rle])
    assert (read.scores.tolist(), read.xywh.tolist()) == ([1 / 7], [list(box)])


@pytest.mark.parametrize("odd_id", [7, 7.0, "7", -3, 2**53 - 1, 2**53 + 1, 2**70])
@pytest.mark.parametrize("count", [3, 40, 5000])
def test_many_boxes_read_back_exactly_whatever_their_ids(tmp_path, count, odd_id):
    rng = np.random.default_rng(count)
    scores, boxes = rng.random(count).tolist(), (rng.normal(size=(count, 4)) * 1e3).tolist()
    image_ids = [odd_id if row == 1 else row for row in range(count)]
    entries = [
        {"bbox": box, "category_id": row % 3, "score": score, "extra": [{}], "image_id": image_id}
        for row, (image_id, score, box) in enumerate(zip(image_ids, scores, boxes, strict=True))
    ]
    parts = list(read_results(write(tmp_path / "d.json", entries)))
    columns = [[value for part in parts for value in part[n].tolist()] for n in range(4)]
    assert columns == [image_ids, [row % 3 for row in range(count)], scores, boxes]


def test_an_id_with_a_fraction_is_refused_among_many_boxes(tmp_path):
    entries = [detection(image_id=1.5 if row == 20 else 1) for row in range(40)]
    with pytest.raises(InputError, match=r"\[20\].*whole number"):
        list(read_results(write(tmp_path / "d.json", entries)))


@pytest.mark.parametrize("masked", [0, 4000, 7999])
def test_a_mask_among_many_boxes_stays_with_its_detection(tmp_path, masked):
    labels = write(tmp_path / "a.json", coco([annotation(bbox=[0, 0, 10, 10])]))
    entries = [detection(bbox=[20, 20, 5, 5], score=0.1) for _ in range(8000)]
    entries[masked] = detection(bbox=None, segmentation=[[0, 0, 10, 0, 10, 10, 0, 10]], score=0.9)
    entries[1] = detection(category_id=99)
    result = steadydet.score(labels, write(tmp_path / "d.json", entries), quiet=True)
    assert result["metrics"]["bbox"]["AP"] == pytest.approx(1)


def test_results_that_cannot_be_written(tmp_path):
    for path in (tmp_path, tmp_path / ("x" * 250 + ".json")):
        with pytest.raises(InputError, match="--save-detections"), write_results(path):
            pass


@pytest.mark.parametrize(
    ("name", "file", "counts"),
    [
        ("roboflow_seg", "train/_annotations.coco.json", (48, 1488, 1488, 0, 10)),
        ("roboflow_seg", "valid/_annotations.coco.json", (108, 3849, 3849, 0, 10)),
        ("coco_val2017", "instances.json", (206, 1786, 1786, 21, 80)),
        ("cvat_voc100", "coco_format_v1/instances_default.json", (100, 273, 0, 0, 20)),
        ("cvat_voc100", "coco_format_v2/instances_v2.json", (100, 273, 273, 0, 20)),
    ],
)
def test_real_files(real_data, name, file, counts):
    store, _ = labels(real_data(name) / file)
    found = (len(store), store.object_count, store.mask_count, store.crowd_count)
    assert (*found, len(store.classes)) == counts
    assert sum(store.class_counts) == store.objects_per_image().sum() == counts[1]
