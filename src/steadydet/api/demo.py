"""The demo's own parts: its data, its starting weights and its pictures."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from steadydet.core.files import make_folder
from steadydet.core.problems import Say
from steadydet.data.dataset import Split
from steadydet.data.loading.batches import plain_job
from steadydet.data.loading.sample import load_sample
from steadydet.data.pixels.decode import decode
from steadydet.data.pixels.warp import Warp
from steadydet.data.shapes import write_shapes
from steadydet.training.assignment import Assignment

SIDE = 128
SETTINGS = {
    "model": "mask-rcnn-r18",
    "size": SIDE,
    "batch": 4,
    "steps": 200,
    "max_dets": 20,
    "rcnn.channels": 64,
    "rcnn.box_features": 256,
    "rcnn.anchor_size": 16,
    "rcnn.rois": 32,
    "rcnn.train_proposals": 200,
    "rcnn.proposals": 64,
}
_PICTURES, _ZOOM, _SHOWN_SCORE = 8, 3, 0.5


def write_data(folder: Path, say: Say) -> None:
    make_folder(folder, "--out")
    for seed, (name, images) in enumerate((("train", 400), ("valid", 40))):
        if not (folder / name / "_annotations.coco.json").exists():
            write_shapes(folder / name, images, SIDE, seed)
    say(f"Generated pictures of discs, squares and triangles in {folder}.")


def with_available_weights(assignment: Assignment, say: Say) -> Assignment:
    from steadydet.models.weights.files import imagenet_file
    from steadydet.models.weights.hub import DownloadError

    try:
        imagenet_file(assignment.name, say)
    except DownloadError:
        say("The ResNet-18 weights could not be downloaded, so the demo trains from scratch.")
        return replace(assignment, config=assignment.config.model_copy(update={"weights": "none"}))
    return assignment


def save_pictures(run: Path, split: Split, say: Say) -> Path:
    from steadydet.inference.batching import predict
    from steadydet.models.build import build, spec_of
    from steadydet.report.pictures import draw
    from steadydet.runtime.devices import Device
    from steadydet.training.startup import find_weights

    weights = find_weights(str(run), say)
    model = build(spec_of(weights), weights, 0, say)
    names = [str(category.name) for category in model.spec.classes]
    folder = run / "predictions"
    folder.mkdir(exist_ok=True)
    for image in split.images[:_PICTURES].tolist():
        job = plain_job(split, image, model.spec.resizing)
        found = predict(model, Device("cpu", "fp32"), load_sample(job)).pasted()
        picture = decode(job.path, 1, Warp(job.warp.window, SIDE * _ZOOM, SIDE * _ZOOM))
        draw(picture, _ZOOM, found.select(np.flatnonzero(found.scores >= _SHOWN_SCORE)), names)
        picture.save(folder / f"{job.path.stem}.png")
    return folder
