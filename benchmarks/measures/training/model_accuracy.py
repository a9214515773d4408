"""The default model, strong augmentation, RF-DETR and stock torchvision, at equal training time.

Each DATA has a train and a validation split, in any format. No run sees the validation images, and
its final weights are scored by one evaluator. Finished runs in OUT are not repeated.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import steadydet as library
from benchmarks.peers.commands import STOCK
from benchmarks.tools.outside import measure, steadydet
from benchmarks.tools.targets import argument_parser
from benchmarks.workloads.images import LABELS

STRONG = {"mosaic": 0.5, "mixup": 0.1, "copy_paste": 0.3, "rotate": 0.2, "blur": 0.1}
TRAINERS = ("default", "strong", "rfdetr", "stock")


def train_steadydet(trainer, data, masks, run, seed, seconds):
    options = {
        "default": [],
        "strong": [f"--set=augment.{key}={chance}" for key, chance in STRONG.items()],
        "rfdetr": ["--model", "rfdetr-seg-n" if masks else "rfdetr-n"],
    }[trainer]
    options += ["--val-split", 0, "--time", f"{seconds}s", "--seed", seed, "--out", run]
    trained = measure(steadydet("train", "--data", data / "train", *options))
    saving = ["--data", data / "valid", "--save-detections", run.with_suffix(".json")]
    assert measure(steadydet("eval", run, *saving)).result
    start = library.load(run, quiet=True).config["weights"]
    return {"weights": start, "steps": trained.result["steps"], "seconds": trained.seconds}


def train_stock(data, masks, run, seed, seconds):
    options = ["--family", "mask-rcnn" if masks else "faster-rcnn", "--size", "512,864"]
    options += ["--seconds", seconds, "--seed", seed, "--clip", 10]  # Unclipped, it diverges.
    report = measure([*STOCK, data, *options, "--save-detections", run.with_suffix(".json")]).result
    steps, seconds = len(report["step_seconds"]), report["seconds"]["train"]
    return {"weights": "imagenet", "steps": steps, "seconds": seconds}


def row(data, trainer, seed, seconds):
    run, labels = data.with_name(f"{data.name}-{trainer}-{seed}"), data / "valid" / LABELS
    masks = any(
        entry.get("segmentation") for entry in json.loads(labels.read_text())["annotations"]
    )
    if not (done := run.with_suffix(".done")).exists():
        task = data, masks, run, seed, seconds
        facts = train_stock(*task) if trainer == "stock" else train_steadydet(trainer, *task)
        done.write_text(json.dumps(facts))
    facts, figures = json.loads(done.read_text()), []
    for kind in ("bbox", "segm")[: 1 + masks]:
        options = {"iou_type": kind, "interval": True, "quiet": True}
        result = library.score(labels, run.with_suffix(".json"), **options)
        low, high = result["intervals"][kind]["AP"]
        figures.append(f"{result['metrics'][kind]['AP']:.3f} ({low:.3f} to {high:.3f})")
    cells = [data.name, trainer, facts["weights"], seed, facts["steps"], round(facts["seconds"])]
    print("|", " | ".join(map(str, [*cells, *figures])), "|", flush=True)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("sets", nargs="+", type=Path, metavar="DATA")
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=TRAINERS)
    parser.add_argument("--jobs", type=int, default=1, help="runs at the same time")
    given = parser.parse_args()
    sets = [given.out / source.name for source in given.sets]
    for source, converted in zip(given.sets, sets, strict=True):
        if not converted.exists():
            library.convert(source, converted, "coco", quiet=True)
            (converted / "val").rename(converted / "valid")  # The name that the peer reads.
    print("| Set | Trainer | Weights | Seed | Steps | Seconds | Box AP | Mask AP |")
    with ThreadPoolExecutor(given.jobs) as threads:
        rows = [
            threads.submit(row, data, trainer, seed, 60 * given.minutes)
            for seed, data, trainer in product(given.seeds, sets, given.trainers)
        ]
    for each in rows:
        each.result()
