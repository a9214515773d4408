import json

import numpy as np
import pytest
from coco_files import annotation, coco, detection, write
from notes import Notes
from scoring_cases import NAMES, close, naive_voc, pycocotools_scores, random_case, without

import steadydet
from steadydet import InputError
from steadydet.config.options import ScoreOptions
from steadydet.data.options import DataOptions
from steadydet.formats.parsing import json_stream
from steadydet.inference.score_job import score_file
from steadydet.metrics import overlap


def score(tmp_path, truth, found, **options):
    said = Notes()
    files = write(tmp_path / "a.json", truth), write(tmp_path / "d.json", found)
    return score_file(*files, ScoreOptions(**options), DataOptions(reporter=said)).result(), said


@pytest.mark.parametrize("seed", range(40))
def test_equals_pycocotools(tmp_path, monkeypatch, seed):
    truth, found = random_case(seed)
    max_dets = (100, 100, 3, 12, 300)[seed % 5]
    if seed % 3 == 0:
        monkeypatch.setattr(overlap, "_PAIRS_AT_ONCE", 7)
    if seed % 7 < 4:  # Small files then take the quick way through the parser too.
        monkeypatch.setattr(json_stream, "CHUNK_BYTES", 2000)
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


@pytest.mark.parametrize("protocol", ["voc", "voc07"])
@pytest.mark.parametrize("seed", range(12))
def test_voc_equals_a_naive_implementation(tmp_path, protocol, seed):
    truth, found = random_case(seed)
    result, _ = score(tmp_path, truth, found, protocol=protocol, iou_type="bbox")
    expected = [naive_voc(truth, found, class_id, protocol) for class_id in (0, 3, 7, 90)]
    assert [entry["bbox"]["AP"] for entry in result["per_class"]] == close(expected)
    assert result["metrics"]["bbox"]["AP"] == close(
        np.mean([ap for ap in expected if ap >= 0] or [-1])
    )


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
        (
            coco([annotation(), annotation(bbox=[20, 3, 10, 20])]),
            [],
            {"max_dets": 1},
            "--max-dets raises it",
            {"bbox": 0},
        ),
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
