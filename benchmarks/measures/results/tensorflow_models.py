"""Carried-over models beside TensorFlow: detections, losses, and learning on.

Each FOLDER holds a training folder called `train`, and `detections.json` with TensorFlow's best
20 on images of coco_val2017. `losses` runs the API in the Python that STEADYDET_TEST_TENSORFLOW
names, which must be of the checkpoint's version.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tiny
import torch
from tf_files import dense_paste

import steadydet
from benchmarks import DATA, ROOT
from benchmarks.tools.targets import argument_parser, verdict
from steadydet.api.demo import write_data
from steadydet.core.reporter import SILENT
from steadydet.inference.stored_model import find_weights
from steadydet.models.build import build

_LOSSES = {
    "RPNLoss/localization": "rpn_box",
    "RPNLoss/objectness": "rpn_class",
    "mask": "mask",
    "localization": "box",
    "classification": "class",
}
# With these, the samplers take every anchor and every proposal, and no norm is live.
_NOTHING_SAMPLED = {
    "faster_rcnn": "first_stage_minibatch_size: 100000 first_stage_max_proposals: 32 "
    "second_stage_batch_size: 32 second_stage_balance_fraction: 0.99",
    "ssd": "freeze_batchnorm: true",
}


def detections(folder, scratch):
    """TensorFlow may zero a crop's last samples at the image's edge, so such boxes are excused."""
    model = steadydet.load(folder / "train", threshold=0, precision="fp32", quiet=True)
    errors, overlaps, excused, missed = [], [], 0, 0
    for theirs in json.loads((folder / "detections.json").read_text())["images"]:
        ours = model.predict(DATA / "coco_val2017" / "images" / theirs["image"])
        size, masks = np.array([theirs["width"], theirs["height"]]), theirs.get("box_masks", ())
        for row, box in enumerate(np.array(theirs["boxes"])):
            moved, rescored = (
                np.abs(ours.xyxy - box).max(axis=1),
                abs(ours.scores - theirs["scores"][row]),
            )
            alike = (
                (moved < 0.5) & (rescored < 1e-3) & np.equal(ours.class_ids, theirs["classes"][row])
            )
            is_at_edge = "rcnn" in model.name and (box[2:] > 0.97 * size).any()
            if not alike.any():
                excused, missed = excused + is_at_edge, missed + (not is_at_edge)
                continue
            errors.append((rescored[twin := alike.argmax()], moved[twin]))
            if row < len(masks) and (box[2:] < size - 1e-2).all():
                mask = dense_paste(masks[row], box, *size[::-1])
                overlaps.append(
                    ((mask & ours.mask(twin)).sum() + 1) / ((mask | ours.mask(twin)).sum() + 1)
                )
    score, pixels = np.max([(0, 0), *errors], axis=0)
    figures = (
        f"{len(errors)} within {score:.0e} and {pixels:.3f} px, {excused} excused, {missed} missed"
    )
    figures += f"; {len(overlaps)} masks from IoU {min(overlaps):.3f}" if overlaps else ""
    return verdict(
        f"{folder.name}, {model.name}: {figures}", not missed and min([1, *overlaps]) >= 0.98
    )


def losses(folder, scratch):
    """SSD gets one image, since TensorFlow divides by a batch's matches, and we by each image's."""
    copy = shutil.copytree(folder / "train", scratch / "train")
    text = (copy / "pipeline.config").read_text()
    kind = "ssd" if re.search(r"\bssd {", text) else "faster_rcnn"
    for name in (
        *re.findall(r"(\w+):", _NOTHING_SAMPLED[kind]),
        "batch_norm_trainable",
        r"use_static\w*",
    ):
        text = re.sub(rf"\b{name}:.*", "", text)
    text = text.replace(f" {kind} {{", f" {kind} {{ {_NOTHING_SAMPLED[kind]}")
    (copy / "pipeline.config").write_text(text.replace("use_dropout: true", "use_dropout: false"))
    weights = find_weights(str(copy), SILENT)
    model, rng = build(weights.spec, weights, 0, SILENT), np.random.default_rng(0)
    side, count, classes = (
        weights.spec.size[0],
        1 if kind == "ssd" else 2,
        len(weights.spec.classes),
    )
    pixels = (
        rng.integers(0, 256, (count, side // 4, side // 4, 3), np.uint8).repeat(4, 1).repeat(4, 2)
    )
    xyxy = np.array([[20, 30, 170, 200], [95, 60, 241, 163], [140, 120, 220, 250]]) * side // 256
    labels, masks = rng.integers(0, classes, (count, 3)), np.zeros((count, 3, side, side), "f4")
    for number, (x0, y0, x1, y1) in enumerate(xyxy):
        masks[:, number, y0:y1, x0:x1] = 1
    boxes, one_hot = np.tile(xyxy[:, [1, 0, 3, 2]] / side, (count, 1, 1)), np.eye(classes)[labels]
    truth = {"boxes": boxes.astype("f4"), "classes": one_hot.astype("f4"), "masks": masks}
    np.savez(scratch / "batch.npz", pixels=pixels, **truth)
    oracle = [
        os.environ["STEADYDET_TEST_TENSORFLOW"],
        ROOT / "benchmarks/peers/tensorflow_losses.py",
    ]
    printed = subprocess.check_output(
        [*oracle, copy, scratch / "batch.npz"], stderr=subprocess.DEVNULL
    )
    full = np.ones((3, 56, 56), bool)
    samples = [
        tiny.sample(image, xyxy, own, masks=full) for image, own in zip(pixels, labels, strict=True)
    ]
    with torch.no_grad():
        ours = model.losses(*tiny.uploaded(samples, (side, side)))
    gaps = {}
    for name, value in json.loads(printed.splitlines()[-1]).items():
        key = next(key for word, key in _LOSSES.items() if word in name)
        print(f"  {key}: {value:.6f} and {ours[key] / count:.6f}")
        gaps[key] = abs(float(ours[key]) / count - value) / max(value, 1)
    return verdict(
        f"{folder.name}: losses within 1e-3: {max(gaps.values()):.0e}", max(gaps.values()) < 1e-3
    )


def learning(folder, scratch):
    write_data(scratch / "data", SILENT)
    options = {"data": scratch / "data", "out": scratch / "run", "size": 128, "quiet": True}
    is_rcnn = "faster_rcnn {" in (folder / "train" / "pipeline.config").read_text()
    options |= {"set": {"rcnn.anchor_size": 48, "rcnn.rois": 16}} if is_rcnn else {}
    # A random backbone behind frozen norms is thrown off by the rates that suit a trained one.
    rates = {"lr": 3e-4, "backbone_lr_factor": 0.03} if is_rcnn else {"lr": 1e-3}
    options |= {"steps": 1000, "eval_every": 1000, "optimizer": rates}
    summary = steadydet.train(weights=folder / "train", **options)
    scores = {kind: figures["AP50"] for kind, figures in summary["metrics"].items()}
    shown = ", ".join(f"{kind} {score:.2f}" for kind, score in scores.items())
    return verdict(
        f"{folder.name} learns the demo's data to AP50 0.8: {shown}", min(scores.values()) >= 0.8
    )


def main():
    parts = {"detections": detections, "losses": losses, "learning": learning}
    parser = argument_parser(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    given, outcomes = parser.parse_args(), []
    for folder in given.folders:
        with tempfile.TemporaryDirectory() as scratch:
            outcomes.append(parts[given.part](folder, Path(scratch)))
    sys.exit(not all(outcomes))
