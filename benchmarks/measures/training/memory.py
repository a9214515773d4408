"""Peak memory of the demo, of each model, and on the crowded image that breaks torchvision."""

from benchmarks.peers.commands import STOCK
from benchmarks.tools.outside import events, measure, steady_seconds, steadydet
from benchmarks.tools.targets import run_chosen, verdict
from benchmarks.workloads.images import both_splits

R50 = ["--weights", "imagenet", "--batch", 1]
STOCK_R50 = ["--backbone", "resnet50", "--batch", 1]
STOCK_LIMIT = 16 * 1024
MODELS = (
    *("ssdlite-mobilenetv3", "faster-rcnn-r18", "retinanet-r50-v2", "faster-rcnn-r50-v2"),
    *("rtdetrv2-r18", "rfdetr-n", "rfdetr-s", "rfdetr-l"),
    *("mask-rcnn-nano", "mask-rcnn-r18", "mask-rcnn-r50-v2", "rfdetr-seg-s", "rfdetr-seg-l"),
)


def demo(folder):
    run = measure(steadydet("demo", "--out", folder / "run"))
    score = run.result["metrics"]["segm"]["AP50"]
    return [
        verdict(f"under 300 s: {run.seconds:.0f} s", run.seconds < 300),
        verdict(f"under 1536 MiB: {run.peak:.0f} MiB", run.peak < 1536),
        verdict(f"mask AP50 of 0.8 or more: {score:.3f}", score >= 0.8),
    ]


def crowded(folder):
    """The memory that 2,000 objects, in place of 2, add to a Mask R-CNN R50 step at 800/1333."""
    peaks, stock = [], []
    for count in (2, 2000):
        data = both_splits(folder / str(count), [(1333, 800)], [count], reach=(0.004, 0.015))
        options = ["--model", "mask-rcnn-r50", "--steps", 1, "--val-split", 0, *R50]
        run = measure(steadydet("train", "--data", data / "train", "--out", data / "run", *options))
        assert run.result["steps"] == 1
        peaks.append(run.peak)
        # With masks stock would need several GiB more; boxes alone show the matcher's cost.
        peer = [
            *STOCK,
            data,
            *STOCK_R50,
            "--family=faster-rcnn",
            "--size",
            "800,1333",
            "--steps",
            1,
        ]
        stock.append(measure([*peer, "--no-eval"], STOCK_LIMIT))
    cut_short = " before it is killed at the limit" * stock[1].killed
    print(f"stock Faster R-CNN adds {stock[1].peak - stock[0].peak:.0f} MiB{cut_short}")
    added = peaks[1] - peaks[0]
    return [verdict(f"adds under 300 MiB: {added:+.0f} MiB to {peaks[0]:.0f}", added < 300)]


def models(folder):
    """The cost of a step on one image, at each model's default size. There is no target."""
    data = both_splits(folder / "data", [(1280, 960)] * 4, [10] * 4, classes=3) / "train"
    options = ["--data", data, "--val-split", 0, "--weights", "none", "--batch", 1, "--steps", 3]
    options += ["--precision", "fp32", "--set=augment.scale=1"]
    for model in MODELS:
        run = measure(steadydet("train", *options, "--model", model, "--out", folder / model))
        assert run.result["steps"] == 3
        seconds = steady_seconds([step["seconds"] for step in events(folder / model, "step")])
        print(f"| `{model}` | {run.peak:,.0f} | {seconds:.2f} |", flush=True)
    return []


def main():
    run_chosen({"demo": demo, "crowded": crowded, "models": models}, __doc__)
