import copy
import json
import random

import numpy as np
import pytest
from coco_files import annotation, coco, detection, encode, image, runs_of, write
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import steadydet
from steadydet import InputError
from steadydet.config.schema import ScoreOptions
from steadydet.metrics import overlap
from steadydet.run.score import score_file

NAMES = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]
WIDTH, HEIGHT = 150, 140
IMAGE_IDS = [
    [0, 1, 2, 3, 4, 5],
    [2**32 + 1, 1, 20180000001, 2**33, 7, 2**32],
    ["b", "a", "img 10", "img 9", "Z", "c"],
    ["9", "10", "100", "2", "1a", "07"],
]


def random_box(rng):
    """On a coarse grid, so that IoUs tie and areas fall on the limits of their ranges."""
    sides = rng.choice([(32, 32), (96, 96), (16, 64), (8, 8), (40, 40), (40, 20), (100, 104)])
    return [8 * rng.randrange(4), 8 * rng.randrange(3), *sides]


def random_mask(rng, box, forms):
    x, y, w, h = box
    form = rng.choice(forms)
    if form == "polygon":
        return [[x, y, x + w, y, x + w, y + h, x + rng.choice([0, 3.3]), y + h]]
    bitmap = np.zeros((HEIGHT, WIDTH), bool)
    bitmap[int(y) : int(y + h), int(x) : int(x + w)] = rng.random() < 0.97
    return (
        encode(bitmap) if form == "string" else {"size": [HEIGHT, WIDTH], "counts": runs_of(bitmap)}
    )


def random_case(seed):
    rng = random.Random(seed)
    ids, classes = IMAGE_IDS[seed % 4], [7, 0, 3, 90]
    objects, found = [], []
    for image_id in ids:
        boxes = [random_box(rng) for _ in range(rng.choice([0, 2, 9]))]
        for box in boxes:
            objects.append(
                annotation(
                    id=0,
                    image_id=image_id,
                    category_id=rng.choice([7, 7, 0, 3]),
                    bbox=box,
                    area=rng.choice([box[2] * box[3]] * 4 + [1024, 9216]),
                    iscrowd=int(rng.random() < 0.15),
                    segmentation=random_mask(rng, box, ["polygon", "string", "list"]),
                )
            )
        for _ in range(rng.choice([0, 5, 30]) + (image_id == ids[0])):
            box = rng.choice([*boxes, random_box(rng)])
            box = [side + rng.choice([0, 0, 0, 4, 8, rng.random()]) for side in box]
            found.append(
                detection(
                    image_id=image_id,
                    category_id=rng.choice([7, 7, *classes]),
                    bbox=box,
                    score=rng.choice([0.25, 0.5, 1, rng.random()]),
                    segmentation=random_mask(rng, box, ["string"]),
                )
            )
    images = [image(image_id, width=WIDTH, height=HEIGHT) for image_id in ids]
    for entries in (objects, found, images):
        rng.shuffle(entries)
    return coco(objects, images, [{"id": n, "name": str(n)} for n in classes]), found


def without(key, entries):
    return [{name: value for name, value in entry.items() if name != key} for entry in entries]


def pycocotools_scores(truth, found, iou_type, max_dets):
    api = COCO()
    api.dataset = copy.deepcopy(truth) | {"info": {}}
    for number, entry in enumerate(api.dataset["annotations"], 1):
        entry["id"] = number
    api.createIndex()
    evaluation = COCOeval(api, api.loadRes(copy.deepcopy(found)), iou_type)
    evaluation.params.maxDets = [1, min(10, max_dets), max_dets]
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    precision = evaluation.eval["precision"][..., 0, -1]

    def mean(values):
        return values[values > -1].mean() if (values > -1).any() else -1

    # Its own first figure is always taken at 100 detections.
    stats = evaluation.stats if max_dets == 100 else [mean(precision), *evaluation.stats[1:]]
    per_class = [
        {"AP": mean(precision[..., k]), "AP50": mean(precision[0, :, k])}
        for k in range(precision.shape[2])
    ]
    return dict(zip(NAMES, stats, strict=True)), per_class


def score(tmp_path, truth, found, **options):
    said = []
    files = write(tmp_path / "a.json", truth), write(tmp_path / "d.json", found)
    return score_file(*files, ScoreOptions(**options), None, said.append), said


def close(expected):
    return pytest.approx(expected, abs=1e-12, rel=0)


@pytest.mark.parametrize("seed", range(40))
def test_equals_pycocotools(tmp_path, monkeypatch, seed):
    truth, found = random_case(seed)
    max_dets = (100, 100, 3, 12, 300)[seed % 5]
    if seed % 3 == 0:
        monkeypatch.setattr(overlap, "_PAIRS_AT_ONCE", 7)
    result, _ = score(tmp_path, truth, found, max_dets=max_dets)
    for iou_type, results in (("bbox", found), ("segm", without("bbox", found))):
        overall, per_class = pycocotools_scores(truth, results, iou_type, max_dets)
        assert result["metrics"][iou_type] == close(overall)
        assert [entry[iou_type] for entry in result["per_class"]] == list(map(close, per_class))
    assert [entry["id"] for entry in result["per_class"]] == [0, 3, 7, 90]


@pytest.mark.parametrize("seed", range(3))
def test_boxes_taken_from_masks_equal_pycocotools(tmp_path, seed):
    truth, found = random_case(seed)
    found = without("bbox", found)
    result, _ = score(tmp_path, truth, found, iou_type="bbox")
    assert result["metrics"] == {"bbox": close(pycocotools_scores(truth, found, "bbox", 100)[0])}


@pytest.mark.parametrize(
    ("iou_type", "figures"),
    [
        (
            "bbox",
            "0.504581 0.696973 0.572982 0.585626 0.519400 0.501398 "
            "0.386813 0.593680 0.595353 0.639811 0.566421 0.564291",
        ),
        (
            "segm",
            "0.319545 0.562288 0.298927 0.387374 0.310183 0.326934 "
            "0.268230 0.415449 0.416839 0.469450 0.376759 0.381472",
        ),
    ],
    ids=["bbox", "segm"],
)
def test_the_coco_apis_reference_results(real_data, iou_type, figures):
    folder = real_data("eval_cases")
    results = folder / f"instances_val2014_fake{iou_type}100_results.json"
    result = steadydet.score(folder / "instances_val2014_100.json", results, quiet=True)
    assert (result["images"], list(result["metrics"])) == (100, [iou_type])
    assert " ".join(f"{result['metrics'][iou_type][name]:.6f}" for name in NAMES) == figures


def box_iou(a, b):
    w = max(min(a[0] + a[2], b[0] + b[2]) - max(a[0], b[0]), 0)
    h = max(min(a[1] + a[3], b[1] + b[3]) - max(a[1], b[1]), 0)
    return w * h / (a[2] * a[3] + b[2] * b[3] - w * h)


def naive_voc(truth, found, class_id, protocol):
    objects = [entry for entry in truth["annotations"] if entry["category_id"] == class_id]
    positives = sum(not entry["iscrowd"] for entry in objects)
    if not positives:
        return -1
    taken, misses, curve = set(), 0, []
    for entry in sorted(found, key=lambda entry: (-entry["score"], entry["image_id"])):
        if entry["category_id"] != class_id:
            continue
        ious = [
            box_iou(entry["bbox"], other["bbox"]) * (other["image_id"] == entry["image_id"])
            for other in objects
        ]
        best = ious.index(max(ious))
        if ious[best] >= 0.5 and objects[best]["iscrowd"]:
            continue
        if ious[best] >= 0.5 and best not in taken:
            taken.add(best)
        else:
            misses += 1
        curve.append((len(taken) / positives, len(taken) / (len(taken) + misses)))
    points = [hits / positives for hits in range(1, positives + 1)]
    if protocol == "voc07":
        points = np.arange(0, 1.1, 0.1)
    return np.mean([max((p for r, p in curve if r >= point), default=0) for point in points])


@pytest.mark.parametrize("protocol", ["voc", "voc07"])
@pytest.mark.parametrize("seed", range(12))
def test_voc_equals_a_naive_implementation(tmp_path, protocol, seed):
    truth, found = random_case(seed)
    result, _ = score(tmp_path, truth, found, protocol=protocol, iou_type="bbox")
    expected = [naive_voc(truth, found, class_id, protocol) for class_id in (0, 3, 7, 90)]
    assert [entry["bbox"]["AP"] for entry in result["per_class"]] == close(expected)
    assert result["metrics"]["bbox"]["AP"] == close(np.mean([ap for ap in expected if ap >= 0]))


MASK = [[2, 3, 12, 3, 12, 23, 2, 23]]
MASKED = coco([annotation(segmentation=MASK)])


def test_no_detections_score_zero(tmp_path):
    result, _ = score(tmp_path, MASKED, [])
    expected = {name: -1 if name[-1] in "ml" else 0 for name in NAMES}
    assert json.loads(json.dumps(result))["metrics"] == {"bbox": expected, "segm": expected}


@pytest.mark.parametrize(
    ("truth", "found", "options", "line", "scores"),
    [
        (coco([]), [detection()], {}, "no objects to find", {"bbox": -1}),
        (coco(), [detection(), detection(category_id=5)], {}, "[1] has id 5", {"bbox": 1}),
        (coco(), [detection(segmentation=MASK)], {}, "Only boxes are scored", {"bbox": 1}),
        (MASKED, [detection(segmentation=MASK), detection()], {}, "have no mask", {"bbox": 1}),
        (coco([annotation()] * 2), [], {"max_dets": 1}, "--max-dets raises it", {"bbox": 0}),
        (coco(), [detection()], {"max_dets": 5, "protocol": "voc"}, "no effect", {"bbox": 1}),
        (
            coco([annotation(segmentation=MASK), annotation(bbox=[20, 3, 10, 20])]),
            [
                detection(segmentation=MASK),
                detection(bbox=[20, 3, 10, 20], score=1, segmentation=[[20, 3, 30, 3, 30, 23]]),
            ],
            {},
            "count for boxes only",
            {"bbox": 1, "segm": 1},
        ),
    ],
)
def test_what_changes_a_score_is_said(tmp_path, truth, found, options, line, scores):
    result, (said,) = score(tmp_path, truth, found, **options)
    assert line in said
    assert {key: value["AP"] for key, value in result["metrics"].items()} == close(scores)


@pytest.mark.parametrize(
    ("truth", "found", "message"),
    [
        (coco(), [detection(image_id=4)], r"d\.json, detection \[0\]: .*no image with id 4.*Score"),
        (coco(), [detection(segmentation=MASK)], r"a\.json has no masks.*--iou-type bbox"),
        (MASKED, [detection()], r"d\.json have no mask.*--iou-type bbox"),
        (
            MASKED,
            [detection(segmentation={"size": [2, 3], "counts": [6]})],
            r"d\.json, detection \[0\]: the mask is 3 x 2 pixels.*40 x 30.*Encode",
        ),
        (
            MASKED | {"images": [{"id": 1}]},
            [detection(segmentation=MASK)],
            r"a\.json, images\[0\] has no width and height.*Add",
        ),
    ],
)
def test_files_that_do_not_go_together(tmp_path, truth, found, message):
    with pytest.raises(InputError, match=message):
        score(tmp_path, truth, found, iou_type="segm")


def test_a_full_cache_is_named(tmp_path, monkeypatch):
    def refuse(**_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("tempfile.TemporaryDirectory", refuse)
    with pytest.raises(InputError, match=r"No space left.*--cache-dir"):
        score(tmp_path, coco(), [])
