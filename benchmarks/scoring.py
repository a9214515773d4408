"""Scoring against its peers, on one core each: `pip install -e .[peers]`."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import workloads
from outside import measure, run_chosen, steadydet, verdict
from pycocotools import mask as mask_api
from scoring_peers import PEERS, WORKLOADS, samples_of

from steadydet.metrics import Metric, bootstrap

PEER = [sys.executable, Path(__file__).with_name("scoring_peers.py")]
ONE_CORE = ["taskset", "-c", max(os.sched_getaffinity(0))]
LONGEST_SECONDS = 60  # For pycocotools on crowds, where it would take about an hour.


def from_files(folder, workload):
    """Every time is the whole process's. Ours includes indexing the labels."""
    _, _, iou_type, cap = WORKLOADS[workload]
    workloads.write_json(*samples_of(workload), folder)
    files = folder / "gt.json", folder / "detections.json"
    command = steadydet("score", *files, "--max-dets", cap, "--cache-dir", folder / "cache")
    ours = measure([*ONE_CORE, *command])
    figure, peers, agree = ours.result["metrics"][iou_type]["AP"], {}, True
    print(f"{'steadydet':22} {ours.seconds:6.1f} s {ours.peak:6.0f} MiB  AP {figure:.6f}")
    for peer in (*PEERS, "vernier"):
        limit = LONGEST_SECONDS if (peer, workload) == ("pycocotools", "crowded") else None
        if (peer, iou_type) == ("vernier", "segm"):  # It refuses a mask that has no box.
            found = json.loads(files[1].read_text())
            found = [d | {"bbox": mask_api.toBbox(d["segmentation"]).tolist()} for d in found]
            files[1].write_text(json.dumps(found))
        command = [*ONE_CORE, *PEER, "files", peer, folder, iou_type, cap]
        run = peers[peer] = measure(command, longest=limit)
        gap = None if run.killed else abs(run.result["AP"] - figure)
        agree &= gap is None or gap < 1e-12
        note = "stopped unfinished" if gap is None else f"AP differs by {gap:.0e}"
        print(f"{peer:22} {run.seconds:6.1f} s {run.peak:6.0f} MiB  {note}", flush=True)
    least = min(run.peak for run in peers.values())
    outcomes = [
        verdict("the same AP", agree),
        verdict(f"the least memory: {ours.peak / least:.2f}x the next", ours.peak < least),
    ]
    return ours, {peer: run.seconds / ours.seconds for peer, run in peers.items()}, outcomes


def boxes(folder):
    ours, times, outcomes = from_files(folder, "boxes")
    return [
        *outcomes,
        verdict(f"20x pycocotools: {times['pycocotools']:.1f}x", times["pycocotools"] >= 20),
        verdict(f"under 150 MiB: {ours.peak:.0f} MiB", ours.peak < 150),
    ]


def masks(folder):
    return from_files(folder, "masks")[2]


def crowded(folder):
    _, times, outcomes = from_files(folder, "crowded")
    return [*outcomes, verdict(f"5x hotcoco: {times['hotcoco']:.1f}x", times["hotcoco"] >= 5)]


def arrays(folder):
    outcomes = []
    for workload in WORKLOADS:
        ours, theirs = (
            json.loads(measure([*ONE_CORE, *PEER, "arrays", peer, workload]).output)
            for peer in ("steadydet", "hotcoco")
        )
        assert abs(ours["AP"] - theirs["AP"]) < 1e-12, (ours, theirs)
        ratio = ours["seconds"] / theirs["seconds"]
        times = f"{ours['seconds']:.2f} s / {theirs['seconds']:.2f} s = {ratio:.2f}"
        outcomes.append(
            verdict(f"{workload}, no slower than hotcoco's stream: {times}", ratio <= 1)
        )
    return outcomes


def tally_of(samples, classes, kept=None):
    """`kept` gives the detections that a model makes, of each sample's."""
    metric = Metric(box_format="xywh")
    for s in samples:
        rows = kept(s) if kept else slice(None)
        found = {
            "boxes": s.boxes[rows],
            "labels": s.labels[rows] % classes,
            "scores": s.scores[rows],
        }
        truth = {"boxes": s.gt_boxes, "labels": s.gt_labels % classes, "iscrowd": s.gt_crowd}
        metric.update(s.image_id, found, truth)
    return metric._tallies["bbox"], metric.compute()["metrics"]["bbox"]


def intervals(folder):
    """How often a subset's interval holds the whole set's AP, and `compare` sees a false gap."""
    whole, rng = list(workloads.coco_like(5000, 30)), np.random.default_rng(0)
    outcomes = []
    for classes, size, trials in ((3, 50, 100), (20, 100, 60), (80, 250, 20)):
        goal, rows = tally_of(whole, classes)[1]["AP"], []
        for _ in range(trials):
            part = [whole[n] for n in rng.choice(len(whole), size, replace=False)]
            tally, figures = tally_of(part, classes)
            low, high = bootstrap.intervals(tally, figures, len(whole))["AP"]
            (a, ours), (b, theirs) = (
                tally_of(part, classes, lambda s: rng.random(len(s.scores)) < 0.8) for _ in "ab"
            )
            false_gap = bootstrap.paired_test(a, b, ours, theirs)["AP"]["p_value"] < 0.05
            rows.append((low <= goal <= high, false_gap, figures["AP"] - goal, high - low))
        held, false_gaps, excess, width = np.mean(rows, axis=0)
        text = (
            f"{size} images, {classes} classes, {trials} trials: AP is {excess:+.3f} off; "
            f"intervals {width:.3f} wide hold the truth in {held:.0%}; "
            f"equal models differ in {false_gaps:.0%}"
        )
        outcomes.append(verdict(text, held >= 0.9 and false_gaps <= 0.1))
    return outcomes


if __name__ == "__main__":
    run_chosen({run.__name__: run for run in (boxes, masks, crowded, arrays, intervals)}, __doc__)
