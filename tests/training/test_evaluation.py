"""When evaluation runs, on what, and what follows from its scores."""

import json
import os
from types import SimpleNamespace

import pytest
import tiny
from notes import Notes

import steadydet
from steadydet.cli.main import run
from steadydet.config.schema import Config
from steadydet.data.loading.loader import Loader
from steadydet.data.shapes import write_shapes
from steadydet.inference.evaluation import Evaluator
from steadydet.metrics import scoring_job
from steadydet.report.events import Events
from steadydet.run_folder.folder import Record, RunFolder
from steadydet.runtime.ranks import Ranks
from steadydet.training.assignment import read_assignment
from steadydet.training.timetable import Task, Timetable


def simulate(shapes, *, forecast, step_seconds, cost, **settings):
    """Run the timetable on a made-up clock. Returns the share after each early evaluation."""
    assignment = read_assignment(
        Config(data=shapes, steps=3000, **settings), None, Ranks(), Events()
    )
    record, said = Record(requested={}, resolved={}, data_digests={}), Notes()
    standings = SimpleNamespace(
        hear_watcher=lambda: None, out_of_patience=False, watched=False, claimed=None
    )
    evaluator = SimpleNamespace(can_rehearse=True)
    times = {"step_seconds": 1, "eval_seconds": forecast, "started": 0}
    timetable = Timetable(assignment, record, standings, evaluator, said, **times)
    seconds, shares = record.seconds, []
    while (task := timetable.next_task()) is not Task.FINISH:
        if task is Task.STEP:
            record.step += 1
            timetable.step_seconds = step_seconds(record.step)
            seconds["train"] += timetable.step_seconds
            continue
        seconds["eval"] += cost * (0.03 if task is Task.REHEARSE else 1)
        timetable.note_cost(cost)
        if task is Task.EVALUATE:
            record.evaluated_step, record.scored = record.step, [record.step]
            shares.append(seconds["eval"] / (seconds["eval"] + seconds["train"]))
    assert record.scored == [3000]
    return shares[:-1], said


@pytest.mark.parametrize("forecast", [1, 50, 100])
@pytest.mark.parametrize("step_seconds", [lambda step: 1, lambda step: 1 if step < 500 else 0.5])
def test_the_share_holds_at_every_moment_whatever_the_forecast(shapes, forecast, step_seconds):
    shares, _ = simulate(shapes, forecast=forecast, step_seconds=step_seconds, cost=50)
    assert len(shares) >= 2 and 0.04 < min(shares) <= max(shares) <= 0.1001


def test_a_fixed_interval_wins_and_warns_once(shapes):
    shares, said = simulate(
        shapes, forecast=50, step_seconds=lambda step: 1, cost=50, eval_every=30
    )
    assert len(shares) == 99
    assert len(said) == 1 and "over half of the clock" in said[0]


def test_a_rehearsal_is_no_evaluation_and_the_interval_is_saved(shapes, tmp_path, monkeypatch):
    write_shapes(tmp_path / "val", images=13, side=64, seed=3)
    real, rehearsals = Evaluator.rehearse, []
    monkeypatch.setattr(
        Evaluator, "rehearse", lambda *given: rehearsals.append(real(*given)) or 1e6
    )
    settings = tiny.options(shapes, tmp_path / "run", val=tmp_path / "val", steps=12, batch=1)
    summary = steadydet.train(**settings, eval_share=0.99)
    assert (len(rehearsals), summary["evaluations"], summary["images"]) == (1, 1, 13)
    assert RunFolder(tmp_path / "run").read().eval_interval >= 10


def test_the_chosen_metric_picks_the_best_and_runs_the_patience(shapes, tmp_path, monkeypatch):
    real, scores = Evaluator.result, iter([(0.1, 0.3), (0.2, 0.6), (0.3, 0.5), (0.4, 0.4)])

    def result(self, scorer):
        found = real(self, scorer)
        found["metrics"]["segm"]["AP"], found["metrics"]["bbox"]["AP50"] = next(scores)
        return found

    monkeypatch.setattr(Evaluator, "result", result)
    settings = tiny.options(shapes, tmp_path, steps=9, eval_every=1, patience=2, metric="bbox.AP50")
    summary = steadydet.train(**settings)
    assert (summary["status"], summary["steps"], summary["best_step"]) == ("early_stopped", 4, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metric": "mAP"}, "name a figure such as AP"),
        ({"metric": "segm.AP", "model": "faster-rcnn-test_resnet"}, "only bbox is scored"),
        ({"metric": "AP75", "protocol": "voc"}, "VOC has one figure"),
        ({"eval_subset": 2.5}, "a number of images, or a share"),
    ],
)
def test_settings_that_cannot_be_scored_are_refused_at_the_start(
    shapes, tmp_path, changes, message
):
    with pytest.raises(steadydet.InputError, match=message):
        steadydet.train(**tiny.options(shapes, tmp_path, **changes))
    assert not (tmp_path / "checkpoints").exists()


def test_a_run_folder_brings_its_validation_images_and_protocol(shapes, tmp_path):
    settings = tiny.options(shapes / "train", tmp_path, val_split=0.3, protocol="voc07", steps=1)
    summary, result = steadydet.train(**settings), steadydet.evaluate(tmp_path, precision="fp32")
    assert (result["images"], result["protocol"], result["estimate"]) == (4, "voc07", False)
    assert (result["metrics"], result["per_class"]) == (summary["metrics"], summary["per_class"])


def test_a_subset_is_labelled_as_an_estimate_everywhere(trained, shapes, tmp_path, capsys):
    assert run(["eval", str(trained), "--data", str(shapes / "train"), "--subset", "0.5"]) == 0
    printed = capsys.readouterr().out
    assert "estimates, from 7 of 14 images" in printed and "95% interval" in printed
    summary = steadydet.train(**tiny.options(shapes, tmp_path, steps=1, eval_subset=3))
    assert "an estimate" in capsys.readouterr().err
    for result in (summary, *tiny.events(tmp_path, "evaluation")):
        assert (result["estimate"], result["images"], result["total_images"]) == (True, 3, 5)
        low, high = result["intervals"]["segm"]["AP"]
        assert low <= result["metrics"]["segm"]["AP"] <= high


def test_workers_do_the_scoring_and_one_that_dies_loses_nothing(trained, monkeypatch):
    expected, here = steadydet.evaluate(trained, set={"workers": 0}), []
    real = scoring_job.Scorer  # Workers import their own.
    monkeypatch.setattr(scoring_job, "Scorer", lambda *given: here.append(1) or real(*given))
    assert steadydet.evaluate(trained, set={"workers": 2})["metrics"] == expected["metrics"]
    assert not here
    offload = Loader.offload
    monkeypatch.setattr(
        Loader, "offload", lambda self, *given: offload(self, os._exit, 9, given[2])
    )
    assert steadydet.evaluate(trained, set={"workers": 1})["metrics"] == expected["metrics"]
    assert len(here) == 14


def test_compare_takes_models_and_files_alike(trained, shapes, tmp_path):
    found = tmp_path / "found.json"
    scores = steadydet.evaluate(trained, shapes / "train", save_detections=found)["metrics"]
    same = steadydet.compare(trained, found, shapes / "train")
    assert (same["metric"], same["better"]) == ("segm.AP", None)
    assert same["metrics"]["segm"]["AP"]["b"] == same["metrics"]["segm"]["AP"]["a"]
    assert same["metrics"]["bbox"]["AP"]["a"] == scores["bbox"]["AP"]
    found.write_text(json.dumps([]))
    assert steadydet.compare(trained, found, shapes / "train", metric="bbox.AP50")["better"] == "a"


def test_two_runs_are_compared_on_what_they_held_out(shapes, tmp_path):
    for seed in (0, 1):
        changes = {"val_split": 0.3, "protocol": "voc", "steps": 1, "seed": seed}
        steadydet.train(**tiny.options(shapes / "train", tmp_path / str(seed), **changes))
    for data in (None, shapes / "train"):
        result = steadydet.compare(tmp_path / "0", tmp_path / "1", data)
        assert (result["images"], result["protocol"]) == (4, "voc")
    with pytest.raises(steadydet.InputError, match="give --data"):
        steadydet.compare(tmp_path / "0", "found.json")
