"""Time to accuracy on real data, beside stock torchvision and beside Ultralytics.

Every side is scored by `steadydet score`'s evaluator, at the images' own resolution, on its final
weights. The data is read from STEADYDET_TEST_DATA.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from outside import DATA, STOCK, events, measure, steadydet, verdict

import steadydet as library

YOLO = [sys.executable, Path(__file__).with_name("ultralytics_peer.py")]
SIZE = 320  # The long side.
STOCK_BATCH, OUR_BATCH = 2, 4  # Each side's default.
# For each of stock's. That takes most of the half of its time that we may use.
OUR_EPOCHS = {"faster-rcnn": 2, "mask-rcnn": 6}
LABELS = "_annotations.coco.json"


class RealSet(NamedTuple):
    train: str
    scored: str
    family: str
    epochs: int  # Stock's.


SETS = {
    "bccd": RealSet(
        "bccd/ImageSets/Main/train.txt", "bccd/ImageSets/Main/test.txt", "faster-rcnn", 2
    ),
    "raccoon": RealSet(
        "raccoon/data/train_labels.csv", "raccoon/data/test_labels.csv", "faster-rcnn", 2
    ),
    "yolo_seg": RealSet("yolo_seg/train", "yolo_seg/valid", "mask-rcnn", 3),
}


def as_coco(real, folder):
    """train/ and valid/, which every side can read."""
    folder.mkdir(parents=True)
    for split, source in (("train", real.train), ("valid", real.scored)):
        library.convert(DATA / source, folder / "converted", "coco", quiet=True)
        (labels,) = (folder / "converted").rglob(LABELS)
        labels.parent.rename(folder / split)
        shutil.rmtree(folder / "converted")
    return folder


def ap_of(data, detections, real):
    kinds = ["bbox", "segm"] if real.family == "mask-rcnn" else ["bbox"]
    labels = data / "valid" / LABELS
    results = (library.score(labels, detections, iou_type=kind, quiet=True) for kind in kinds)
    return [result["metrics"][kind]["AP"] for kind, result in zip(kinds, results, strict=True)]


def ours(data, run, model, steps, seed, *options):
    """One evaluation, at the end, so that it cannot pick its best."""
    settings = ["--model", model, "--size", f"{SIZE},{SIZE}", "--seed", seed, "--out", run]
    settings += ["--steps", steps, "--eval-every", steps, *options]
    measured = measure(steadydet("train", "--data", data, *settings))
    return measured, [scores["AP"] for scores in measured.result["metrics"].values()]


def shown(scores):
    return ", ".join(f"{score:.3f}" for score in scores)


def no_lower(our_scores, their_scores):
    return all(own >= other for own, other in zip(our_scores, their_scores, strict=True))


def against_stock(name, data, seed, args):
    """ResNet-18 from the same ImageNet weights. Times are whole commands'."""
    real, found = SETS[name], data.parent / "stock.json"
    images = real.epochs * len([*(data / "train").glob("*.jpg")]) * args.scale
    peer = ["--family", real.family, "--size", SIZE, "--seed", seed, "--save-detections", found]
    peer += ["--clip", 10] * (real.family == "mask-rcnn")  # Without it, its loss is NaN by step 9.
    stock = measure([*STOCK, data, *peer, "--steps", round(images / STOCK_BATCH)])
    theirs = ap_of(data, found, real)
    assert theirs[0] > 0, "Stock learnt nothing, so there is nothing to compare with."
    steps = max(int(OUR_EPOCHS[real.family] * images / OUR_BATCH), 1)
    run, own = ours(data, data.parent / f"r18-{seed}", f"{real.family}-r18", steps, seed)
    share = run.seconds / stock.seconds
    row = f"{shown(own)} in {run.seconds:.0f} s | {shown(theirs)} in {stock.seconds:.0f} s"
    met = no_lower(own, theirs) and share <= 0.5
    return verdict(f"| {name} | {seed} | {row} | {share:.2f} |", met)


def against_ultralytics(name, data, seed, args):
    """Both from scratch at one batch size. Times are those of the steps, with their data."""
    real, found, converted = SETS[name], data.parent / "yolo.json", data.parent / "yolo"
    if not converted.exists():
        library.convert(data, converted, "yolo", quiet=True)
    peer = ["--size", SIZE, "--batch", OUR_BATCH, "--seed", seed, "--seconds", 100 * args.scale]
    peer += ["--masks"] * (real.family == "mask-rcnn")
    yolo = measure([*YOLO, converted, *peer, "--detect", data / "valid" / LABELS, found])
    theirs, their_seconds = ap_of(data, found, real), sum(yolo.result["step_seconds"])
    model, scratch = f"{real.family}-nano", ["--weights", "none", "--batch", OUR_BATCH]
    trial = data.parent / f"trial-{seed}"
    ours(data, trial, model, 25, seed, *scratch, "--set=eval_subset=1", "--set=report.html=false")
    pace = statistics.mean(step["seconds"] for step in events(trial, "step")[10:])
    steps = max(int(0.92 * their_seconds / pace), 1)  # A little short, so as not to run over.
    run, own = ours(data, data.parent / f"nano-{seed}", model, steps, seed, *scratch)
    seconds = run.result["seconds"]["train"] + run.result["seconds"]["data_wait"]
    row = f"{shown(own)} in {seconds:.0f} s ({steps} steps) | {shown(theirs)} in "
    row += f"{their_seconds:.0f} s ({len(yolo.result['step_seconds'])} steps)"
    return verdict(
        f"| {name} | {seed} | {row} |", no_lower(own, theirs) and seconds <= their_seconds
    )


TABLES = {
    "stock": (against_stock, "stock's final AP in half its time or less"),
    "ultralytics": (against_ultralytics, "no lower AP than YOLO11n, in no more time"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=TABLES)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--scale", type=float, default=1, help="multiplies each run's length")
    args, outcomes = parser.parse_args(), []
    if not DATA.is_dir():
        return f"{DATA} does not exist. Name the folder of real data in STEADYDET_TEST_DATA."
    compare, target = TABLES[args.peer]
    print(f"Target: {target}.\n       | Set | Seed | Our box (and mask) AP | Theirs |", flush=True)
    for name in args.sets:
        with tempfile.TemporaryDirectory() as folder:
            data = as_coco(SETS[name], Path(folder, "coco"))
            outcomes += [compare(name, data, seed, args) for seed in args.seeds]
    return not all(outcomes)


if __name__ == "__main__":
    sys.exit(main())
