"""Time and memory of scoring, beside other COCO evaluators, on one core each.

Install the peers with `pip install -e .[peers]`.
"""

import json
import os

import numpy as np
from pycocotools import mask as mask_api

from benchmarks.peers.commands import EVALUATORS
from benchmarks.peers.evaluators import PEERS, WORKLOADS, samples_of
from benchmarks.tools.outside import measure, steadydet
from benchmarks.tools.targets import run_chosen, verdict
from benchmarks.workloads.detections import coco_like, write_json
from steadydet.metrics import Metric, bootstrap

LONGEST_SECONDS = 60  # For pycocotools on crowds, where it would take about an hour.


def on_one_core(*command):
    return ["taskset", "-c", max(os.sched_getaffinity(0)), *command]


def our_run_on(folder, workload):
    """The time is of the whole process, and includes indexing the labels."""
    write_json(*samples_of(workload), folder)
    os.sync()  # Or the system would still be writing these files during the first run.
    files, cap = (folder / "gt.json", folder / "detections.json"), WORKLOADS[workload][-1]
    command = steadydet("score", *files, "--max-dets", cap, "--cache-dir", folder / "cache")
    return measure(on_one_core(*command))


def from_files(folder, workload):
    (_, _, iou_type, cap), our_run = WORKLOADS[workload], our_run_on(folder, workload)
    detections = folder / "detections.json"
    figure, peers, agree = our_run.result["metrics"][iou_type]["AP"], {}, True
    print(f"{'steadydet':22} {our_run.seconds:6.1f} s {our_run.peak:6.0f} MiB  AP {figure:.6f}")
    for peer in (*PEERS, "vernier"):
        limit = LONGEST_SECONDS if (peer, workload) == ("pycocotools", "crowded") else None
        if (peer, iou_type) == ("vernier", "segm"):  # vernier refuses a mask that has no box.
            results = json.loads(detections.read_text())
            results = [d | {"bbox": mask_api.toBbox(d["segmentation"]).tolist()} for d in results]
            detections.write_text(json.dumps(results))
        command = on_one_core(*EVALUATORS, "files", peer, folder, iou_type, cap)
        run = peers[peer] = measure(command, longest=limit)
        gap = None if run.killed else abs(run.result["AP"] - figure)
        agree &= gap is None or gap < 1e-12
        note = "stopped unfinished" if gap is None else f"AP differs by {gap:.0e}"
        print(f"{peer:22} {run.seconds:6.1f} s {run.peak:6.0f} MiB  {note}", flush=True)
    least = min(run.peak for run in peers.values())
    outcomes = [
        verdict("the same AP", agree),
        verdict(f"the least memory: {our_run.peak / least:.2f}x the next", our_run.peak < least),
    ]
    return our_run, {peer: run.seconds / our_run.seconds for peer, run in peers.items()}, outcomes


def boxes(folder):
    our_run, times, outcomes = from_files(folder, "boxes")
    return [
        *outcomes,
        verdict(f"20x pycocotools: {times['pycocotools']:.1f}x", times["pycocotools"] >= 20),
        verdict(f"under 150 MiB: {our_run.peak:.0f} MiB", our_run.peak < 150),
    ]


def masks(folder):
    return from_files(folder, "masks")[2]


def crowded(folder):
    return from_files(folder, "crowded")[2]


def hotcoco(folder):
    """Our targets from files, against the peer that is fastest overall."""
    outcomes = []
    for workload, (_, _, iou_type, cap) in WORKLOADS.items():
        ours, files = our_run_on(folder / workload, workload), folder / workload
        peer = measure(on_one_core(*EVALUATORS, "files", "hotcoco", files, iou_type, cap))
        assert abs(ours.result["metrics"][iou_type]["AP"] - peer.result["AP"]) < 1e-12
        speed, share = peer.seconds / ours.seconds, ours.peak / peer.peak
        goal = 5 if workload == "crowded" else 1
        times = f"{ours.seconds:.2f} s to {peer.seconds:.2f} s, {speed:.2f}x"
        peaks = f"{ours.peak:.0f} MiB to {peer.peak:.0f} MiB, {share:.2f}"
        outcomes += [
            verdict(f"{workload}, {goal}x hotcoco's speed: {times}", speed >= goal),
            verdict(f"{workload}, half its memory: {peaks}", share <= 0.5),
        ]
    return outcomes


def arrays(folder):
    outcomes = []
    for workload in WORKLOADS:
        result, peer_result = (
            json.loads(measure(on_one_core(*EVALUATORS, "arrays", peer, workload)).output)
            for peer in ("steadydet", "hotcoco")
        )
        assert abs(result["AP"] - peer_result["AP"]) < 1e-12, (result, peer_result)
        ratio = result["seconds"] / peer_result["seconds"]
        times = f"{result['seconds']:.2f} s / {peer_result['seconds']:.2f} s = {ratio:.2f}"
        outcomes.append(
            verdict(f"{workload}, no slower than hotcoco's stream: {times}", ratio <= 1)
        )
    return outcomes


def tally_of(samples, classes, kept=None):
    """Score the samples. `kept` takes a sample, and selects which of its detections count."""
    metric = Metric(box_format="xywh")
    for s in samples:
        rows = kept(s) if kept else slice(None)
        predicted = {
            "boxes": s.boxes[rows],
            "labels": s.labels[rows] % classes,
            "scores": s.scores[rows],
        }
        truth = {"boxes": s.gt_boxes, "labels": s.gt_labels % classes, "iscrowd": s.gt_crowd}
        metric.update(s.image_id, predicted, truth)
    return metric._tallies["bbox"], metric.compute()["metrics"]["bbox"]


def intervals(folder):
    """How often a subset's interval holds the whole set's AP, and `compare` sees a false gap."""
    whole, rng = list(coco_like(5000, 30)), np.random.default_rng(0)
    outcomes = []
    for classes, size, trials in ((3, 50, 100), (20, 100, 60), (80, 250, 20)):
        goal, rows = tally_of(whole, classes)[1]["AP"], []
        for _ in range(trials):
            part = [whole[n] for n in rng.choice(len(whole), size, replace=False)]
            tally, figures = tally_of(part, classes)
            low, high = bootstrap.intervals(tally, figures, len(whole))["AP"]
            (a, a_figures), (b, b_figures) = (
                tally_of(part, classes, lambda s: rng.random(len(s.scores)) < 0.8) for _ in "ab"
            )
            false_gap = bootstrap.paired_test(a, b, a_figures, b_figures)["AP"]["p_value"] < 0.05
            rows.append((low <= goal <= high, false_gap, figures["AP"] - goal, high - low))
        held, false_gaps, excess, width = np.mean(rows, axis=0)
        text = (
            f"{size} images, {classes} classes, {trials} trials: AP is {excess:+.3f} off; "
            f"intervals {width:.3f} wide hold the truth in {held:.0%}; "
            f"equal models differ in {false_gaps:.0%}"
        )
        outcomes.append(verdict(text, held >= 0.9 and false_gaps <= 0.1))
    return outcomes


def main():
    parts = hotcoco, boxes, masks, crowded, arrays, intervals
    run_chosen({part.__name__: part for part in parts}, __doc__)
