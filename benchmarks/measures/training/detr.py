"""DETR and RT-DETR: agreement with transformers, crowds, flat memory, and learning.

All parts but `crowded` and `shapes` read the folder of real data in STEADYDET_TEST_DATA.
"""

import contextlib
import io
import json
import re
import shutil

from benchmarks import DATA
from benchmarks.tools.outside import MIB, events, measure, steadydet
from benchmarks.tools.targets import run_chosen, verdict
from benchmarks.workloads.images import both_splits
from steadydet.data.shapes import write_shapes

COCO, DETR = DATA / "coco_val2017", "facebook/detr-resnet-50"

# A busy run's memory swings by 5% with each image. This script pauses after each evaluation, so
# that the memory can be read at rest.
RESTING = """
import sys, time
from steadydet.cli.main import main
from steadydet.core.host_settings import dedicate_process
from steadydet.memory.allocator import shrink_kernel_caches, use_huge_pages
dedicate_process(), use_huge_pages(), shrink_kernel_caches()  # As the command does before torch.
from steadydet.training.loop import Training

def evaluate_and_rest(self, evaluate=Training._evaluate):
    evaluate(self)
    print(f"rests at {time.time()}", file=sys.stderr)
    time.sleep(1)

Training._evaluate = evaluate_and_rest
main()
"""


def transformers_ap():
    import torch
    import transformers
    from PIL import Image
    from pycocotools.coco import COCO as Labels
    from pycocotools.cocoeval import COCOeval

    processor = transformers.AutoImageProcessor.from_pretrained(DETR)
    model = transformers.AutoModelForObjectDetection.from_pretrained(DETR)
    with contextlib.redirect_stdout(io.StringIO()), torch.no_grad():
        labels, results = Labels(COCO / "instances.json"), []
        for entry in labels.imgs.values():
            picture = Image.open(COCO / "images" / entry["file_name"]).convert("RGB")
            output = model(**processor(picture, return_tensors="pt"))
            (detected,) = processor.post_process_object_detection(output, 0.0, [picture.size[::-1]])
            detected["boxes"][:, 2:] -= detected["boxes"][:, :2]
            columns = (detected[key].tolist() for key in ("labels", "boxes", "scores"))
            results += [
                {"image_id": entry["id"], "category_id": label, "bbox": box, "score": score}
                for label, box, score in zip(*columns, strict=True)
            ]
        scoring = COCOeval(labels, labels.loadRes(results), "bbox")
        scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    return scoring.stats[0]


def agreement(folder):
    run = measure(steadydet("eval", DETR, "--data", COCO))
    ap = run.result["metrics"]["bbox"]["AP"]
    small = verdict(f"under 1,536 MiB: {run.peak:,.0f}, in {run.seconds:.0f} s", run.peak < 1536)
    peer_ap = transformers_ap()
    return [
        small,
        verdict(f"AP within 0.005: {ap:.4f} to {peer_ap:.4f}", abs(ap - peer_ap) <= 0.005),
    ]


def crowded(folder):
    data = both_splits(folder / "data", [(1280, 960)] * 4, [2000] * 4, reach=(0.004, 0.012))
    outcomes = []
    for model, weights in (("rtdetr-r18", "imagenet"), ("detr-r50", "coco")):
        options = ["--model", model, "--weights", weights, "--size", 640, "--batch", 4]
        options += ["--steps", 2, "--ram", "4G", "--out", folder / model]
        run = measure(steadydet("train", "--data", data, *options), kill_above=4096)
        line = f"{model} inside 4 GiB: {run.peak:,.0f} MiB, micro-batch {run.result['micro_batch']}"
        outcomes.append(verdict(line, run.peak < 4096))
    return outcomes


def epochs(folder):
    """Train from RT-DETR's stock config, with the data at the paths that the config names."""
    configs = shutil.copytree(DATA / "rtdetr_configs/rtdetr_pytorch/configs", folder / "configs")
    whole, root = json.loads((COCO / "instances.json").read_bytes()), folder / "dataset" / "coco"
    (root / "annotations").mkdir(parents=True)
    for split, images in (("train2017", whole["images"][:24]), ("val2017", whole["images"][24:48])):
        ids = {image["id"] for image in images}
        objects = [entry for entry in whole["annotations"] if entry["image_id"] in ids]
        part = whole | {"images": images, "annotations": objects}
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(part))
        (root / split).mkdir()
        for image in images:
            shutil.copy(COCO / "images" / image["file_name"], root / split)
    config, out = configs / "rtdetr" / "rtdetr_r18vd_6x_coco.yml", folder / "run"
    options = ["-c", config, "-u", "epoches=20", "--size", 256, "--out", out]
    run = measure(steadydet("train", *options, script=RESTING))
    print(f"{run.result['evaluations']} evaluations, {run.peak:,.0f} MiB, {run.seconds:.0f} s")
    print(f"forecast {events(out, 'plan')[0]['ram_bytes'] / MIB:,.0f} MiB")

    rests = [float(start) for start in re.findall(r"rests at ([\d.]+)", run.errors)]
    levels = [max(mib for time, mib, _ in run.trace if 0.2 < time - at < 0.8) for at in rests]
    print("after each evaluation:", *(f"{level:.0f}" for level in levels))
    second, last = levels[1], levels[19]
    line = f"the 20th within 2% of the 2nd: {last:,.0f} to {second:,.0f} MiB"
    return [verdict(line, abs(last / second - 1) <= 0.02)]


def learns(out, *options):
    run = measure(steadydet("train", *options, "--out", out))
    result = run.result
    scores = result["metrics"]["bbox"]
    line = f"AP50 0.8: {scores['AP50']:.3f} (AP {scores['AP']:.3f}) on {result['images']} images"
    return [verdict(line, scores["AP50"] >= 0.8)]


def shapes(folder):
    """Train on the same data as the demo."""
    for seed, (split, images) in enumerate((("train", 400), ("valid", 40))):
        write_shapes(folder / "data" / split, images, 128, seed)
    model = ["--model", "rtdetr-r18", "--weights", "imagenet", "--size", 128]
    return learns(folder / "run", "--data", folder / "data", *model, "--steps", 200)


def raccoon(folder):
    data = ["--data", DATA / "raccoon" / "data" / "test.record", "--val-split", 0.25]
    return learns(folder / "run", *data, "--model", "detr-r50", "--size", "320,448", "--steps", 60)


def main():
    run_chosen(
        {part.__name__: part for part in (agreement, crowded, epochs, shapes, raccoon)}, __doc__
    )
