import inspect
import json
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import tiny
import typer
from PIL import Image

import steadydet
from steadydet.api import demo
from steadydet.cli.main import app, run

COMMANDS = typer.main.get_command(app).commands


@pytest.fixture
def data(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(shapes, tmp_path / "data")


def remove_image(data):
    (data / "valid" / "0004.jpg").unlink()


def cut_json(data):
    labels = data / "train" / "_annotations.coco.json"
    labels.write_bytes(labels.read_bytes()[:3000])


@pytest.mark.parametrize(
    ("damage", "arguments", "words"),
    [
        (remove_image, [], ["0004.jpg", "missing"]),
        (cut_json, [], ["_annotations.coco.json", "line", "broken JSON"]),
        (None, ["--batsh", "2"], ["--batsh", "--batch"]),
        (None, ["--set", "optimiser.lr=1"], ["optimiser.lr", "optimizer.lr"]),
        (None, ["--model", "yolo"], ["Unknown model 'yolo'", "mask-rcnn-r50"]),
        (None, ["--model", "mask-rcnn-r51"], ["Unknown model 'mask-rcnn-r51'"]),
        (None, ["--weights", "gone.pth"], ["gone.pth does not exist"]),
        (None, ["--batch", "0"], ["batch", "greater than or equal to 1"]),
        (None, ["--batch", "many"], ["--batch", "integer"]),
        (None, ["--ram", "lots"], ["ram", "800M or 2.5G"]),
        (None, ["--steps", "5", "--epochs", "5"], ["not both"]),
        (None, ["--device", "tpu"], ["--device tpu", "cuda"]),
        (None, ["--device", "cuda:99"], ["--device cuda:99"]),
    ],
)
def test_a_mistake_gives_status_2_and_its_cause_before_training(
    damage, arguments, words, data, capsys
):
    if damage:
        damage(data)
    assert run(["train", "--data", "data", "--out", "run", "--json", *arguments]) == 2
    output = capsys.readouterr()
    assert all(word in output.err for word in words), output.err
    assert json.loads(output.out)["error"] in output.err
    assert not (data.parent / "run").exists()


def test_train_plan_eval_and_score_print_one_json_object_or_a_table(data, capsys):
    def as_json(*arguments):
        assert run(arguments) == 0
        return json.loads(capsys.readouterr().out)

    settings = tiny.options("data", "run", steps=2)
    plan = as_json(*tiny.command("plan", settings)[3:])
    assert plan["fits"] is True
    assert (plan["batch"], plan["micro_batch"], plan["vram_bytes"]) == (4, 4, 0)
    assert min(plan["ram_bytes"], plan["step_seconds"], plan["eval_seconds"]) > 0
    assert not (data.parent / "run").exists()
    trained = as_json(*tiny.command("train", settings)[3:])
    where = ["--device", "cpu", "--precision", "fp32", "--save-detections", "found.json"]
    evaluated = as_json("eval", "run", "--data", "data", "--json", *where)
    scored = as_json("score", "data", "found.json", "--max-dets", "10", "--json")
    assert trained["metrics"] == evaluated["metrics"] == scored["metrics"]
    assert evaluated["images"] == scored["images"] == 5
    assert run(["score", "data", "found.json"]) == 0
    assert "triangle" in capsys.readouterr().out


def test_help_and_score_import_no_torch(data):
    (data / "none.json").write_text("[]")
    script = (
        "import sys; from steadydet.cli.main import run;"
        "codes = run(['train', '--help']), run(['score', 'data', 'data/none.json']);"
        "print(codes, 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert done.stdout.splitlines()[-1] == b"(0, 0) False"


@pytest.mark.parametrize(
    ("arguments", "unused"),
    [
        (["--help"], {"numpy", "pydantic", "yaml"}),
        (["check", "data"], {"steadydet.config.load", "steadydet.training"}),
    ],
)
def test_a_light_command_loads_no_more_than_it_uses(arguments, unused, data):
    script = (
        f"import sys; from steadydet.cli.main import run; print(run({arguments}), *sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    status, *loaded = printed.splitlines()[-1].split()
    assert (status, unused & set(loaded)) == ("0", set())


def test_the_demo_says_when_it_is_offline_and_saves_pictures(tmp_path, monkeypatch, capsys):
    def offline(*_):
        raise OSError("no network")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setitem(demo.SETTINGS, "steps", 2)
    assert run(["demo", "--out", str(tmp_path), "--device", "cpu"]) == 0
    output = capsys.readouterr()
    assert "trains from scratch" in output.err
    assert str(tmp_path / "predictions") in output.out
    pictures = sorted((tmp_path / "predictions").iterdir())
    assert len(pictures) == 8
    with Image.open(pictures[0]) as picture:
        assert picture.size == (384, 384)


def test_doctor_and_version(capsys):
    assert run(["doctor"]) == run(["--version"]) == 0
    output = capsys.readouterr().out
    assert "Default RAM budget" in output
    assert output.endswith(f"steadydet {steadydet.__version__}\n")


def test_an_unknown_python_option_is_an_input_error(shapes):
    with pytest.raises(steadydet.InputError, match="Did you mean batch"):
        steadydet.train(data=shapes, batch_size=2)


def test_help_lists_options_under_headings_and_switches_with_no_value(capsys):
    assert run(["--help"]) == run(["eval", "--help"]) == 0
    printed = capsys.readouterr().out
    assert "steadydet eval [OPTIONS] MODEL" in printed and "Resources:\n  --ram SIZE" in printed
    assert "<" not in printed


def test_a_missing_tracker_is_refused_before_the_data_is_read(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(steadydet.InputError, match=r"steadydet\[wandb\]"):
        steadydet.train(data=tmp_path / "absent", out=tmp_path / "run", set={"report.wandb": True})


@pytest.mark.parametrize("name", sorted(set(COMMANDS) - {"train", "plan", "config"}))
def test_each_parameter_of_a_command_is_one_of_its_function(name):
    function = getattr(steadydet, {"eval": "evaluate", "report": "write_report"}.get(name, name))
    names = {parameter.name for parameter in COMMANDS[name].params} - {"as_json", "show_help"}
    inspect.signature(function).bind(**dict.fromkeys(names))
