"""A project run with the command lines of RT-DETR's tools/train.py, and its .pth files."""

import functools
import http.server
import json
import threading
from pathlib import Path

import pytest
import tiny
import torch
from rtdetr_projects import project, upstream_state

from steadydet import InputError
from steadydet.cli.main import run
from steadydet.core.classes import Category
from steadydet.core.coco_classes import COCO_CLASSES
from steadydet.models.build import build
from steadydet.models.detr_start import with_stated_labels
from steadydet.models.weight_files import read_weights
from steadydet.run.startup import find_weights

SHAPE = {"encoder_channels": 16, "channels": 32, "expansion": 0.5, "queries": 20}
SHAPE |= {"encoder_heads": 8, "decoder_heads": 8}
QUICK = ["-d", "cpu", "--precision=fp32", "--set=workers=0", "--set=report.html=false"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    classes, file = [Category(n, None) for n in range(4)], tmp_path_factory.mktemp("pth") / "a.pth"
    model = tiny.model("rtdetr", "rtdetrv2-r18", classes, **SHAPE)
    state = upstream_state(model)
    raw = {key: torch.zeros(()).expand_as(tensor) for key, tensor in state.items()}
    torch.save({"model": raw, "ema": {"module": state, "updates": 5}, "last_epoch": 3}, file)
    return model, file


@pytest.fixture
def command(shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    project(tmp_path, shapes)

    def call(*arguments, status=0):
        assert run(["train", "-c", "configs/mine.yml", *map(str, arguments), "--json"]) == status
        printed = capsys.readouterr()
        return json.loads(printed.out), printed.err

    return call


def test_a_pth_file_loads_whole_with_its_ema_weights(checkpoint):
    model, file = checkpoint
    weights = read_weights(file)
    assert (weights.spec.name, weights.spec.decoder_layers, weights.spec.expansion) == (
        "rtdetrv2-r18",
        2,
        0.5,
    )
    torch.testing.assert_close(
        build(weights.spec, weights, 1, print).state_dict(), model.state_dict()
    )


def test_a_pth_file_with_code_in_it_is_refused(tmp_path):
    torch.save({"ema": {"module": {}}, "config": Path("x")}, tmp_path / "a.pth")
    with pytest.raises(InputError, match="code in a weights file is never run"):
        read_weights(tmp_path / "a.pth")


def test_the_config_says_what_a_pth_files_labels_stand_for(checkpoint):
    weights = read_weights(checkpoint[1])
    weights = weights._replace(spec=weights.spec.changed(classes=COCO_CLASSES))

    def twelfth(**settings):
        return with_stated_labels(weights, settings, print).spec.classes[11]

    assert twelfth(class_ids="coco", num_classes=80) == (13, None)
    assert twelfth(class_ids="raw", num_classes=80) == (11, None)
    assert twelfth(class_ids="raw", num_classes=3) == twelfth() == (13, "stop sign")


def test_weights_come_from_a_web_address_once(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(
        http.server.SimpleHTTPRequestHandler, directory=checkpoint[1].parent
    )
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/a.pth"
        assert find_weights(address, print).spec.name == "rtdetrv2-r18"
    assert find_weights(address, print).spec.name == "rtdetrv2-r18"


def test_tune_resume_and_test_only(command, checkpoint):
    start = ["-t", checkpoint[1], "--use-amp", "--seed", 0, *QUICK]
    summary, said = command(*start, "-u", "epoches=1", "num_classes=80")
    assert (summary["steps"], summary["evaluations"], summary["run"]) == (2, 1, "output")
    assert "write num_classes: 4 and remap_mscoco_category: False" in said
    summary, _ = command("-r", "output/last.pth", *start[2:], "-u", "epoches=2", "num_classes=80")
    assert (summary["steps"], summary["evaluations"]) == (4, 2)
    rates = [event["lr"] for event in tiny.events(Path("output"), "step")]
    assert rates == pytest.approx([5e-5, 1e-4, 5e-5, 5e-5])
    scores, _ = command("-r", "output/best.pth", "--test-only", *QUICK)
    assert scores["metrics"] == summary["metrics"]


def test_test_only_scores_a_pth_file_by_the_configs_data_and_ids(command, checkpoint):
    scores, said = command("-r", checkpoint[1], "--test-only", "--save-detections=d.json", *QUICK)
    assert (scores["images"], scores["max_dets"]) == (5, 300)
    assert "has no class 0;" in said
    assert {found["category_id"] for found in json.loads(Path("d.json").read_text())} == {1, 2, 3}


def test_flags_that_cannot_work_are_explained(command):
    assert "Keep one" in command("-r", "a.pth", "-t", "b.pth", status=2)[1]
    assert "Name a checkpoint" in command("--test-only", status=2)[1]
    assert "key=value" in command("-u", "epoches", status=2)[1]
