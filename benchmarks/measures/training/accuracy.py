"""Time to accuracy on real data, beside stock torchvision and beside Ultralytics.

Every side is scored by `steadydet score`'s evaluator, at the images' own resolution, on its final
weights. The data is read from STEADYDET_TEST_DATA.
"""

import shutil
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import steadydet as library
from benchmarks import DATA
from benchmarks.peers.commands import STOCK, YOLO
from benchmarks.tools.outside import events, measure, steadydet
from benchmarks.tools.targets import argument_parser, verdict
from benchmarks.workloads.images import LABELS

SIZE = 320  # The long side.
STOCK_BATCH, OUR_BATCH = 2, 4  # Each side's default.
# steadydet's epochs for each epoch of stock. They fill most of the allowed half of stock's time.
OUR_EPOCHS = {"faster-rcnn": 2, "mask-rcnn": 6}


class RealSet(NamedTuple):
    train: str
    scored: str
    family: str
    stock_epochs: int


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
    """Convert a real set to COCO folders train/ and valid/, which every trainer can read."""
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


def train_steadydet(data, run, model, steps, seed, *options):
    """The run evaluates only once, at the end, so that it cannot pick its best checkpoint."""
    settings = ["--model", model, "--size", f"{SIZE},{SIZE}", "--seed", seed, "--out", run]
    settings += ["--steps", steps, "--eval-every", steps, *options]
    measured = measure(steadydet("train", "--data", data, *settings))
    return measured, [scores["AP"] for scores in measured.result["metrics"].values()]


def shown(scores):
    return ", ".join(f"{score:.3f}" for score in scores)


def no_lower(scores, peer_scores):
    return all(ap >= peer_ap for ap, peer_ap in zip(scores, peer_scores, strict=True))


def against_stock(name, data, seed, args):
    """Both train ResNet-18 from the same ImageNet weights. Each time is of the whole command."""
    real, detections = SETS[name], data.parent / "stock.json"
    images = real.stock_epochs * len([*(data / "train").glob("*.jpg")]) * args.scale
    peer = [
        "--family",
        real.family,
        "--size",
        SIZE,
        "--seed",
        seed,
        "--save-detections",
        detections,
    ]
    peer += ["--clip", 10] * (real.family == "mask-rcnn")  # Unclipped, the loss is NaN by step 9.
    stock = measure([*STOCK, data, *peer, "--steps", round(images / STOCK_BATCH)])
    peer_scores = ap_of(data, detections, real)
    assert peer_scores[0] > 0, "Stock learnt nothing, so there is nothing to compare with."
    steps = max(int(OUR_EPOCHS[real.family] * images / OUR_BATCH), 1)
    run, scores = train_steadydet(
        data, data.parent / f"r18-{seed}", f"{real.family}-r18", steps, seed
    )
    share = run.seconds / stock.seconds
    row = f"{shown(scores)} in {run.seconds:.0f} s | {shown(peer_scores)} in {stock.seconds:.0f} s"
    met = no_lower(scores, peer_scores) and share <= 0.5
    return verdict(f"| {name} | {seed} | {row} | {share:.2f} |", met)


def against_ultralytics(name, data, seed, args):
    """Both train from scratch at one batch size. Times cover the steps and their data loading."""
    real, detections, converted = SETS[name], data.parent / "yolo.json", data.parent / "yolo"
    if not converted.exists():
        library.convert(data, converted, "yolo", quiet=True)
    peer = ["--size", SIZE, "--batch", OUR_BATCH, "--seed", seed, "--seconds", 100 * args.scale]
    peer += ["--masks"] * (real.family == "mask-rcnn")
    yolo = measure([*YOLO, converted, *peer, "--detect", data / "valid" / LABELS, detections])
    peer_scores, peer_seconds = ap_of(data, detections, real), sum(yolo.result["step_seconds"])
    model, scratch = f"{real.family}-nano", ["--weights", "none", "--batch", OUR_BATCH]
    trial = data.parent / f"trial-{seed}"
    train_steadydet(
        data, trial, model, 25, seed, *scratch, "--set=eval_subset=1", "--set=report.html=false"
    )
    pace = statistics.mean(step["seconds"] for step in events(trial, "step")[10:])
    steps = max(int(0.92 * peer_seconds / pace), 1)  # A little short, so as not to run over.
    run, scores = train_steadydet(data, data.parent / f"nano-{seed}", model, steps, seed, *scratch)
    seconds = run.result["seconds"]["train"] + run.result["seconds"]["data_wait"]
    row = f"{shown(scores)} in {seconds:.0f} s ({steps} steps) | {shown(peer_scores)} in "
    row += f"{peer_seconds:.0f} s ({len(yolo.result['step_seconds'])} steps)"
    return verdict(
        f"| {name} | {seed} | {row} |", no_lower(scores, peer_scores) and seconds <= peer_seconds
    )


TABLES = {
    "stock": (against_stock, "stock's final AP in half its time or less"),
    "ultralytics": (against_ultralytics, "no lower AP than YOLO11n, in no more time"),
}


def main():
    parser = argument_parser(__doc__)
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
