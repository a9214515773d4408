"""Train on real data sets, with no flag that describes them.

steps FOLDER    take one step on each data set in the folder
bccd FOLDER     VOC AP50 on the test split of FOLDER/bccd
"""

import tempfile
from pathlib import Path

from benchmarks.tools.outside import measure, steadydet
from benchmarks.tools.targets import argument_parser, verdict

WITH_IMAGES = [
    "bccd", "coco_val2017", "raccoon", "raccoon/data/train_labels.csv", "raccoon/data/test.record",
    "roboflow_seg", "roboflow_tfrecord", "roboflow_yolo", "tfod_masks", "tfod_records/anki_cars",
    "tfod_records/hyphal_tips", "tfod_records/wind_turbine", "yolo_seg",
]  # fmt: skip
WITH_MASKS = ("coco_val2017", "roboflow_seg", "tfod_masks", "yolo_seg")
BCCD = ["--model", "faster-rcnn-r18", "--size", 320, "--epochs", 5]
MINUTES = 30


def steps(folder, runs):
    outcomes = []
    for count, name in enumerate(WITH_IMAGES):
        model = "mask-rcnn-r18" if name in WITH_MASKS else "faster-rcnn-r18"
        options = ["--model", model, "--weights", "none", "--size", 128, "--batch", 2, "--steps", 1]
        options += ["--set", "eval_subset=2", "--out", runs / str(count)]
        run = measure(steadydet("train", "--data", folder / name, *options))
        stepped = run.status == 0 and run.result["steps"] == 1
        outcomes.append(verdict(f"{name} takes a step{run.errors[-600:] * (not stepped)}", stepped))
    return outcomes


def bccd(folder, runs):
    training = measure(steadydet("train", "--data", folder / "bccd", *BCCD, "--out", runs / "run"))
    test = ["--data", folder / "bccd/ImageSets/Main/test.txt", "--protocol", "voc"]
    print(f"{training.result['steps']} steps", flush=True)
    scoring = measure(steadydet("eval", runs / "run", *test))
    score, minutes = (
        scoring.result["metrics"]["bbox"]["AP50"],
        (training.seconds + scoring.seconds) / 60,
    )
    return [
        verdict(f"VOC AP50 over 0.8 on the test split: {score:.3f}", score > 0.8),
        verdict(f"within {MINUTES} minutes: {minutes:.1f}", minutes < MINUTES),
    ]


def main():
    parts, parser = {"steps": steps, "bccd": bccd}, argument_parser(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        return not all(parts[args.part](args.folder, Path(scratch)))
