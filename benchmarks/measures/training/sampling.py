"""What --tile, --time and --balance achieve, on generated data."""

import json

from benchmarks.tools.outside import events, measure, steadydet
from benchmarks.tools.targets import run_chosen, verdict
from benchmarks.workloads.images import LABELS, both_splits
from steadydet.api.demo import SETTINGS, SIDE, write_data
from steadydet.core.reporter import SILENT
from steadydet.data.shapes import write_shapes

_DEMO_MODEL = [f"--set={key}={value}" for key, value in SETTINGS.items() if key != "steps"]
_RARE_ONE_IN = 50


def tiles(folder):
    """Objects of 12 to 20 pixels in images of 4000 x 3000. Each run has ten minutes in all."""
    sizes, reach = [(4000, 3000)] * 20, (6 / 3000, 10 / 4000)
    data, scores = both_splits(folder / "data", sizes, [40] * 20, scored=3, reach=reach), {}
    for name, options in (("tiles", ["--tile", 384]), ("whole", [])):
        options += ["--model", "faster-rcnn-r18", "--time", "10m", "--ram", "2G"]
        run = measure(steadydet("train", "--data", data, *options, "--out", folder / name), 2048)
        scores[name], steps = run.result["metrics"]["bbox"]["AP50"], run.result["steps"]
        print(f"{name}: {steps} steps in {run.seconds:.0f} s and {run.peak:,.0f} MiB")
    return [
        verdict(f"AP50 0.7 in tiles: {scores['tiles']:.3f}", scores["tiles"] >= 0.7),
        verdict(f"under 0.2 without: {scores['whole']:.3f}", scores["whole"] < 0.2),
    ]


def time(folder):
    write_data(folder / "data", SILENT)
    options = ["--data", folder / "data", "--size", 256, "--time", "3m", "--out", folder / "run"]
    run = measure(steadydet("train", *options))
    rates = [event["lr"] for event in events(folder / "run", "step")]
    (plan,), steps = events(folder / "run", "plan"), run.result["steps"]
    figures = f"{run.seconds:.0f} s; {steps} steps, {plan['steps']} planned"
    return [
        verdict(f"within 15% of 180 s: {figures}", abs(run.seconds - 180) <= 27),
        verdict("the schedule completes", rates[-1] < 0.011 * max(rates)),
    ]


def balance(folder):
    """The demo's shapes, with so many images left out that one in 50 has a triangle."""
    write_shapes(folder / "data" / "valid", 100, SIDE, 1)
    write_shapes(folder / "data" / "train", 1200, SIDE, 0)
    coco = json.loads((labels := folder / "data" / "train" / LABELS).read_text())
    rare = {entry["image_id"] for entry in coco["annotations"] if entry["category_id"] == 3}
    common = [image["id"] for image in coco["images"] if image["id"] not in rare]
    kept = {*common, *sorted(rare)[: len(common) // (_RARE_ONE_IN - 1)]}
    for image in coco["images"]:
        if image["id"] not in kept:
            labels.with_name(image["file_name"]).unlink()
    coco["images"] = [image for image in coco["images"] if image["id"] in kept]
    coco["annotations"] = [entry for entry in coco["annotations"] if entry["image_id"] in kept]
    labels.write_text(json.dumps(coco))
    outcomes = []
    for seed in (0, 1):
        scores = []
        for flags in ([], ["--balance"]):
            options = [*flags, "--steps", 150, "--eval-every", 150, "--seed", seed, *_DEMO_MODEL]
            out = folder / f"run-{seed}-{len(flags)}"
            run = measure(steadydet("train", "--data", folder / "data", *options, "--out", out))
            scores.append([entry["bbox"]["AP"] for entry in run.result["per_class"]])
        print("box AP of each class, without and with:", *(f"{s:.3f}" for r in scores for s in r))
        without, balanced = (row[-1] for row in scores)
        figures = f"{without:.3f} to {balanced:.3f}"
        outcomes.append(
            verdict(f"seed {seed}: the rare class's AP rises: {figures}", balanced > without)
        )
    return outcomes


def main():
    run_chosen({"tiles": tiles, "time": time, "balance": balance}, __doc__)
