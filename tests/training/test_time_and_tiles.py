"""Runs with --time, --tile and --balance."""

import json
import time
from types import SimpleNamespace

import pytest
import tiny

import steadydet
from steadydet.api import train as train_api
from steadydet.cli.main import run
from steadydet.config.load import load_config
from steadydet.training import assignment, loop, startup, timetable


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("30m", 1800), ("1h30m", 5400), ("1.5 H", 5400), (45, 45)]
)
def test_a_time_is_read_and_saved_with_its_unit(text, seconds):
    config = load_config(None, {"data": ".", "time": text})
    assert config.time == seconds and config.model_dump(mode="json")["time"] == f"{seconds}s"


@pytest.mark.parametrize(
    ("given", "cause"), [({"time": "30"}, "like 90s"), ({"time": "1m", "steps": 5}, "not both")]
)
def test_a_doubtful_time_is_refused(given, cause):
    with pytest.raises(steadydet.InputError, match=cause):
        load_config(None, {"data": "."} | given)


@pytest.mark.parametrize("planned_seconds", [4, 40, 120])
def test_a_run_fills_its_time_and_completes_its_schedule(
    planned_seconds, shapes, tmp_path, monkeypatch
):
    """The clock is simulated: a step takes 10 s, whatever the plan measured."""
    now, step, fit = [time.perf_counter()], loop.train_step, startup._steps_in_time
    clock = SimpleNamespace(perf_counter=lambda: now[0], monotonic=time.monotonic)
    for module in (assignment, loop, startup, timetable, train_api):
        monkeypatch.setattr(module, "time", clock)

    def slow_step(*arguments):
        now[0] += 10
        return step(*arguments)

    monkeypatch.setattr(loop, "train_step", slow_step)
    monkeypatch.setattr(startup, "_steps_in_time", lambda a, _, *b: fit(a, planned_seconds, *b))
    options = tiny.options(shapes, tmp_path, "fcos", steps=None, batch=1, time="6m")
    options["schedule"] = {"warmup_steps": 2000}
    summary = steadydet.train(**options)
    rates = [event["lr"] for event in tiny.events(tmp_path, "step")]
    assert summary["status"] == "completed" and 33 <= summary["steps"] <= 37
    assert rates[-1] == pytest.approx(max(rates) / 100)
    assert steadydet.train(**options)["weights_sha256"] == summary["weights_sha256"]
    if planned_seconds == 40:  # A little more time is filled too, however long the run has been.
        assert 47 <= steadydet.train(**options | {"time": "500s"})["steps"] <= 51


def test_a_tiled_run_is_scored_and_predicts_in_tiles(shapes, tmp_path, capsys):
    options = tiny.options(shapes, tmp_path / "run", size=None, tile=64, balance=True, steps=3)
    options["rcnn"] = options["rcnn"] | {"score_threshold": 0.0}
    options["augment"] = {"mosaic": 0.5, "copy_paste": 0.5, "rotate": 0.5}
    summary, trained = steadydet.train(**options), options["out"]
    assert "tiles of 64 pixels, at full resolution" in capsys.readouterr().err
    assert steadydet.evaluate(trained, precision="fp32")["metrics"] == summary["metrics"]
    assert "in tiles of 64 pixels" in capsys.readouterr().err
    model, picture = steadydet.load(trained, threshold=0), shapes / "valid" / "0001.jpg"
    own, stated, whole = (model.predict(picture, tile=t).xyxy.tolist() for t in (None, 64, 0))
    assert own == stated != whole
    with pytest.raises(steadydet.InputError, match="tile: 64 -> 96"):
        steadydet.train(**options | {"tile": 96})


def test_check_and_plan_advise_from_the_data(shapes, tmp_path, capsys):
    assert run(["check", str(shapes), "--size", "32", "--json"]) == 0
    (advice,) = json.loads(capsys.readouterr().out)["advice"]
    assert "hard to learn. Try --size 64,64." in advice
    options = tiny.options(shapes, None, "rfdetr", size=32)
    options["detr"] = options["detr"] | {"queries": 2}
    assert "Try --size" in steadydet.plan(**options)["size_advice"]
    assert "than rfdetr-s has queries (2)" in capsys.readouterr().err
