"""Each family's AP from each kind of ONNX file under onnxruntime, against `eval` in float32.

Small models are trained briefly on generated shapes. They are scored on JPEGs of many sizes and
shapes, some large enough that `eval` decodes them small; the ONNX side decodes them whole, and
pycocotools scores it. DETR takes far longer to train, so it is facebook/detr-resnet-50 on the
COCO sample in STEADYDET_TEST_DATA (default: ../shared/data). int8 is calibrated on the training
images, and for DETR on 64 of the scored ones.
"""

import contextlib
import io
import json
from functools import partial

import numpy as np
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import steadydet
from benchmarks import DATA
from benchmarks.peers.onnx_client import Detector
from benchmarks.tools.targets import run_chosen, verdict
from benchmarks.workloads.images import LABELS
from steadydet.data.shapes import write_shapes

SIDE, SCORED_IMAGES, LEAST_POINTS = 96, 400, 10
VARIANTS = {  # The options of each, and the AP points by which it may differ.
    "plain": ({}, 0.2),
    "batch": ({"batch": 2}, 0.3),
    "half": ({"half": True}, 0.3),
    "int8": ({"int8": True}, 2),
    "no-nms": ({"nms": False}, 0.3),
    "tensorrt": ({"runtime": "tensorrt"}, 0.3),
}
RCNN = {"channels": 32, "box_features": 64, "rois": 32, "anchor_size": 16}
RCNN |= {"train_proposals": 64, "proposals": 32}
SINGLE_MAP = RCNN | {"rpn_channels": 32, "anchor_scales": (1, 2, 3), "mask_size": 15}
HEAD = {"channels": 32, "head_convs": 1}
SSD = {"one_stage": {"channels": 64, "maps": 3}, "size": SIDE}
QUERIES = {"channels": 32, "encoder_channels": 32, "queries": 20, "decoder_layers": 2}
QUERIES |= {"encoder_ffn": 64, "decoder_ffn": 64, "encoder_heads": 2, "decoder_heads": 2}
RTDETR = {"detr": QUERIES | {"denoising": 20}, "size": SIDE, "steps": 400}
VIT = {"channels": 64, "queries": 16, "groups": 3, "decoder_layers": 2, "decoder_ffn": 64}
VIT |= {"decoder_heads": 2, "encoder_layers": 12, "encoder_channels": 64, "encoder_heads": 1}
SLOWER = {"optimizer": {"lr": 5e-4}}
TF_SSD = {"one_stage": {"maps": 3}, "size": SIDE, "steps": 1500}
MODELS = {
    "mask-rcnn": {"rcnn": RCNN},
    "faster-rcnn-v2": {"rcnn": RCNN},
    "mask-rcnn-c4": {"rcnn": SINGLE_MAP},
    "faster-rcnn-atrous": {"rcnn": SINGLE_MAP},
    "retinanet": {"one_stage": HEAD | {"anchor_size": 16}},
    "retinanet-lite": {"one_stage": HEAD | {"anchor_size": 16}},
    "fcos": {"one_stage": HEAD},
    "ssd": SSD,
    "ssdlite": SSD,
    "rtdetr": RTDETR,
    "rtdetrv2": RTDETR,
    "rfdetr-seg": {"model": "rfdetr-seg-s", "detr": VIT, "size": SIDE, "steps": 1000, **SLOWER},
    "tf-ssd": {"model": "tf-ssd-mobilenetv1", "tf_network": '{"width":0.25}', **TF_SSD},
}


def write_cut_shapes(folder, images, seed, zooms):
    """Scale square pictures of shapes, and paste each on a wide or a tall background."""
    write_shapes(folder, images, 2 * SIDE, seed)
    coco, rng, moves = json.loads((folder / LABELS).read_text()), np.random.default_rng(seed), {}
    for entry in coco["images"]:
        side = round(SIDE * rng.uniform(*zooms))
        size = rng.permutation([side, round(side * rng.uniform(1, 1.7))])
        corner = (rng.random(2) * (size - side)).astype(int)
        with Image.open(folder / entry["file_name"]) as square:
            picture = Image.new("RGB", size.tolist(), (60, 60, 60))
            picture.paste(square.resize((side, side), Image.BICUBIC), corner.tolist())
        picture.save(folder / entry["file_name"], quality=92)
        entry["width"], entry["height"] = picture.size
        moves[entry["id"]] = side / (2 * SIDE), corner
    for shape in coco["annotations"]:
        scale, corner = moves[shape["image_id"]]
        points = np.reshape(shape["segmentation"], (-1, 2)) * scale + corner
        shape["segmentation"], shape["area"] = [points.ravel().tolist()], shape["area"] * scale**2
        shape["bbox"] = [*points.min(axis=0), *np.ptp(points, axis=0)]
    (folder / LABELS).write_text(json.dumps(coco))


def onnx_ap(file, labels, images, kinds):
    detector, results = Detector(file), []
    with contextlib.redirect_stdout(io.StringIO()):
        truth, figures = COCO(labels), {}
        for image in truth.dataset["images"]:
            for (x0, y0, x1, y1), score, class_id, mask in detector(images / image["file_name"]):
                result = {"image_id": image["id"], "category_id": class_id, "score": score}
                result["bbox"] = [x0, y0, x1 - x0, y1 - y0]
                if mask is not None:
                    result["segmentation"] = rle.encode(np.asfortranarray(mask, np.uint8))
                results.append(result)
        for kind in kinds:
            scoring = COCOeval(truth, truth.loadRes([dict(result) for result in results]), kind)
            scoring.evaluate()
            scoring.accumulate()
            scoring.summarize()
            figures[kind] = scoring.stats[0]
    return figures


def compared(model, labels, images, folder, calibration, **options):
    cpu = {"device": "cpu", "precision": "fp32", "cache_dir": folder, "quiet": True}
    in_torch = steadydet.evaluate(model, labels, images=images, **cpu, **options)["metrics"]
    file, verdicts = folder / "model.onnx", []
    for name, (variant, most_points) in VARIANTS.items():
        data = {"data": calibration, "cache_dir": folder} if "int8" in variant else {}
        try:
            size = steadydet.export(model, file, quiet=True, **options, **variant, **data)["bytes"]
        except steadydet.SteadydetError as error:
            # A model may not suit a variant, or may lose too much in int8. All else is a fault.
            has_reason = isinstance(error, steadydet.InputError) or str(error).startswith("In int8")
            is_met = bool(variant) and has_reason
            verdicts.append(verdict(f"{name} is refused with a reason: {error}", is_met))
            continue
        for kind, ap in onnx_ap(file, labels, images, in_torch).items():
            figures = f"{100 * ap:.2f} to {100 * in_torch[kind]['AP']:.2f}, in {size:,} bytes"
            target = f"{kind} AP within {most_points} points of PyTorch's, and over {LEAST_POINTS}"
            is_met = 100 * abs(ap - in_torch[kind]["AP"]) <= most_points and 100 * ap > LEAST_POINTS
            verdicts.append(verdict(f"{name}: {target}: {figures}", is_met))
    return verdicts


def trained(folder, name):
    write_cut_shapes(folder / "train", 120, 0, (1, 2))
    write_cut_shapes(folder / "scored", SCORED_IMAGES, 1, (0.7, 3))
    family, _, variant = name.rpartition("-")
    has_variant = variant in ("v2", "c4", "atrous", "lite")
    model = f"{family}-test_resnet-{variant}" if has_variant else f"{name}-test_resnet"
    settings = {"size": (SIDE, 160), "steps": 200, "max_dets": 20, "optimizer": {"lr": 3e-3}}
    settings |= {"weights": "none", "val_split": 0, "device": "cpu", "precision": "fp32"}
    settings |= {"data": folder / "train", "out": folder / "run", "cache_dir": folder}
    steadydet.train(quiet=True, **{"model": model} | settings | MODELS[name])
    scored = folder / "scored"
    return compared(folder / "run", scored / LABELS, scored, folder, folder / "train")


def detr(folder):
    sample = DATA / "coco_val2017"
    labels, images = sample / "instances.json", sample / "images"
    return compared("facebook/detr-resnet-50", labels, images, folder, sample, size=(480, 800))


def main():
    run_chosen({name: partial(trained, name=name) for name in MODELS} | {"detr": detr}, __doc__)
