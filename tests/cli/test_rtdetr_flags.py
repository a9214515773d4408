"""A project run with the command lines of RT-DETR's tools/train.py, and its .pth files."""

import functools
import http.server
import json
import threading
from pathlib import Path

import pytest
import tiny
import torch
from notes import Notes
from rtdetr_projects import project, upstream_state
from safetensors.torch import save_file

from steadydet import InputError
from steadydet.cli.main import run
from steadydet.cli.rtdetr_flags import rewrite
from steadydet.config.load import load_config
from steadydet.core.classes import Category
from steadydet.core.coco_classes import COCO_CLASSES
from steadydet.core.reporter import SILENT
from steadydet.inference.stored_model import find_weights
from steadydet.models.build import build
from steadydet.models.weights.files import read_weights, with_stated_labels
from steadydet.models.weights.rtdetr_files import upstream_spec
from steadydet.report.events import Events
from steadydet.runtime.ranks import Ranks
from steadydet.training.assignment import read_assignment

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


def rewritten(*arguments):
    return rewrite(["train", "-c", "configs/mine.yml", *arguments], SILENT)


def test_a_pth_file_loads_whole_with_its_ema_weights(checkpoint):
    model, file = checkpoint
    weights = read_weights(file)
    assert (weights.spec.name, weights.spec.detr.decoder_layers, weights.spec.detr.expansion) == (
        "rtdetrv2-r18",
        2,
        0.5,
    )
    torch.testing.assert_close(
        build(weights.spec, weights, 1, SILENT).state_dict(), model.state_dict()
    )


def test_a_pth_file_with_code_in_it_is_refused(tmp_path):
    torch.save({"ema": {"module": {}}, "config": Path("x")}, tmp_path / "a.pth")
    with pytest.raises(InputError, match="code in a weights file is never run"):
        read_weights(tmp_path / "a.pth")


def test_the_config_says_what_a_pth_files_labels_stand_for(checkpoint):
    weights = read_weights(checkpoint[1])
    weights = weights._replace(spec=weights.spec.changed(classes=COCO_CLASSES))

    def twelfth(**settings):
        return with_stated_labels(weights, settings, SILENT).spec.classes[11]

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
        assert find_weights(address, SILENT).spec.name == "rtdetrv2-r18"
    assert find_weights(address, SILENT).spec.name == "rtdetrv2-r18"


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
    other = "val_dataloader.dataset.{}=dataset/train/{}"
    other = [other.format("ann_file", "_annotations.coco.json"), other.format("img_folder", "")]
    scoring = rewritten("-r", "output/best.pth", "--test-only", "-u", *other)
    assert scoring[:3] == [
        "eval",
        "output",
        f"--data={Path('dataset/train/_annotations.coco.json')}",
    ]
    Path("own.yaml").write_text("data: dataset\nout: output")
    assert rewrite(["train", "own.yaml", "--test-only"], SILENT) == ["eval", "output"]
    assert "--weights=output" in rewritten("-t", "output/best.pth")


def test_test_only_scores_a_pth_file_by_the_configs_data_and_ids(command, checkpoint):
    scores, said = command("-r", checkpoint[1], "--test-only", "--save-detections=d.json", *QUICK)
    assert (scores["images"], scores["max_dets"]) == (5, 300)
    assert "has no class 0;" in said
    assert {found["category_id"] for found in json.loads(Path("d.json").read_text())} == {1, 2, 3}


def test_flags_that_cannot_work_are_explained(command):
    assert "Keep one" in command("-r", "a.pth", "-t", "b.pth", status=2)[1]
    assert "Keep one" in command("-t", "a.pth", "--weights", "coco", status=2)[1]
    scoring = ["-r", "a.pth", "--test-only", "-u"]
    assert "act can only be silu" in command(*scoring, "HybridEncoder.act=relu", status=2)[1]
    assert "was not found" in command(*scoring, "val_dataloader.dataset.ann_file=x", status=2)[1]
    assert "Name a checkpoint" in command("--test-only", status=2)[1]
    assert "key=value" in command("-u", "epoches", status=2)[1]


def test_test_only_takes_the_configs_weights_and_our_settings_and_needs_no_training_set(command):
    updates = ["resume=a.pth", "train_dataloader.dataset.ann_file=gone.json"]
    scoring = rewritten("--test-only", "--set", "detr.class_ids=coco", "-u", *updates)
    assert (scoring[1], scoring[-1]) == ("a.pth", "--set=detr.class_ids=coco")


def test_a_pth_file_gives_the_model_when_none_is_named(checkpoint, shapes):
    config = load_config(None, {"data": shapes, "weights": str(checkpoint[1])})
    with Events(quiet=True) as events:
        assert read_assignment(config, None, Ranks(), events).name.text == "rtdetrv2-r18"


def test_a_v2_file_shows_its_points_and_heads():
    state = upstream_state(tiny.model("rtdetr", "rtdetrv2-r18", **SHAPE | {"decoder_heads": 4}))
    spec = upstream_spec(state)
    assert (spec.detr.decoder_heads, spec.detr.points) == (4, 4)
    uneven = torch.tensor([1 / count for count in (3, 6, 3) for _ in range(count)])
    state |= {key: uneven for key in state if key.endswith("num_points_scale")}
    with pytest.raises(ValueError, match="num_points differ by level"):
        upstream_spec(state)


@pytest.mark.parametrize(
    ("size", "line"),
    [
        (None, "has no preprocessor_config.json"),
        ({"max_height": 64, "max_width": 64}, "stretches images here"),
        ({"height": 64, "width": 64}, ""),
    ],
)
def test_a_transformers_folder_says_where_its_preprocessing_is_not_followed(
    checkpoint, tmp_path, size, line
):
    checkpoint[0].write_companions(tmp_path)
    save_file({"model.decoder.layers.0.x": torch.zeros(1)}, tmp_path / "model.safetensors")
    (tmp_path / "preprocessor_config.json").unlink()
    if size:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": size}))
    said = Notes()
    with_stated_labels(find_weights(str(tmp_path), SILENT), {}, said)
    assert [line in note for note in said] == [True] * bool(line)
