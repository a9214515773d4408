"""Peak memory on the workloads that break stock torchvision, beside stock in the same run."""

from generate import both_splits
from outside import STOCK, measure, run_chosen, steadydet, verdict

R50 = ["--weights", "imagenet", "--batch", 1]
STOCK_R50 = ["--backbone", "resnet50", "--batch", 1]
STOCK_LIMIT = 16 * 1024


def demo(folder):
    run = measure(steadydet("demo", "--out", folder / "run"))
    score = run.result["metrics"]["segm"]["AP50"]
    return [
        verdict(f"under 300 s: {run.seconds:.0f} s", run.seconds < 300),
        verdict(f"under 1536 MiB: {run.peak:.0f} MiB", run.peak < 1536),
        verdict(f"mask AP50 of 0.8 or more: {score:.3f}", score >= 0.8),
    ]


def crowded(folder):
    """What 2,000 objects add to a step of Mask R-CNN R50 at 800/1333, over 2 objects."""
    ours, stock = [], []
    for count in (2, 2000):
        data = both_splits(folder / str(count), [(1333, 800)], [count], reach=(0.004, 0.015))
        options = ["--model", "mask-rcnn-r50", "--steps", 1, "--val-split", 0, *R50]
        run = measure(steadydet("train", "--data", data / "train", "--out", data / "run", *options))
        assert run.result["steps"] == 1
        ours.append(run.peak)
        # With masks stock would need several GiB more; boxes alone show the matcher's cost.
        peer = [*STOCK, data, *STOCK_R50, "--boxes-only", "--size", "800,1333", "--steps", 1]
        stock.append(measure([*peer, "--no-eval"], STOCK_LIMIT))
    cut_short = " before it is killed at the limit" * stock[1].killed
    print(f"stock Faster R-CNN adds {stock[1].peak - stock[0].peak:.0f} MiB{cut_short}")
    added = ours[1] - ours[0]
    return [verdict(f"adds under 300 MiB: {added:+.0f} MiB to {ours[0]:.0f}", added < 300)]


if __name__ == "__main__":
    run_chosen({"demo": demo, "crowded": crowded}, __doc__)
