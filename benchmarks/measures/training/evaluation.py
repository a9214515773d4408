"""Evaluation's share of the clock, and its memory on a very large image."""

import json
import statistics
import sys

from benchmarks.tools.outside import events, measure, steadydet
from benchmarks.tools.targets import run_chosen, verdict
from benchmarks.workloads.images import LABELS, blobs, both_splits
from benchmarks.workloads.small_models import NARROW_R18

STEPS = 1300
COST_IN_STEPS = 66  # The short run overstates an image's cost by about a quarter.
ORACLE = """
import contextlib, json, sys
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
results = [{k: v for k, v in d.items() if k != "bbox"} for d in json.load(open(sys.argv[2]))]
with contextlib.redirect_stdout(sys.stderr):
    truth = COCO(sys.argv[1])
    scorer = COCOeval(truth, truth.loadRes(results), "segm")
    scorer.params.maxDets = [1, 10, 300]
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
print(json.dumps([len(results), scorer.eval["precision"][..., 0, -1].mean(), *scorer.stats[1:]]))
"""


def share(folder):
    """The validation set is sized, from a short run, so that an evaluation costs about 50 steps."""
    options = [*NARROW_R18, "--size", 64, "--batch", 1, "--max-dets", 20]
    data, first = (
        both_splits(folder / "data", [(128, 128)] * 150, [3] * 150, scored=150),
        folder / "a",
    )
    assert measure(
        steadydet("train", "--data", data, "--out", first, "--steps", 40, *options)
    ).result
    step = statistics.median(event["seconds"] for event in events(first, "step"))
    scored = measure(steadydet("train", "--data", data, "--out", first, "--steps", 41, *options))
    image = (scored.result["seconds"]["eval"] / scored.result["evaluations"]) / 150
    images = round(COST_IN_STEPS * step / image)
    blobs(folder / "many", [(128, 128)] * images, [3] * images, seed=2)
    run, options = folder / "run", [*options, "--val", folder / "many", "--steps", STEPS]
    seconds = measure(steadydet("train", "--data", data, "--out", run, *options)).result["seconds"]
    *early, last = evaluations = events(run, "evaluation")
    cost = statistics.mean(event["seconds"] for event in evaluations) / (seconds["train"] / STEPS)
    spent = seconds["eval"] + seconds["checkpoint"] - last["seconds"]
    part = spent / (seconds["total"] - last["seconds"])
    start = events(run, "start")[0]["time"]
    worst = max(
        sum(e["seconds"] for e in early[:n]) / (early[n - 1]["time"] - start)
        for n in range(1, len(early) + 1)
    )
    print(f"an evaluation costs {cost:.0f} steps; they came at {[e['step'] for e in evaluations]}")
    return [
        verdict("an evaluation costs about 50 steps", 45 <= cost <= 60),
        verdict(f"at most 12% of the clock: {part:.1%}; at its highest {worst:.1%}", worst <= 0.12),
        verdict(f"each covers all {images} images", {e["images"] for e in evaluations} == {images}),
    ]


def large_image(folder):
    """Score 300 true and 300 predicted masks. The baseline is a 384 x 256 copy of the image."""
    options = [*NARROW_R18, "--size", "256,384", "--batch", 1, "--max-dets", 300, "--val-split", 0]
    options += ["--set", "rcnn.score_threshold=0", "--set", "rcnn.nms_iou=0.9", "--steps", 60]
    for name, size in (("small", (384, 256)), ("large", (6000, 4000))):
        blobs(folder / name, [size], [300], reach=(0.03, 0.12))
    run, detections = folder / "run", folder / "found.json"
    assert measure(steadydet("train", "--data", folder / "small", "--out", run, *options)).result
    small, large = (
        measure(
            steadydet("eval", run, "--data", folder / name, "--save-detections", detections, *extra)
        )
        for name, extra in (("small", ["--set", "workers=0"]), ("large", []))
    )
    labels = folder / "large" / LABELS
    count, *figures = json.loads(measure([sys.executable, "-c", ORACLE, labels, detections]).output)
    scores = large.result["metrics"]["segm"]
    gap = max(abs(a - b) for a, b in zip(scores.values(), figures, strict=True))
    alone = measure(steadydet("score", labels, detections, "--max-dets", 300))
    print(f"`score` on the saved masks holds {alone.peak:.0f} MiB in all")
    added = large.peak - small.peak
    return [
        verdict(f"300 masks are predicted: {count}", count == 300),
        verdict(
            f"exact: off by {gap:.0e}, at AP50 {scores['AP50']:.3f}", gap < 1e-12 < scores["AP50"]
        ),
        verdict(
            f"under 250 MiB above the model: {added:+.0f} to {small.peak:.0f} MiB", added < 250
        ),
    ]


def main():
    run_chosen({"share": share, "large-image": large_image}, __doc__)
