"""RF-DETR: a step beside the rfdetr package's, the cost of large masks, and learning."""

import statistics
from functools import partial

from benchmarks.peers.commands import RFDETR
from benchmarks.tools.outside import events, measure, steadydet
from benchmarks.tools.targets import run_chosen, verdict
from benchmarks.workloads.images import blobs, both_splits
from steadydet.api.demo import SIDE, write_data
from steadydet.core.reporter import SILENT
from steadydet.families.rfdetr_presets import DINOV2, SHAPES

_STEPS = 4
_UNCHANGED = ["--set=augment.scale=1", "--set=augment.flip=0", "--set=report.html=false"]


def step(model, folder):
    """Four images with 10 objects each, in float32. Our budget is half of the peer's peak."""
    blobs(folder / "data", [(SHAPES[model].side,) * 2] * 4, [10] * 4, classes=3, first_id=0)
    peer = measure([*RFDETR, model, folder / "data", _STEPS])
    peer_seconds = statistics.median(peer.result["step_seconds"][1:])
    print(f"rfdetr: {peer_seconds:.2f} s, {peer.peak:,.0f} MiB")
    options = ["--data", folder / "data", "--val-split", 0, "--model", model, "--weights", "none"]
    options += ["--steps", _STEPS, "--precision", "fp32", *_UNCHANGED]
    budgets = {"unsplit": ["--set=micro_batch=4"], "half": ["--ram", f"{int(peer.peak / 2)}M"]}
    for name, budget in budgets.items():
        run = measure(steadydet("train", *options, *budget, "--out", folder / name))
        pieces, steps = run.result["micro_batch"], events(folder / name, "step")
        seconds = statistics.median(event["seconds"] for event in steps[1:])
        print(f"ours, {pieces} at a time: {seconds:.2f} s, {run.peak:,.0f} MiB")
    return [
        verdict(f"no slower: {seconds / peer_seconds:.2f} of its time", seconds <= peer_seconds),
        verdict(f"half the memory: {run.peak / peer.peak:.2f}", 2 * run.peak <= peer.peak),
    ]


def large_masks(folder):
    data = both_splits(folder / "data", [(4000, 3000)] * 4, [50] * 4, scored=4)
    options = ["--model", "rfdetr-seg-s", "--weights", "none", "--steps", 2, "--batch", 1]
    run = measure(steadydet("train", "--data", data, *options, "--ram=2G", "--out", folder / "run"))
    assert "segm" in run.result["metrics"]
    stepping, scoring = (
        max(run.held_during(events(folder / "run", kind))) for kind in ("step", "evaluation")
    )
    figures = f"{scoring:,.0f} and {stepping:,.0f} MiB"
    return [verdict(f"12-megapixel masks need less than a step: {figures}", scoring < stepping)]


def shapes(folder):
    write_data(folder / "data", SILENT)
    options = ["--model", "rfdetr-seg-s", "--weights", DINOV2, "--size", SIDE, "--steps", 500]
    run = measure(steadydet("train", "--data", folder / "data", *options, "--out", folder / "run"))
    scores = run.result["metrics"]
    shown = ", ".join(f"{k} {row['AP50']:.3f} (AP {row['AP']:.3f})" for k, row in scores.items())
    met = all(row["AP50"] >= 0.9 for row in scores.values())
    return [verdict(f"the demo's data to AP50 0.9: {shown}, in {run.seconds:.0f} s", met)]


def main():
    parts = {"step": partial(step, "rfdetr-seg-s"), "box-step": partial(step, "rfdetr-s")}
    run_chosen(parts | {"large-masks": large_masks, "shapes": shapes}, __doc__)
