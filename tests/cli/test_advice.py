"""What a message advises can be done as it says."""

import json
import re
import shutil
import sys
from pathlib import Path

import coco_files
import pytest
import tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import steadydet
from steadydet.cli.main import run
from steadydet.core.errors import pip_install
from steadydet.families.names import unknown_model


def test_score_takes_the_images_that_it_asks_for(tmp_path, capsys):
    (tmp_path / "data" / "labels").mkdir(parents=True)
    (tmp_path / "data" / "labels" / "1.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    (tmp_path / "data" / "classes.txt").write_text("cat\n")
    coco_files.picture(tmp_path / "far" / "away" / "1.png")
    found = coco_files.write(tmp_path / "found.json", [])
    command = ["score", str(tmp_path / "data"), str(found), "--json"]
    assert run(command) == 2 and "--images" in capsys.readouterr().err
    assert run([*command, "--images", str(tmp_path / "far" / "away")]) == 0
    assert json.loads(capsys.readouterr().out)["images"] == 1


def test_a_trained_models_inference_settings_can_change_and_no_others(trained, shapes):
    image = shapes / "train" / "0001.jpg"
    counts = [
        len(steadydet.load(trained, threshold=0.05, set={"rcnn.nms_iou": iou}).predict(image))
        for iou in (0.0, 1.0)
    ]
    assert counts[0] < counts[1]
    assert (
        steadydet.evaluate(trained, set={"rcnn.score_threshold": 1})["metrics"]["bbox"]["AP"] == 0
    )
    for key, message in (
        ("rcnn.channels", "fixed by training.*nms_iou"),
        ("one_stage.candidates", "has no setting"),
        ("optimizer.lr", "not of this command"),
    ):
        with pytest.raises(steadydet.InputError, match=message):
            steadydet.evaluate(trained, set={key: 8})


@pytest.mark.parametrize("once", [["--run_once"], []])
def test_eval_dir_gets_the_scores(once, trained, tmp_path, capsys):
    copy, out = shutil.copytree(trained, tmp_path / "run"), tmp_path / "eval"
    assert run(["eval", f"--checkpoint_dir={copy}", f"--eval_dir={out}", "--json", *once]) == 0
    printed, stored = (
        json.loads(capsys.readouterr().out),
        json.loads((out / "scores.json").read_text()),
    )
    (point,) = EventAccumulator(str(out)).Reload().Scalars("DetectionBoxes_Precision/mAP")
    assert stored["metrics"] == printed["metrics"]
    assert point.value == pytest.approx(printed["metrics"]["bbox"]["AP"])
    assert (
        point.step == stored["step"] in [event["step"] for event in tiny.events(copy, "checkpoint")]
    )


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("faster-rcnn-convnxt_tiny", []),
        ("faster-rcnn-r43", ["faster-rcnn-r34"]),
        ("fastr-rcnn-r50", ["faster-rcnn-r50"]),
    ],
)
def test_a_model_is_suggested_only_if_its_backbone_is_close(typed, meant):
    assert re.findall(r"Did you mean (\S+)\?", str(unknown_model(typed))) == meant


def test_advice_to_install_names_this_python(monkeypatch):
    monkeypatch.setattr(sys, "executable", r"C:\My Env\python.exe")
    assert pip_install("onnx") == r'"C:\My Env\python.exe" -m pip install onnx'
    for file in Path(steadydet.__file__).parent.rglob("*.py"):
        assert not re.search("(?<!-m )pip install", file.read_text(encoding="utf-8")), file
