"""The cost of labels the size of COCO's train set, and of ten times that."""

import sys

from benchmarks.tools.outside import measure, steadydet
from benchmarks.tools.targets import run_chosen, verdict
from benchmarks.workloads.images import coco_sized

IMAGES, POLYGONS = 118_000, 860_000
OPEN = """
import sys; from pathlib import Path
from steadydet.data.dataset import open_labels
from steadydet.data.options import DataOptions
print(open_labels(Path(sys.argv[1]), DataOptions(cache_dir=Path(sys.argv[2]))).object_count)
"""


def index(labels, folder, polygons):
    run = measure([sys.executable, "-c", OPEN, labels, folder / "cache"])
    assert run.result == polygons
    return run


def coco(folder):
    labels = coco_sized(folder / "full", IMAGES, POLYGONS)
    first, again = index(labels, folder, POLYGONS), index(labels, folder, POLYGONS)
    peer = measure(
        [sys.executable, "-c", f"from pycocotools.coco import COCO; COCO({str(labels)!r})"]
    )
    print(f"pycocotools loads it in {peer.seconds:.0f} s and {peer.peak:.0f} MiB, at every start")
    outcomes = [
        verdict(
            f"indexes under 300 MiB: {first.peak:.0f} MiB, {first.seconds:.0f} s", first.peak < 300
        ),
        verdict(
            f"reopens under 1 s, Python's start included: {again.seconds:.2f} s", again.seconds < 1
        ),
    ]
    few = coco_sized(folder / "few", IMAGES // 500, POLYGONS // 500)
    for workers in (0, 4):
        peaks = []
        for data in (few, labels):
            options = ["--model", "mask-rcnn-r18", "--size", 128, "--steps", 20, "--val-split", 0]
            options += ["--set", f"workers={workers}", "--cache-dir", folder / "cache"]
            run = measure(
                steadydet("train", "--data", data, "--out", data.parent / str(workers), *options)
            )
            assert run.result["steps"] == 20
            peaks.append(run.peak)
        added = peaks[1] - peaks[0]
        outcomes.append(
            verdict(f"adds under 50 MiB with {workers} workers: {added:+.0f} MiB", added < 50)
        )
    return outcomes


def tenfold(folder):
    one, ten = (
        index(coco_sized(folder / str(n), n * IMAGES, n * POLYGONS), folder, n * POLYGONS)
        for n in (1, 10)
    )
    ratio = ten.seconds / one.seconds
    figures = f"{ratio:.2f}x ({one.seconds:.1f} s, then {ten.seconds:.0f} s in {ten.peak:.0f} MiB)"
    return [verdict(f"at most ten times the time: {figures}", ratio <= 10)]


def main():
    run_chosen({"coco": coco, "tenfold": tenfold}, __doc__)
