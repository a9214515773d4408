"""Tracing is slow, so two families are traced here; STEADYDET_TEST_ALL=1 adds the others."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
import tiny
from PIL import Image
from safetensors.torch import save_file

import steadydet
from benchmarks.peers import onnx_client
from steadydet.cli.main import run
from steadydet.core.classes import Category
from steadydet.core.coco_classes import COCO_CLASSES
from steadydet.core.reporter import SILENT
from steadydet.data.dataset import open_split
from steadydet.data.options import DataOptions
from steadydet.inference import export_job
from steadydet.inference.export_accuracy import Int8Data
from steadydet.memory.usage import process_bytes
from steadydet.models.exporting import check, graph, running, tensorrt
from steadydet.models.exporting.metadata import metadata
from steadydet.models.exporting.variant import PLAIN
from steadydet.models.spec import SPEC_KEY, stored_spec
from steadydet.models.weights.files import Weights
from steadydet.run_folder.folder import local_weights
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

    def export_here(task, events):
        return export_job.write_onnx(task, events) | {"peak_ram_bytes": 1}

    monkeypatch.setattr("steadydet.api.export.export_within", export_here)


@pytest.mark.parametrize("family", TRACED)
def test_the_file_finds_what_pytorch_does_at_any_size(family, tmp_path):
    model = tiny.model(family, max_dets=10)
    steadydet.export(saved(model, tmp_path), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    rng = np.random.default_rng(0)
    for size in [(301, 200), (33, 97), (64, 64), (500, 70), (1, 1), (900, 2)]:
        pixels = rng.integers(0, 256, (*size[::-1], 3), np.uint8)
        expected = running.detect(model, Image.fromarray(pixels))
        found = dict(zip(expected, session.run(None, {"image": pixels}), strict=True))
        agreement = check.compare(expected, found, size)
        assert min(size) < 3 or (agreement.passes() and agreement.detections), agreement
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
    monkeypatch.setattr(graph, "whole_graph", lambda model, variant: traced)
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
    monkeypatch.setattr(graph, "whole_graph", lambda model, variant: traced)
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
    assert check.compare(one, one, (9, 9)).passes()
    assert not check.compare(one, one | {"masks": one["masks"][:, ::-1]}, (9, 9)).passes()
    assert not check.compare(one, {k: v.repeat(2, axis=0) for k, v in one.items()}, (9, 9)).passes()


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

    def stop(built, *_):
        specs.append(built.spec)
        raise KeyboardInterrupt

    monkeypatch.setattr(check, "make_trials", stop)
    options = ["--set=detr.class_ids=raw", "--set=detr.eval_layer=0", "--threshold=0.4"]
    run(["export", str(saved(model, tmp_path)), str(tmp_path / "a.onnx"), *options])
    assert [own["id"] for own in metadata(specs[0])["classes"]] == list(range(80))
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


def suppressed_by_the_caller(outputs, image, spec):
    boxes, scores, ids, _ = (column[outputs[-1] == image] for column in outputs)
    rows = onnx_client.suppressed(boxes, scores, ids, spec.nms_iou, spec.max_dets)
    return {"boxes": boxes[rows], "scores": scores[rows], "class_ids": ids[rows]}


def test_a_half_file_with_no_nms_takes_any_number_of_images(exported, tmp_path, in_this_process):
    weights, plain = shutil.copy(exported[0], tmp_path), exported[1]
    least = np.array([0.0, 1.0, 0.0])
    rows = {"threshold": 0.5, "classes": [{"threshold": value} for value in least]}
    store_thresholds(Path(weights), CLASSES, rows, SILENT)
    options = ["--half", "--no-nms", "--batch=dynamic", "--threshold=best"]
    assert run(["export", str(weights), str(tmp_path / "model.onnx"), *options]) == 0
    file = onnx.load(tmp_path / "model.onnx")
    assert "NonMaxSuppression" not in {node.op_type for node in file.graph.node}
    assert (tmp_path / "model.onnx").stat().st_size < 0.7 * plain["bytes"]
    session, model = (
        onnxruntime.InferenceSession(file.SerializeToString()),
        tiny.model("ssdlite", classes=CLASSES, max_dets=1000),
    )
    pictures = [check._picture(90, 70, seed) for seed in range(3)]
    outputs = session.run(None, {"images": np.stack(pictures)})
    assert len(set(np.bincount(outputs[-1]))) == 1 and not outputs[1][outputs[2] == "b"].any()
    for image, picture in enumerate(pictures):
        found = suppressed_by_the_caller(outputs, image, model.spec)
        expected = running.detect(model, picture, None, least)
        agreement = check.compare(expected, found, (90, 70), check.FLOAT16)
        assert agreement.detections and agreement.passes(check.FLOAT16), agreement


def test_an_int8_file_for_tensorrt_keeps_the_models_ap(trained, shapes, tmp_path, in_this_process):
    file = tmp_path / "model.onnx"
    result = steadydet.export(trained, file, runtime="tensorrt", batch=2, int8=True)
    cost = result["int8"]
    assert (cost["calibration_images"], cost["scored_images"]) == (4, 10)
    assert cost["file_ap"]["segm"] > cost["pytorch_ap"]["segm"] - 0.02 > 0.1
    written = onnx.load(file)
    shapes_in = [
        [side.dim_value for side in v.type.tensor_type.shape.dim] for v in written.graph.input
    ]
    assert shapes_in == [[2, 0, 0, 3], [2, 2]]
    stored = {value.data_type for value in written.graph.initializer}
    assert onnx.TensorProto.INT8 in stored and onnx.TensorProto.UINT8 not in stored
    photo = shapes / "train/0001.jpg"
    best = max(onnx_client.Detector(file)(photo), key=lambda detection: detection[1])
    expected = steadydet.load(trained, device="cpu").predict(photo, threshold=0.1)
    assert np.abs(expected.xyxy - best[0]).max(axis=1).min() < 2


def test_an_int8_file_that_loses_too_much_is_refused(trained, shapes):
    spec = stored_spec(local_weights(trained))
    split = open_split(shapes / "train/_annotations.coco.json", DataOptions())
    data = Int8Data(spec, PLAIN, split, SILENT)
    assert not set(data.calibrating.images) & set(data.scored.images)
    data.refuse_loss({"bbox": 0.5, "segm": 0.5}, {"bbox": 0.6, "segm": 0.481})
    with pytest.raises(steadydet.SteadydetError, match=r"segm AP .* from 0.500 to 0.479"):
        data.refuse_loss({"bbox": 0.5, "segm": 0.5}, {"bbox": 0.6, "segm": 0.479})


def test_the_plain_file_fails_tensorrts_list(exported):
    obstacles = set(tensorrt.obstacles(onnx.load(exported[1]["file"])))
    assert {"Resize with this antialias", "Resize on uint8", "Gather on string"} <= obstacles


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("faster-rcnn", {"nms": False}, "needs NMS between its two stages"),
        ("mask-rcnn-c4", {"runtime": "tensorrt"}, "ranks more anchors at once"),
        ("rtdetr", {"nms": False}, "uses no NMS"),
        ("rfdetr", {"int8": True}, r"convolutions, which hold only \d+%"),
        ("fcos", {"int8": True}, "name the images to score with --data"),
        ("fcos", {"int8": True, "data": "shapes"}, "too little to show what int8 would cost"),
        ("fcos", {"int8": True, "half": True}, "not both"),
        ("fcos", {"data": "shapes"}, "Only --int8 reads data"),
        ("fcos", {"batch": 0}, "from 1 to 9,999, or dynamic"),
    ],
)
def test_a_variant_that_cannot_be_made_says_why(
    family, options, message, shapes, tmp_path, in_this_process
):
    weights = saved(tiny.model(family), tmp_path)
    options = options | ({"data": shapes} if "data" in options else {})
    with pytest.raises(steadydet.InputError, match=message):
        steadydet.export(weights, tmp_path / "model.onnx", **options)
    assert list(tmp_path.iterdir()) == [weights]


@pytest.mark.skipif(len(TRACED) == 1, reason="tracing is slow; set STEADYDET_TEST_ALL=1")
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_takes_a_batch_in_half_precision(family, tmp_path, in_this_process):
    model = tiny.model(family, max_dets=10)
    runtime = None if model.spec.parsed_name.single_map else "tensorrt"
    options = {"batch": "dynamic", "half": True, "runtime": runtime}
    result = steadydet.export(saved(model, tmp_path), tmp_path / "model.onnx", **options)
    assert sum(trial["agreeing"] for trial in result["check"]) > 20
