"""Tracing is slow, so two families are traced here; STEADYDET_TEST_ALL=1 adds the others."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
import tiny
from PIL import Image
from safetensors.torch import save_file

import steadydet
from steadydet.cli.main import run
from steadydet.core.classes import Category
from steadydet.core.coco_classes import COCO_CLASSES
from steadydet.core.reporter import SILENT
from steadydet.inference import export_job
from steadydet.memory.usage import process_bytes
from steadydet.models.exporting import check, graph
from steadydet.models.spec import SPEC_KEY
from steadydet.models.weights.files import Weights
from steadydet.run_folder.thresholds import store_thresholds

CLASSES = [Category("a", "<b>é</b>"), Category("b", "=1+1"), Category(7, None)]
TRACED = list(tiny.FAMILIES) if os.environ.get("STEADYDET_TEST_ALL") else ["mask-rcnn-c4"]


def saved(model, folder):
    tensors = {key: own.contiguous().clone() for key, own in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", {SPEC_KEY: model.spec.model_dump_json()})
    return folder / "model.safetensors"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """An SSDLite that finds nothing at its threshold."""
    folder = tmp_path_factory.mktemp("exported")
    weights = saved(tiny.model("ssdlite", classes=CLASSES), folder)
    return weights, steadydet.export(weights, folder / "new" / "model.onnx", threshold=0.9)


@pytest.fixture
def in_this_process(monkeypatch):
    """Lets a test's patches reach the export."""

    def export_here(source, file, options, ram, events):
        return export_job.write_onnx(source, file, options, ram, 0, events) | {"peak_ram_bytes": 1}

    monkeypatch.setattr("steadydet.api.export.export_within", export_here)


@pytest.mark.parametrize("family", TRACED)
def test_the_file_finds_what_pytorch_does_at_any_size(family, tmp_path):
    model = tiny.model(family, max_dets=10)
    steadydet.export(saved(model, tmp_path), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    rng = np.random.default_rng(0)
    for size in [(301, 200), (33, 97), (64, 64), (500, 70), (1, 1), (900, 2)]:
        pixels = rng.integers(0, 256, (*size[::-1], 3), np.uint8)
        expected = check.detect(model, Image.fromarray(pixels))
        found = dict(zip(expected, session.run(None, {"image": pixels}), strict=True))
        agreement = check.compare(expected, found, size)
        assert min(size) < 3 or (agreement.passes and agreement.detections), agreement
    options = onnxruntime.SessionOptions()
    threshold = onnxruntime.OrtValue.ortvalue_from_numpy(np.array(1, np.float32))
    options.add_initializer("score_threshold", threshold)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    assert {len(own) for own in session.run(None, {"image": pixels})} == {0}


def test_the_file_describes_itself_and_is_checked_though_it_finds_nothing(exported):
    weights, result = exported
    assert [own["agreeing"] > 50 for own in result["check"]] == [True, True, True, False]
    onnx.checker.check_model(result["file"], full_check=True)
    session = onnxruntime.InferenceSession(result["file"])
    recorded = session.get_modelmeta().custom_metadata_map
    classes = [(own["id"], own["name"]) for own in json.loads(recorded["classes"])]
    assert classes == [("a", "<b>é</b>"), ("b", "=1+1"), ("7", None)]
    assert json.loads(recorded["preprocessing"])["size"] == [64, 96]
    boxes, _, _ = session.run(None, {"image": np.zeros((50, 70, 3), np.uint8)})
    assert boxes.shape == (0, 4)
    assert b"site-packages" not in (weights.parent / "new" / "model.onnx").read_bytes()


def test_the_file_can_keep_each_class_from_its_best_threshold(
    exported, tmp_path, monkeypatch, in_this_process
):
    weights, result = exported
    traced, inputs = onnx.load(result["file"]), {"image": np.asarray(check._picture(90, 70, 0))}
    (lowest,) = (value for value in traced.graph.initializer if value.name == "score_threshold")
    lowest.CopyFrom(onnx.numpy_helper.from_array(np.array(0, np.float32), lowest.name))
    _, scores, ids = onnxruntime.InferenceSession(traced.SerializeToString()).run(None, inputs)
    least = {"a": 1.0, "b": 1.0, "7": 1.0} | {ids[0]: float(np.median(scores[ids == ids[0]]))}
    rows = {"threshold": 0.5, "classes": [{"threshold": value} for value in least.values()]}
    store_thresholds(weights, CLASSES, rows, SILENT)
    monkeypatch.setattr(graph, "whole_graph", lambda model: traced)
    options = {"threshold": "best", "set": ["one_stage.score_threshold=0"]}
    session = onnxruntime.InferenceSession(
        steadydet.export(weights, tmp_path / "model.onnx", **options)["file"]
    )
    boxes, kept, _ = session.run(None, inputs)
    expected = [score for score, key in zip(scores, ids, strict=True) if score >= least[key]]
    assert kept.tolist() == expected and 0 < len(boxes) == len(kept) < len(scores)
    recorded = session.get_modelmeta().custom_metadata_map["class_thresholds"]
    assert json.loads(recorded) == list(least.values())


@pytest.mark.parametrize("fault", [None, "corner_axes", "ids_by_label"])
def test_only_a_right_graph_replaces_an_earlier_export(
    exported, fault, tmp_path, monkeypatch, capsys, in_this_process
):
    weights, result = exported
    traced, out = onnx.load(result["file"]), tmp_path / "model.onnx"
    earlier = traced.SerializeToString()[:100]
    out.write_bytes(earlier)
    for own in traced.graph.initializer:
        if own.name == fault:
            own.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(own)[::-1], fault))
    monkeypatch.setattr(graph, "whole_graph", lambda model: traced)
    status = run(["export", str(weights), str(out), "--threshold", "0.9"])
    printed = capsys.readouterr()
    if fault:
        assert (status, out.read_bytes()) == (1, earlier) and "nothing was written" in printed.err
    else:
        assert status == 0 and "in place of an earlier export" in printed.out
    assert list(tmp_path.iterdir()) == [out]


def test_masks_and_extra_detections_count_in_the_check():
    one = {"boxes": np.ones((1, 4)), "scores": np.ones(1), "class_ids": np.ones(1)}
    one["masks"] = np.eye(4)[None]
    assert check.compare(one, one, (9, 9)).passes
    assert not check.compare(one, one | {"masks": one["masks"][:, ::-1]}, (9, 9)).passes
    assert not check.compare(one, {k: v.repeat(2, axis=0) for k, v in one.items()}, (9, 9)).passes


def test_refusals(exported, tmp_path, monkeypatch):
    weights, other = exported[0], tmp_path / "other.onnx"
    other.write_text("someone's")
    for out, message in [(other, "did not write it"), (tmp_path, ".onnx"), (weights, ".onnx")]:
        with pytest.raises(steadydet.InputError, match=message):
            steadydet.export(weights, out)
    with pytest.raises(steadydet.DoesNotFitError, match=r"Use --ram \d+M"):
        steadydet.export(weights, tmp_path / "model.onnx", ram="300M")
    monkeypatch.setattr("steadydet.api.export.find_spec", lambda name: name != "onnxruntime")
    with pytest.raises(steadydet.InputError, match=r"needs onnxruntime.*steadydet\[onnx\]"):
        steadydet.export(weights, tmp_path / "model.onnx")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["someone's"]


def test_the_ids_of_a_file_that_names_no_classes_can_be_stated(
    tmp_path, monkeypatch, in_this_process
):
    model, specs = tiny.model("rtdetr", classes=COCO_CLASSES), []
    guessed = Weights(tmp_path / "a.pth", model.state_dict(), model.spec, guessed_classes=True)
    monkeypatch.setattr("steadydet.inference.stored_model.find_weights", lambda *_: guessed)

    def stop(built, class_thresholds):
        specs.append(built.spec)
        raise KeyboardInterrupt

    monkeypatch.setattr(check, "make_trials", stop)
    options = ["--set=detr.class_ids=raw", "--set=detr.eval_layer=0", "--threshold=0.4"]
    run(["export", str(saved(model, tmp_path)), str(tmp_path / "a.onnx"), *options])
    assert [own["id"] for own in graph.metadata(specs[0])["classes"]] == list(range(80))
    assert (specs[0].detr.eval_layer, specs[0].score_threshold) == (0, 0.4)


def test_an_export_that_outgrows_its_estimate_is_ended_inside_the_budget(
    exported, tmp_path, monkeypatch
):
    """The child imports this onnxruntime, which grows without end."""
    (tmp_path / "site").mkdir()
    hog = "import time\nheld = []\nwhile True:\n held.append(b'x' * 2**21)\n time.sleep(0.002)\n"
    (tmp_path / "site" / "onnxruntime.py").write_text(hog)
    start = f"import sys; sys.path.insert(0, {str(tmp_path / 'site')!r}); "
    start += "from steadydet.cli.main import main; main()"
    command = [sys.executable, "-c", start, "export", exported[0], tmp_path / "a.onnx", "--ram=1G"]
    peak = 0
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(map(process_bytes, [process, *process.children(True)])))
            time.sleep(0.02)
        message = process.stderr.read()
    assert process.returncode == 3 and re.search(r"exporting ended.*Use --ram 1\d{3}M", message)
    assert 0.8 * 2**30 < peak <= 2**30
    assert [path.name for path in tmp_path.iterdir()] == ["site"]
