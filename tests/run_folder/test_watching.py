"""`eval --watch`. The watcher is a thread here, and the two sides talk through files alone."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny

import steadydet
from steadydet.config.schema import Config
from steadydet.core.reporter import SILENT
from steadydet.report.events import Events
from steadydet.run_folder import watch_link
from steadydet.run_folder.folder import Record, RunFolder
from steadydet.run_folder.standings import Standings
from steadydet.run_folder.watch_link import Verdict, WatchFolder
from steadydet.run_folder.watching import Watch
from steadydet.training.loop import Training

EVERY_STEP = {"checkpoint": {"minutes": 1e-9, "keep": 1}}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def watched(patch, settings, before_step=lambda run: None, **options):
    """Start the watcher first, and hold the run's first step until it has joined."""
    real = Training._step

    def step(self):
        if not self._record.step:
            wait_until(lambda: watcher.done() or (settings["out"] / "watch/watcher.json").exists())
            self._standings.hear_watcher(now=True)
        before_step(self)
        real(self)

    patch.setattr(Training, "_step", step)
    options |= {"watch": True, "device": "cpu", "precision": "fp32", "set": {"workers": 0}}
    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(steadydet.evaluate, settings["out"], **options)
        return steadydet.train(**settings), watcher.result()


def script_scores(patch, score_of_step, before_post=lambda step: None):
    real = Watch.post

    def post(self, step, result, seconds):
        before_post(step)
        result["metrics"]["segm"]["AP"] = score_of_step(step)
        real(self, step, result, seconds)

    patch.setattr(Watch, "post", post)


def until_scored(run):
    def heard():
        run._standings.hear_watcher(now=True)
        return run._record.step in (0, *run._record.scored)

    wait_until(heard)


def test_its_scores_are_the_runs_own_and_the_run_stops_evaluating(shapes, tmp_path, monkeypatch):
    settings = tiny.options(shapes / "train", tmp_path / "a", steps=3, eval_every=1, val_split=0.3)
    steadydet.train(**settings | {"out": tmp_path / "b"})
    summary, result = watched(monkeypatch, settings | EVERY_STEP, until_scored)
    helped, alone = (tiny.events(tmp_path / name, "evaluation") for name in "ab")
    assert [event["by"] for event in helped[:2]] == ["watcher", "watcher"]
    assert [(e["step"], e["metrics"]) for e in helped] == [(e["step"], e["metrics"]) for e in alone]
    assert (result["step"], result["run_status"], summary["evaluations"]) == (3, "completed", 3)


def test_it_picks_the_best_and_stops_a_run_with_no_validation(shapes, tmp_path, monkeypatch):
    script_scores(monkeypatch, lambda step: 0.9 if step == 2 else 0.1)
    settings = tiny.options(shapes / "train", tmp_path, steps=50, val_split=0, patience=2)
    settings["eval_every"] = 1
    summary, result = watched(monkeypatch, settings | EVERY_STEP, until_scored, data=shapes)
    assert (summary["status"], result["run_status"]) == ("early_stopped", "early_stopped")
    assert (summary["best_step"], summary["metrics"]["segm"]["AP"]) == (2, 0.9)
    assert summary["steps"] == result["step"] == 5
    assert [p.name for p in sorted((tmp_path / "checkpoints").glob("step-*"))] == [
        "step-00000002",
        "step-00000005",
    ]


def test_a_slow_watcher_skips_ahead_and_its_checkpoint_is_kept(shapes, tmp_path, monkeypatch):
    def until_claimed(run):
        if run._record.step == 1:
            claim = tmp_path / "watch" / "watcher.json"
            wait_until(lambda: json.loads(claim.read_text())["scoring"] == 1)

    def until_the_end(step):
        wait_until(lambda: 6 in RunFolder(tmp_path).read().scored)

    script_scores(monkeypatch, lambda step: 0.9 if step == 1 else 0.0, until_the_end)
    settings = tiny.options(shapes, tmp_path, steps=6, **EVERY_STEP)
    summary, result = watched(monkeypatch, settings, until_claimed)
    assert [entry["step"] for entry in result["scored"]] == [1, 6]
    assert summary["best_step"] == 1
    assert (tmp_path / "checkpoints" / "step-00000001" / "model.safetensors").exists()


def test_a_watcher_that_dies_hands_evaluation_back(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(watch_link, "SILENT_SECONDS", 0.5)
    settings = tiny.options(shapes, tmp_path, steps=1, eval_every=1)
    steadydet.train(**settings)
    (tmp_path / "watch").mkdir()
    last_words = {"yardstick": RunFolder(tmp_path).read().yardstick, "scoring": 1}
    (tmp_path / "watch" / "watcher.json").write_text(json.dumps(last_words))
    with monkeypatch.context() as patch:  # What a watcher left long ago is no watcher at all.
        patch.setattr(watch_link, "SILENT_SECONDS", 600)
        assert steadydet.train(**settings | {"steps": 3})["evaluations"] == 3
    monkeypatch.setattr(watch_link, "is_held", lambda lock: True)  # This one hangs.
    real = Training._step
    monkeypatch.setattr(Training, "_step", lambda self: (time.sleep(0.6), real(self)))
    assert steadydet.train(**settings | {"steps": 5})["evaluations"] == 5
    assert "The watcher is gone." in [event["message"] for event in tiny.events(tmp_path, "note")]


def test_a_killed_run_ends_the_watch_and_other_data_feeds_nothing(
    trained, shapes, tmp_path, monkeypatch, capsys
):
    run = shutil.copytree(trained, tmp_path / "run")
    RunFolder(run).mark("running")
    real = Watch.steps

    def steps(self, pause):
        monkeypatch.setattr(watch_link, "SILENT_SECONDS", 0.1)
        return real(self, pause)

    monkeypatch.setattr(watch_link, "SILENT_SECONDS", 600)
    monkeypatch.setattr(Watch, "steps", steps)
    result = steadydet.evaluate(run, shapes / "valid", watch=True)
    assert (result["run_status"], result["images"], len(result["scored"])) == ("killed", 5, 1)
    assert "do not count toward" in capsys.readouterr().err
    assert not (run / "watch").exists()


def test_what_cannot_be_watched(trained):
    with pytest.raises(steadydet.InputError, match="is not one"):
        steadydet.evaluate(max((trained / "checkpoints").glob("step-*")), watch=True)
    with pytest.raises(steadydet.InputError, match="--save-detections"):
        steadydet.evaluate(trained, watch=True, save_detections="x.json")


def test_late_and_frequent_scores_do_not_use_up_patience(tmp_path):
    kept = [50, 52, 54, 80, 100, 160]
    record = Record(requested={}, resolved={}, data_digests={}, kept=kept, yardstick="ours")
    standings = Standings(record, Config(data="d"), RunFolder(tmp_path), Events())
    standings.spacing, files, used = lambda seconds: 20, WatchFolder(tmp_path), []
    files.path.mkdir()
    for step, score in ((50, 0.3), (52, 0.2), (54, 0.2), (100, 0.5), (80, 0.4), (160, 0.4)):
        result = {"metrics": {"bbox": {"AP": score, "AP50": 1}}, "protocol": "coco"}
        result |= {"images": 1, "estimate": False}
        files.post(Verdict(step=step, yardstick="ours", seconds=1, result=result))
        standings.hear_watcher(now=True)
        used.append(record.evaluations_since_best)
    assert (used, record.best.step) == ([0, 0, 0, 0, 0, 1], 100)


def test_a_watcher_gives_a_stopped_run_time_to_resume(trained, tmp_path):
    folder = RunFolder(shutil.copytree(trained, tmp_path / "run"))
    folder.mark("interrupted")
    watch = Watch(folder.path, SILENT)
    assert not watch._has_ended(folder.read())
    for status, ended in (("running", False), ("interrupted", True)):
        folder.mark(status)
        assert watch._has_ended(folder.read()) == ended
