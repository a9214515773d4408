"""The size of a run's report, and the memory that drawing and the trackers take."""

import os
from pathlib import Path

from logs import Log, diagnose

from benchmarks.tools.outside import MIB, events, measure, steadydet
from benchmarks.tools.targets import run_chosen, verdict
from steadydet.data.shapes import write_shapes
from steadydet.report.page import DRAWING_BYTES

STEPS, CLASSES, EVALUATIONS = int(os.environ.get("STEPS", 1_000_000)), 1000, 100


def long_log(folder):
    """A generated log of 1,000 classes, with eight worst images of noise."""
    peaks, names = [], [f"class number {n}" for n in range(CLASSES)]
    for steps in (STEPS // 100, STEPS):
        with Log(folder / str(steps)) as log:
            log.start(steps=steps)
            for _ in range(EVALUATIONS):
                log.train(steps // EVALUATIONS)
                log.evaluate(0.5, names=names)
            diagnose(log, names, noise=True)
        run = measure(steadydet("report", log.run))
        peaks.append(run.peak)
    size = Path(run.result["report"]).stat().st_size / 1e6
    print(f"{STEPS:,} steps were drawn in {run.seconds:.1f} s")
    return [
        verdict(f"under 10 MB: {size:.1f} MB", size < 10),
        verdict(
            f"memory within 1.1x of a hundredth: {peaks[1] / peaks[0]:.2f}x",
            peaks[1] < 1.1 * peaks[0],
        ),
        verdict(
            f"inside its {DRAWING_BYTES // MIB} MiB: {run.peak:.0f}", run.peak * MIB < DRAWING_BYTES
        ),
    ]


def in_a_run(folder):
    """Train a model so small that drawing and the trackers decide the run's peak memory."""
    write_shapes(folder / "data", 40, 96, 0)
    os.environ.update(MLFLOW_TRACKING_URI=(folder / "store").as_uri(), WANDB_MODE="offline")
    options = ["--data", folder / "data", "--model", "fcos-test_resnet", "--weights", "none"]
    options += ["--size", 64, "--steps", 150, "--ram", "1200M", "--set=report.minutes=0.1"]
    options += ["--set=one_stage.channels=16"]
    outcomes = []
    for name, trackers in (("alone", ()), ("tracked", ("mlflow", "wandb"))):
        switches = [f"--set=report.{tracker}=true" for tracker in trackers]
        run = measure(steadydet("train", *options, *switches, "--out", folder / name))
        ratio = run.peak * MIB / events(folder / name, "plan")[0]["ram_bytes"]
        is_whole = run.result and "Could not" not in run.errors and events(folder / name, "report")
        outcomes += [
            verdict(f"{name}: drawn during the run, and all sent", bool(is_whole)),
            verdict(f"{name}: inside 1200 MiB: {run.peak:.0f} MiB", run.peak < 1200),
            verdict(f"{name}: 0.85 to 1.05x the forecast: {ratio:.2f}x", 0.85 < ratio < 1.05),
        ]
    return outcomes


def main():
    run_chosen({"long-log": long_log, "in-a-run": in_a_run}, __doc__)
