"""`steadydet.demo`: train on generated shapes, and save pictures of the result."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from steadydet.api import arguments, data_arguments
from steadydet.api.train import checked_assignment
from steadydet.core.files import make_folder
from steadydet.core.reporter import Reporter
from steadydet.data.dataset import Split
from steadydet.data.loading.batches import plain_plan
from steadydet.data.loading.sample import load_sample
from steadydet.data.pixels.decode import decode
from steadydet.data.pixels.warp import Warp
from steadydet.data.shapes import write_shapes
from steadydet.formats.discovery.layout import PathLike
from steadydet.report.events import Events
from steadydet.run_folder.folder import RunFolder
from steadydet.runtime.ranks import Ranks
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


def demo(
    out: PathLike | None = None,
    *,
    ram: int | str | None = None,
    vram: int | str | None = None,
    device: str | None = None,
    cache_dir: PathLike | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Generate a small segmentation set, train on it, and save pictures of the predictions."""
    started = time.perf_counter()
    Ranks.from_environment().refuse_several("demo")
    folder = RunFolder(data_arguments.optional_path(out) or Path("runs/demo"))
    options = {"ram": ram, "vram": vram, "device": device, "cache_dir": cache_dir}
    options |= {"data": folder.path / "data", "out": folder.path}
    settings, _ = arguments.config_of(None, options, SETTINGS)
    with Events(quiet=quiet) as events, folder.locked():
        write_data(folder.path / "data", events)
        assignment, budget = checked_assignment(settings, folder, Ranks(), events)
        from steadydet.training import job

        if not assignment.saved:
            assignment = with_available_weights(assignment, events)
        summary = job.train(assignment, folder, budget, events, started)
        assert assignment.validation
        pictures = save_pictures(folder.path, assignment.validation, events)
        return summary | {"pictures": str(pictures)}


def write_data(folder: Path, reporter: Reporter) -> None:
    make_folder(folder, "--out")
    for seed, (name, images) in enumerate((("train", 400), ("valid", 40))):
        if not (folder / name / "_annotations.coco.json").exists():
            write_shapes(folder / name, images, SIDE, seed)
    reporter.note(f"Generated pictures of discs, squares and triangles in {folder}.")


def with_available_weights(assignment: Assignment, reporter: Reporter) -> Assignment:
    from steadydet.models.weights.files import imagenet_file
    from steadydet.models.weights.hub import DownloadError

    try:
        imagenet_file(assignment.name, reporter)
    except DownloadError:
        reporter.note(
            "The ResNet-18 weights could not be downloaded, so the demo trains from scratch."
        )
        return replace(assignment, config=assignment.config.model_copy(update={"weights": "none"}))
    return assignment


def save_pictures(run: Path, split: Split, reporter: Reporter) -> Path:
    from steadydet.inference.batching import predict_batch
    from steadydet.inference.stored_model import find_weights
    from steadydet.models.build import build, spec_of
    from steadydet.report.drawing.pictures import draw
    from steadydet.runtime.devices import Device

    weights = find_weights(str(run), reporter)
    model = build(spec_of(weights), weights, 0, reporter)
    names = list(map(str, model.spec.classes))
    folder = run / "predictions"
    folder.mkdir(exist_ok=True)
    for image in split.images[:_PICTURES].tolist():
        plan = plain_plan(split, image, model.spec.resizing)
        detections = predict_batch(model, Device("cpu", "fp32"), [load_sample(plan)])[0].pasted()
        shown = detections.select(np.flatnonzero(detections.scores >= _SHOWN_SCORE))
        picture = decode(split.path(image), 1, Warp((0, 0, SIDE, SIDE), SIDE * _ZOOM, SIDE * _ZOOM))
        draw(picture, _ZOOM, shown, names)
        picture.save(folder / f"{split.path(image).stem}.png")
    return folder
