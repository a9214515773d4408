"""What a real run leaves for people: its page, TensorBoard's file and the trackers' records."""

import base64
import io
import json
import shutil
import signal
import sys

import pytest
import tiny
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import steadydet
from steadydet.config.schema import ReportConfig
from steadydet.core.sizes import MIB
from steadydet.memory.budget import Budget
from steadydet.report.drawing import pictures
from steadydet.report.tracking.tags import scalars
from steadydet.runtime.forecast import Forecast, Workload
from steadydet.runtime.pace import Pace
from steadydet.training import showing
from steadydet.training.loop import Training
from steadydet.training.side_sizes import with_report_part, with_room_for_trackers

NAMES = ["<script>alert(1)</script>", "../=1+1", "[bold] $x^$"]
WANDB = """
import json, os, sys
assert sys.stdin.read() == ""  # As a prompt would; it must not wait for the run.
assert os.path.samestat(os.fstat(0), os.stat(os.devnull)) or os.name == "nt"
class Run:
    def __getattr__(self, name):
        def call(*arguments, **keywords):
            with open(os.environ["WANDB_DIR"] + "/calls", "a") as file:
                print(json.dumps([name, arguments, keywords]), file=file)
            return self
        return call
init = Run().init
"""


def board(run):
    return EventAccumulator(str(run / "tensorboard"), {"scalars": 0, "images": 0}).Reload()


def notes(run):
    return " ".join(event["message"] for event in tiny.events(run, "note"))


def stand_in(patch, folder, name, source):
    (folder / f"{name}.py").write_text(source)
    patch.syspath_prepend(folder)
    patch.delitem(sys.modules, name, raising=False)


@pytest.fixture(scope="module")
def plain(shapes, tmp_path_factory):
    run = tmp_path_factory.mktemp("plain")
    off = {"html": False, "tensorboard": False}
    summary = steadydet.train(**tiny.options(shapes, run, report=off))
    assert not [*run.glob("*.html"), *run.glob("t*")]
    return summary["weights_sha256"]


def test_tensorboard_finds_the_tags_of_the_object_detection_api(trained):
    found, steps = board(trained), tiny.events(trained, "step")
    for tag, value in {
        "Loss/total_loss": lambda event: event["loss"],
        "Loss/RPNLoss/objectness_loss": lambda event: event["losses"]["rpn_class"],
        "Loss/RPNLoss/localization_loss": lambda event: event["losses"]["rpn_box"],
        "Loss/BoxClassifierLoss/classification_loss": lambda event: event["losses"]["class"],
        "Loss/BoxClassifierLoss/localization_loss": lambda event: event["losses"]["box"],
        "Loss/BoxClassifierLoss/mask_loss": lambda event: event["losses"]["mask"],
        "learning_rate": lambda event: event["lr"],
        "steps_per_sec": lambda event: 1 / event["seconds"],
    }.items():
        charted = {point.step: point.value for point in found.Scalars(tag)}
        assert charted == pytest.approx({event["step"]: value(event) for event in steps})
    for tag, (kind, name) in {
        "DetectionBoxes_Precision/mAP": ("bbox", "AP"),
        "DetectionBoxes_Precision/mAP@.50IOU": ("bbox", "AP50"),
        "DetectionBoxes_Recall/AR@100 (small)": ("bbox", "ARs"),
        "DetectionMasks_Precision/mAP@.75IOU": ("segm", "AP75"),
    }.items():
        scores = {e["step"]: e["metrics"][kind][name] for e in tiny.events(trained, "evaluation")}
        assert {point.step: point.value for point in found.Scalars(tag)} == pytest.approx(scores)
    for tag, at in (("eval_side_by_side_0_0", [60, 120]), ("train_input_images/0", [1])):
        assert [point.step for point in found.Images(tag)] == at
        last = found.Images(tag)[-1]
        assert Image.open(io.BytesIO(last.encoded_image_string)).size == (last.width, last.height)


def test_one_stage_losses_and_pascal_scores_have_their_own_tags(trained):
    step = tiny.events(trained, "step")[0] | {"losses": {"class": 1, "box": 2, "centre": 3}}
    tags = ("classification", "localization", "centre")
    assert [scalars(step)[f"Loss/{tag}_loss"] for tag in tags] == [1, 2, 3]
    assert not scalars(step | {"step": 1001}) and scalars(step | {"step": 1001, "steps": 1001})
    scored = tiny.events(trained, "evaluation")[-1] | {"protocol": "voc"}
    assert scalars(scored)["PascalBoxes_Precision/mAP@0.5IOU"] == scored["metrics"]["bbox"]["AP"]
    assert "PascalMasks_PerformanceByCategory/AP@0.5IOU/disc" in scalars(scored)


def test_the_diagnostics_agree_with_the_best_score(trained):
    found, summary = (
        json.loads((trained / name).read_bytes()) for name in ("diagnostics.json", "summary.json")
    )
    assert (found["step"], found["names"]) == (summary["best_step"], ["disc", "square", "triangle"])
    assert found["objects"] == sum(entry["objects"] for entry in summary["per_class"])
    for kind, curves in found["curves"].items():
        assert sum(curves["mean"]) / 101 == pytest.approx(summary["metrics"][kind]["AP50"])
    pictures = [Image.open(io.BytesIO(base64.b64decode(entry["jpeg"]))) for entry in found["worst"]]
    assert [picture.size for picture in pictures] == [(902, 448)] * 8


def test_a_crash_leaves_a_page_and_after_the_resume_each_step_is_charted_once(
    plain, shapes, tmp_path, monkeypatch
):
    settings = tiny.options(shapes, tmp_path, checkpoint={"steps": 2})
    real, seen = Training._step, []

    def step(self):
        if self._record.step == 3:
            seen.append((tmp_path / "report.html").read_text(encoding="utf-8"))
            raise ZeroDivisionError("by <b>")
        real(self)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Training, "_step", step)
        steadydet.train(**settings | {"report": {"minutes": 1e-9}})
    assert "Running, at step 1 of 4" in seen[0]
    assert len(tiny.events(tmp_path, "report")) == 1  # The next would pass its share of the clock.
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Crashed at step 3 of 4" in page and "ZeroDivisionError: by &lt;b&gt;" in page
    (tmp_path / "diagnostics.json.7.partial").touch()
    assert steadydet.train(**settings)["weights_sha256"] == plain
    assert not list(tmp_path.glob("*.partial"))
    assert [point.step for point in board(tmp_path).Scalars("Loss/total_loss")] == [1, 2, 3, 4]


def test_mlflow_and_wandb_get_the_run_and_its_resume(shapes, tmp_path, monkeypatch):
    data, run = shutil.copytree(shapes, tmp_path / "data"), tmp_path / "run"
    for file in data.glob("*/*.json"):
        classes = [{"id": n, "name": name} for n, name in enumerate(NAMES, 1)]
        file.write_text(json.dumps(json.loads(file.read_text()) | {"categories": classes}))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow")
    stand_in(monkeypatch, tmp_path, "wandb", WANDB)
    monkeypatch.setattr(showing, "GRACE_SECONDS", 300)  # The machine may be busy.
    report = {"html": False, "mlflow": True, "wandb": True}
    steadydet.train(**tiny.options(data, run, report=report))
    summary = steadydet.train(**tiny.options(data, run, report=report, steps=6))
    losses = [(event["step"], event["loss"]) for event in tiny.events(run, "step")]
    assert "Could not" not in notes(run) and len(losses) == 6

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = mlflow.MlflowClient()
    (stored,) = client.search_runs([client.get_experiment_by_name("steadydet").experiment_id])
    history = client.get_metric_history(stored.info.run_id, "Loss/total_loss")
    assert [(point.step, point.value) for point in history] == losses
    assert (stored.info.status, stored.data.params["rcnn.rois"]) == ("FINISHED", "32")
    last = tiny.events(run, "evaluation")[-1]["metrics"]["segm"]["AP50"]
    assert stored.data.metrics["DetectionMasks_Precision/mAP_at_.50IOU"] == last
    by_class = [name for name in stored.data.metrics if "Boxes_PerformanceByCategory" in name]
    assert len(by_class) == sum(bool(entry["objects"]) for entry in summary["per_class"]) > 1

    calls = list(map(json.loads, (run / "trackers" / "calls").read_text().splitlines()))
    first, second = (keywords["id"] for name, _, keywords in calls if name == "init")
    logged = [args[0] for name, args, _ in calls if name == "log" and "learning_rate" in args[0]]
    assert [(entry["global_step"], entry["Loss/total_loss"]) for entry in logged] == losses
    assert first == second and calls[-1] == ["finish", [], {"exit_code": 0}]


def test_nothing_that_shows_the_run_can_end_it(plain, shapes, tmp_path, monkeypatch):
    run = tmp_path / "run"
    stand_in(monkeypatch, tmp_path, "mlflow", "import time; time.sleep(600)")
    stand_in(monkeypatch, tmp_path, "wandb", "raise OSError('No API key')")
    monkeypatch.setattr(showing, "GRACE_SECONDS", 0)

    def block_the_files(self, step, real=showing.Showing.begin):
        (run / "tensorboard").write_text("")
        (run / "diagnostics.json").mkdir()
        (run / "report.html").mkdir()
        real(self, step)
        assert self._trackers["wandb"].wait(300)

    monkeypatch.setattr(showing.Showing, "begin", block_the_files)
    summary = steadydet.train(**tiny.options(shapes, run, report={"mlflow": True, "wandb": True}))
    assert (summary["status"], summary["weights_sha256"]) == ("completed", plain)
    for phrase in (
        "mlflow (it took too long)",
        "Could not draw report.html",
        "TensorBoard has a gap",
        "diagnostics.json (",
        "wandb (OSError: No API key)",
    ):
        assert notes(run).count(phrase) == 1


def test_what_the_budget_has_no_room_for_is_left_with_a_line(shapes, tmp_path, monkeypatch):
    stand_in(monkeypatch, tmp_path, "wandb", WANDB)
    monkeypatch.setattr(showing, "DRAWING_BYTES", 1 << 50)
    monkeypatch.setattr(showing, "TRACKER_BYTES", {"wandb": 1 << 50})
    run = tmp_path / "run"
    steadydet.train(**tiny.options(shapes, run, steps=1, report={"wandb": True}))
    assert f"`steadydet report {run}` draws it later" in notes(run) and "raise --ram" in notes(run)
    assert not (run / "report.html").exists() and not (run / "trackers").exists()


def test_a_tracker_that_is_not_installed_is_refused(shapes, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(steadydet.InputError, match=r"steadydet\[wandb\]"):
        steadydet.train(**tiny.options(shapes, tmp_path, report={"wandb": True}))


def test_the_forecast_gains_the_trackers_and_what_drawing_needs_beyond_a_step():
    def parts(budget=2048 * MIB, activations=0, **settings):
        settings = ReportConfig(**settings)
        workload = with_room_for_trackers(Workload((64, 64), 1, 0, 0, 1, MIB), settings)
        planned = {"runtime": 899 * MIB, "activations": activations}
        forecast = Forecast(
            Pace(1, 0, 0), workload, planned | {"evaluation": workload.metric_bytes}
        )
        found = with_report_part(forecast, settings, Budget(budget, "--ram", budget)).ram_parts
        assert found["evaluation"] == MIB
        return found.get("report", 0) // MIB

    assert (parts(), parts(activations=50 * MIB), parts(activations=500 * MIB)) == (74, 24, 0)
    assert (parts(html=False), parts(html=False, mlflow=True), parts(wandb=True)) == (0, 85, 144)
    assert parts(budget=1000 * MIB) == 20


def test_a_stop_does_not_wait_for_a_drawing(shapes, tmp_path, monkeypatch):
    waits = []

    class SlowDrawing:
        def __init__(self, function, run, is_running):
            self.is_running = is_running

        def wait(self, seconds):
            if self.is_running:
                waits.append(seconds)
                signal.raise_signal(signal.SIGTERM)
            return not self.is_running or len(waits) > 3

        def end(self):
            return None

    monkeypatch.setattr(showing, "SideProcess", SlowDrawing)
    with pytest.raises(KeyboardInterrupt) as stop:
        steadydet.train(**tiny.options(shapes, tmp_path, report={"minutes": 1e-9}))
    assert 0 < sum(waits) < 1 and stop.value.summary["status"] == "interrupted"


def test_only_detections_are_captioned_with_a_score(shapes, tmp_path, monkeypatch):
    captions = set()
    monkeypatch.setattr(pictures, "_caption", lambda picture, text, *_: captions.add(text))
    options = tiny.options(shapes, tmp_path, steps=1, workers=0, report={"html": False})
    names = {entry["name"] for entry in steadydet.train(**options)["per_class"]}
    assert names & captions and not any(text.endswith(" 1.00") for text in captions)
