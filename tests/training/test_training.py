import contextlib
import copy
import hashlib
import io
import json
import shutil
from functools import partial

import pytest
import tiny
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from timm.optim import RMSpropTF

import steadydet
from steadydet.config.schema import OptimizerConfig, ScheduleConfig
from steadydet.engine.learner import Learner
from steadydet.runtime.devices import Device
from steadydet.training.schedule import rate_factor

NAMES = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]


@pytest.fixture(name="trained")
def with_its_summary(trained):
    return trained, json.loads((trained / "summary.json").read_text())


def pycocotools_figures(labels, detections, iou_type):
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(labels)
        truth.dataset.setdefault("info", {})
        if iou_type == "segm":  # With boxes present it would size detections by them.
            detections = [{k: v for k, v in d.items() if k != "bbox"} for d in detections]
        scorer = COCOeval(truth, truth.loadRes(copy.deepcopy(detections)), iou_type)
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return dict(zip(NAMES, scorer.stats, strict=True))


def test_it_learns_boxes_and_masks(trained):
    _, summary = trained
    assert summary["metrics"]["bbox"]["AP50"] > 0.3
    assert summary["metrics"]["segm"]["AP50"] > 0.3


def test_the_run_folder_and_summary_follow_the_contract(trained):
    run, summary = trained
    assert steadydet.train(run / "config.yaml") == json.loads((run / "summary.json").read_text())
    counts = {key: summary[key] for key in ("status", "steps", "samples", "batch", "evaluations")}
    assert counts == {
        "status": "completed",
        "steps": 120,
        "samples": 480,
        "batch": 4,
        "evaluations": 2,
    }
    assert list(summary["metrics"]["segm"]) == NAMES
    assert set(summary["seconds"]) == {"total", "train", "data_wait", "eval", "checkpoint"}
    last = run / "checkpoints" / "step-00000120" / "model.safetensors"
    assert hashlib.sha256(last.read_bytes()).hexdigest() == summary["weights_sha256"]
    assert [event["step"] for event in tiny.events(run, "step")] == list(range(1, 121))


@pytest.mark.parametrize("real", [False, True])
def test_eval_equals_pycocotools_on_its_saved_detections(
    trained, shapes, tmp_path, real, real_data
):
    run, summary = trained
    labels = shapes / "train" / "_annotations.coco.json"
    options = {"device": "cpu", "precision": "fp32", "save_detections": tmp_path / "found.json"}
    if real:  # Real photographs, crowds and ids, with COCO's classes renamed to the model's.
        source = real_data("coco_val2017")
        coco = json.loads((source / "instances.json").read_text())
        coco["categories"] = [{"id": 10 * c.id, "name": c.name} for c in tiny.CLASSES]
        for annotation in coco["annotations"]:
            annotation["category_id"] = 10 * (annotation["category_id"] % 3 + 1)
        labels, options["images"] = tmp_path / "labels.json", source / "images"
        labels.write_text(json.dumps(coco))
    result = steadydet.evaluate(run, labels, **options)
    detections = json.loads((tmp_path / "found.json").read_text())
    assert result["metrics"]["segm"]["AR100"] > 0
    for iou_type in ("bbox", "segm"):
        expected = pycocotools_figures(labels, detections, iou_type)
        assert result["metrics"][iou_type] == pytest.approx(expected, abs=1e-12)
    assert steadydet.score(labels, tmp_path / "found.json")["metrics"] == result["metrics"]
    assert real or result["metrics"] == summary["metrics"]


def test_eval_matches_classes_by_name_and_writes_the_datas_own_ids(trained, shapes, tmp_path):
    run, summary = trained
    coco = json.loads((shapes / "train" / "_annotations.coco.json").read_text())
    for entry, key in [(c, "id") for c in coco["categories"]] + [
        (a, "category_id") for a in coco["annotations"]
    ]:
        entry[key] = {1: 70, 2: 0, 3: 5}[entry[key]]
    (tmp_path / "labels.json").write_text(json.dumps(coco))
    options = {"images": shapes / "train", "device": "cpu", "precision": "fp32"}
    found = tmp_path / "found.json"
    result = steadydet.evaluate(run, tmp_path / "labels.json", save_detections=found, **options)
    assert result["metrics"]["segm"] == pytest.approx(summary["metrics"]["segm"])
    assert {entry["category_id"] for entry in json.loads(found.read_text())} == {0, 5, 70}

    coco["categories"] = [entry | {"name": f"other {entry['id']}"} for entry in coco["categories"]]
    (tmp_path / "labels.json").write_text(json.dumps(coco))
    with pytest.raises(steadydet.InputError, match="none of the model's classes"):
        steadydet.evaluate(run, tmp_path / "labels.json", **options)


def test_a_run_folder_is_a_starting_point_for_another(trained, shapes, tmp_path):
    run, _ = trained
    steadydet.train(**tiny.options(shapes, tmp_path, weights=run, steps=1, model=None, size=None))
    assert tiny.events(tmp_path, "step")[0]["loss"] < 0.8 * tiny.events(run, "step")[0]["loss"]


def test_workers_and_evaluation_change_nothing_that_is_learned(shapes, tmp_path):
    plain = steadydet.train(**tiny.options(shapes, tmp_path / "a"))
    busy = steadydet.train(**tiny.options(shapes, tmp_path / "b", workers=2, eval_every=1))
    other = steadydet.train(**tiny.options(shapes, tmp_path / "c", seed=1))
    assert busy["evaluations"] == 4
    assert plain["weights_sha256"] == busy["weights_sha256"] != other["weights_sha256"]


def test_epochs_and_a_held_out_split(shapes, tmp_path, capsys):
    settings = {"steps": None, "epochs": 2, "eval_every": "epoch", "val_split": 0.2}
    summary = steadydet.train(**tiny.options(shapes / "train", tmp_path, **settings))
    assert "3 of 14 images are held out" in capsys.readouterr().err
    assert summary["steps"] == 6
    assert [(e["step"], e["images"]) for e in tiny.events(tmp_path, "evaluation")] == [
        (3, 3),
        (6, 3),
    ]


def test_patience_stops_a_run_that_does_not_improve(shapes, tmp_path):
    settings = {"steps": 50, "eval_every": 1, "patience": 2, "optimizer": {"lr": 1e-30}}
    summary = steadydet.train(**tiny.options(shapes, tmp_path, **settings))
    assert (summary["status"], summary["steps"]) == ("early_stopped", 3)


def test_a_mask_model_needs_masks(shapes, tmp_path):
    shutil.copytree(shapes / "train", tmp_path / "data")
    labels = tmp_path / "data" / "_annotations.coco.json"
    coco = json.loads(labels.read_text())
    coco["annotations"] = [entry | {"segmentation": []} for entry in coco["annotations"]]
    labels.write_text(json.dumps(coco))
    with pytest.raises(steadydet.InputError, match=r"has no masks.*--model faster-rcnn-"):
        steadydet.train(**tiny.options(labels, tmp_path / "run"))
    summary = steadydet.train(**tiny.options(labels, tmp_path / "run", "faster-rcnn"))
    assert list(summary["metrics"]) == ["bbox"]


def test_bfloat16_follows_float32(shapes, tmp_path):
    losses = []
    for precision in ("fp32", "bf16"):
        steadydet.train(
            **tiny.options(
                shapes / "train", tmp_path / precision, precision=precision, steps=1, val_split=0
            )
        )
        losses.append(tiny.events(tmp_path / precision, "step")[0]["loss"])
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.05)


@pytest.mark.parametrize("name", ["adamw", "adam", "sgd", "rmsprop"])
def test_updates_equal_a_plain_torch_loop_with_clipping_and_ema(name):
    settings = OptimizerConfig(
        name=name, lr=0.01, backbone_lr_factor=1, weight_decay=0.1, clip_norm=2
    )
    model = tiny.model()
    reference = [p.detach().clone().requires_grad_() for p in model.parameters()]
    averages = [p.detach().clone() for p in reference]
    groups = [
        {"params": [p for p in reference if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in reference if p.ndim == 1], "weight_decay": 0},
    ]
    plain = {
        "adamw": torch.optim.AdamW,
        "adam": torch.optim.Adam,
        "sgd": partial(torch.optim.SGD, momentum=0.9),
        "rmsprop": partial(RMSpropTF, momentum=0.9, eps=1.0),
    }[name](groups, 0.005)
    learner = Learner(model, settings, Device("cpu", "fp32"))
    for step in range(3):
        for ours, theirs in zip(model.parameters(), reference, strict=True):
            theirs.grad = ours.grad.normal_().clone()
        norm = torch.nn.utils.clip_grad_norm_(reference, 2)
        plain.step()
        for average, parameter in zip(averages, reference, strict=True):
            average.lerp_(parameter.detach(), 1 - (1 + step) / (10 + step))
        assert learner.finish_gradients(float(learner.gradient_norm())) == pytest.approx(
            float(norm)
        )
        learner.update(0.5)
    with learner.averaged():
        torch.testing.assert_close(list(model.parameters()), averages)
    torch.testing.assert_close(list(model.parameters()), reference)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cosine", [1, 0.5, 0]),
        ("linear", [1, 0.5, 0]),
        ("step", [1, 1, 0.01]),
        ("constant", [1, 1, 1]),
    ],
)
def test_schedules(name, expected):
    schedule = ScheduleConfig(name=name, warmup_steps=10, final_factor=0)
    assert [rate_factor(schedule, step, 110) for step in (0, 9)] == [1 / 11, 10 / 11]
    assert [rate_factor(schedule, step, 110) for step in (10, 60, 110)] == pytest.approx(expected)


def test_eval_warns_of_training_labels_and_overwrites_only_detections(
    trained, shapes, tmp_path, capsys
):
    run, _ = trained
    precious = shutil.copy(shapes / "valid" / "_annotations.coco.json", tmp_path)
    with pytest.raises(steadydet.InputError, match="would overwrite"):
        steadydet.evaluate(run, shapes / "train", save_detections=precious, device="cpu")
    assert "these scores flatter it" in capsys.readouterr().err
    (tmp_path / "found.json").write_text("[]")
    steadydet.evaluate(run, shapes, save_detections=tmp_path / "found.json", device="cpu")
    assert "flatter" not in capsys.readouterr().err
    assert json.loads((tmp_path / "found.json").read_text())
