"""DETR and RT-DETR: agreement with transformers, crowds, and learning.

python benchmarks/detr.py [agreement] [crowded] [shapes] [raccoon]

All but `crowded` and `shapes` read the folder of real data in STEADYDET_TEST_DATA.
"""

import contextlib
import io

import generate
from outside import DATA, measure, run_chosen, steadydet, verdict

from steadydet.data.shapes import write_shapes

COCO, DETR = DATA / "coco_val2017", "facebook/detr-resnet-50"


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
            (found,) = processor.post_process_object_detection(output, 0.0, [picture.size[::-1]])
            found["boxes"][:, 2:] -= found["boxes"][:, :2]
            columns = (found[key].tolist() for key in ("labels", "boxes", "scores"))
            results += [
                {"image_id": entry["id"], "category_id": label, "bbox": box, "score": score}
                for label, box, score in zip(*columns, strict=True)
            ]
        scoring = COCOeval(labels, labels.loadRes(results), "bbox")
        scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    return scoring.stats[0]


def agreement(folder):
    ours = measure(steadydet("eval", DETR, "--data", COCO))
    ap = ours.result["metrics"]["bbox"]["AP"]
    small = verdict(f"under 1,536 MiB: {ours.peak:,.0f}, in {ours.seconds:.0f} s", ours.peak < 1536)
    theirs = transformers_ap()
    return [small, verdict(f"AP within 0.005: {ap:.4f} to {theirs:.4f}", abs(ap - theirs) <= 0.005)]


def crowded(folder):
    data = generate.both_splits(
        folder / "data", [(1280, 960)] * 4, [2000] * 4, reach=(0.004, 0.012)
    )
    outcomes = []
    for model, weights in (("rtdetr-r18", "imagenet"), ("detr-r50", "coco")):
        options = ["--model", model, "--weights", weights, "--size", 640, "--batch", 4]
        options += ["--steps", 2, "--ram", "4G", "--out", folder / model]
        run = measure(steadydet("train", "--data", data, *options), kill_above=4096)
        line = f"{model} inside 4 GiB: {run.peak:,.0f} MiB, micro-batch {run.result['micro_batch']}"
        outcomes.append(verdict(line, run.peak < 4096))
    return outcomes


def learns(out, *options):
    run = measure(steadydet("train", *options, "--out", out))
    result = run.result
    scores = result["metrics"]["bbox"]
    line = f"AP50 0.8: {scores['AP50']:.3f} (AP {scores['AP']:.3f}) on {result['images']} images"
    return [verdict(line, scores["AP50"] >= 0.8)]


def shapes(folder):
    """The demo's data."""
    for seed, (split, images) in enumerate((("train", 400), ("valid", 40))):
        write_shapes(folder / "data" / split, images, 128, seed)
    model = ["--model", "rtdetr-r18", "--weights", "imagenet", "--size", 128]
    return learns(folder / "run", "--data", folder / "data", *model, "--steps", 200)


def raccoon(folder):
    data = ["--data", DATA / "raccoon" / "data" / "test.record", "--val-split", 0.25]
    return learns(folder / "run", *data, "--model", "detr-r50", "--size", "320,448", "--steps", 60)


if __name__ == "__main__":
    run_chosen({own.__name__: own for own in (agreement, crowded, shapes, raccoon)}, __doc__)
