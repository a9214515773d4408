import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from pycocotools import mask as mask_api
from scoring_cases import (
    HEIGHT,
    WIDTH,
    arrays_of,
    close,
    indexed,
    naive_voc,
    pycocotools_run,
    pycocotools_scores,
    random_case,
    without,
)

from steadydet import InputError
from steadydet.metrics import CocoEvaluator, Metric, tally

BOX = {"boxes": [[0, 0, 10, 10]], "labels": [1]}
HIT = BOX | {"scores": [0.5]}


def sharded(truth, found, rng, **settings):
    """Images go to random shards in random order, some twice, and shards merge in any order."""
    shards = [Metric(box_format="xywh", **settings) for _ in range(rng.randint(1, 4))]
    for image in rng.sample(truth["images"], len(truth["images"])):
        for shard in rng.sample(shards, min(rng.choice([1, 1, 2]), len(shards))):
            shard.update(image["id"], *arrays_of(truth, found, image["id"]))
    while len(shards) > 1:
        sent = pickle.loads(pickle.dumps(shards.pop(rng.randrange(len(shards)))))
        rng.choice(shards).merge(sent)
    return shards[0].compute()


@pytest.mark.parametrize("first_seed", range(100, 400, 20))
def test_any_order_and_sharding_equals_pycocotools(first_seed, monkeypatch):
    for seed in range(first_seed, first_seed + 20):
        (truth, found), rng = random_case(seed), random.Random(seed)
        cap = rng.choice([100, 100, 3, 12, 300])
        monkeypatch.setattr(tally, "_WAITING_BYTES", rng.choice([0, 3000, 1 << 20]))
        result = sharded(truth, found, rng, iou_types=["bbox", "segm"], max_dets=cap)
        assert result["images"] == len(truth["images"])
        for kind, results in (("bbox", found), ("segm", without("bbox", found))):
            assert result["metrics"][kind] == close(
                pycocotools_scores(truth, results, kind, cap)[0]
            )


@pytest.mark.parametrize("protocol", ["voc", "voc07"])
def test_any_order_and_sharding_equals_a_naive_voc(protocol):
    for seed in range(100, 200):
        truth, found = random_case(seed)
        for entry in sharded(truth, found, random.Random(seed), protocol=protocol)["per_class"]:
            assert entry["bbox"]["AP"] == close(naive_voc(truth, found, entry["id"], protocol))


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e12])
def test_boxes_of_any_scale_and_sign_pair_up_as_in_pycocotools(scale):
    truth, found = random_case(5)
    for entry in (*truth["annotations"], *found):
        x, y, width, height = entry["bbox"]
        entry["bbox"] = [(x - 30) * scale, y * scale, width * scale, height * scale]
    found[0]["bbox"][2] *= -1
    result = sharded(truth, found, random.Random(0))
    assert result["metrics"]["bbox"] == close(pycocotools_scores(truth, found, "bbox", 100)[0])


def test_scores_keep_float64_and_ids_any_size():
    metric, huge = Metric(), 2**40
    found = {"boxes": [[50, 50, 60, 60], [0, 0, 10, 10]], "scores": [0.5, 0.5 + 1e-12]}
    metric.update(2**70, found | {"labels": [huge] * 2}, BOX | {"labels": [huge]})
    assert metric.compute()["per_class"] == [
        {"id": huge, "objects": 1, "bbox": close({"AP": 1, "AP50": 1})}
    ]


def test_nothing_found_and_nothing_given():
    metric = Metric()
    assert metric.compute(interval=True)["intervals"]["bbox"]["AP"] == [-1, -1]
    metric.update("a", {}, BOX)
    metric.update("b", {"boxes": [], "labels": [], "scores": []}, {})
    assert metric.compute()["metrics"]["bbox"]["AP"] == 0


def test_tensors_are_copied_and_the_metric_goes_on_after_computing():
    metric = Metric(["bbox", "segm"])
    mask = torch.zeros(1, 20, 20, dtype=torch.bool)
    mask[:, :10, :10] = True
    truth = {key: torch.tensor(value) for key, value in BOX.items()} | {"masks": mask}
    found = truth | {"scores": torch.ones(1, dtype=torch.bfloat16), "masks": mask[None] * 0.6}
    found["boxes"] = torch.tensor(BOX["boxes"], dtype=torch.float64, requires_grad=True)
    metric.update(torch.tensor([7]), found, truth)
    found["boxes"].data += 100
    assert [row["AP"] for row in metric.compute()["metrics"].values()] == close([1, 1])
    metric.update(8, {}, truth)
    assert metric.compute()["metrics"]["segm"]["AR100"] == 0.5


@pytest.mark.parametrize(
    ("found", "message"),
    [
        (BOX, 'its predictions: "scores" is missing'),
        (HIT | {"scores": [np.nan]}, "not finite"),
        (HIT | {"scores": [1, 2]}, "there are 1 labels"),
        (HIT | {"boxes": [[1, 2, 3]]}, r"not \(1, 4\)"),
        (HIT | {"labels": ["cat"]}, "whole numbers"),
        (HIT, '"masks" is missing'),
        (HIT | {"masks": [np.ones((3, 2))]}, "2 x 2 and 3 x 2"),
        (HIT | {"masks": [{"size": [2, 2], "counts": "13123"}]}, "its counts cover"),
    ],
)
def test_a_bad_image_is_named_and_changes_nothing(found, message):
    metric, truth = Metric(["bbox", "segm"]), BOX | {"masks": [np.ones((2, 2))]}
    with pytest.raises(InputError, match=f"Image 3: .*{message}"):
        metric.update(3, found, truth)
    metric.update(3, truth | HIT, truth)
    assert metric.compute()["metrics"]["bbox"]["AP"] == close(1)


def test_misuse_is_refused():
    metric = Metric()
    metric.update(1, HIT, BOX)
    for call, message in [
        (lambda: metric.update(1, HIT, BOX), "scored already"),
        (lambda: metric.update(1.5, HIT, BOX), "whole number or a string"),
        (lambda: metric.merge(Metric(max_dets=5)), "same settings"),
        (lambda: Metric("keypoints"), "bbox, segm"),
        (lambda: Metric(max_dets=0), "1 to 65,535"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_it_imports_no_torch():
    script = "import sys, steadydet.metrics; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def model_output(found, image_id):
    own = [entry for entry in found if entry["image_id"] == image_id]
    boxes = torch.tensor([entry["bbox"] for entry in own], dtype=torch.float32).view(-1, 4)
    masks = [mask_api.decode(entry["segmentation"]) for entry in own]
    return {
        "boxes": torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], dim=1),
        "scores": torch.tensor([entry["score"] for entry in own], dtype=torch.float64),
        "labels": torch.tensor([entry["category_id"] for entry in own], dtype=torch.int64),
        "masks": torch.tensor(np.array(masks) * 0.2 + 0.4).view(-1, 1, HEIGHT, WIDTH),
    }


def whole_pixel_case(seed):
    truth, found = random_case(seed)
    return truth, [entry | {"bbox": [round(side) for side in entry["bbox"]]} for entry in found]


@pytest.mark.parametrize(("seed", "cap"), [(0, 100), (1, 100), (4, 12), (6, 100)])
def test_the_evaluator_gives_what_the_reference_loop_reads(seed, cap, capsys):
    truth, found = whole_pixel_case(seed)
    evaluator = CocoEvaluator(indexed(truth), ("bbox", "segm"))
    evaluator.update({truth["images"][0]["id"]: {}})
    evaluator.cleanup()
    for evaluation in evaluator.coco_eval.values():
        evaluation.params.maxDets = [1, 10, cap]
    for image in [*truth["images"], truth["images"][0]]:
        evaluator.update({image["id"]: model_output(found, image["id"])})
    evaluator.synchronize_between_processes()
    evaluator.accumulate()
    capsys.readouterr()
    evaluator.summarize()
    printed = capsys.readouterr().out
    assert evaluator.coco_gt.dataset == indexed(truth).dataset
    for kind, results in (("bbox", found), ("segm", without("bbox", found))):
        ours, theirs = evaluator.coco_eval[kind], pycocotools_run(truth, results, kind, cap)
        lines = [line for line in capsys.readouterr().out.splitlines() if "Average" in line]
        first = cap != 100  # pycocotools has no first figure then.
        assert ours.stats.tolist()[first:] == close(theirs.stats.tolist()[first:])
        assert "\n".join(lines[first:]) in printed
        for key in ("precision", "recall", "scores"):
            np.testing.assert_allclose(ours.eval[key], theirs.eval[key], rtol=0, atol=1e-12)


def test_the_evaluator_refuses_what_it_cannot_honour():
    truth, _ = random_case(0)
    evaluator = CocoEvaluator(indexed(truth), ["bbox"])
    with pytest.raises(InputError, match="no image with id 99"):
        evaluator.update({99: {}})
    evaluator.coco_eval["bbox"].params.iouThrs = [0.1, 0.5]
    with pytest.raises(InputError, match="iouThrs cannot be changed"):
        evaluator.update({0: {}})


def test_the_evaluator_takes_ground_truth_that_was_built_from_arrays():
    entry = {"image_id": np.int64(1), "category_id": np.int64(1), "area": torch.tensor(100.0)}
    truth = {"images": [{"id": 1}], "categories": [{"id": 1}]}
    truth["annotations"] = [entry | {"bbox": box} for box in ((0, 0, 10, 10), np.full(4, 50))]
    evaluator = CocoEvaluator(indexed(truth), ["bbox"])
    evaluator.update({1: HIT})
    evaluator.accumulate()
    evaluator.summarize()
    assert evaluator.coco_eval["bbox"].stats[8] == 0.5
