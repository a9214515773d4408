"""Run the written file in onnxruntime, against what PyTorch finds in the same pictures."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from steadydet.core.geometry.instances import Floats
from steadydet.data.pixels.pointwise import resampled
from steadydet.models.batch import Images
from steadydet.models.detector import Detector
from steadydet.models.exporting.graph import CLASS_THRESHOLDS, metadata, resizer
from steadydet.models.exporting.network import THRESHOLD, scoring_over

Outputs = dict[str, NDArray[Any]]
_PROVIDERS, _FILTER = ["CPUExecutionProvider"], Image.Resampling.BILINEAR
_ALL_SCORES = -1.0
_SCORE_TOLERANCE, _MASK_TOLERANCE = 2e-3, 0.02
_BOX_TOLERANCE = 2e-3  # Of the picture's long side.
_LEAST_AGREEING = 0.9  # Rounding can turn a near tie in NMS, or at the cap, either way.


class Trial(NamedTuple):
    pixels: NDArray[np.uint8]
    threshold: float | None  # Replaces the file's threshold.
    expected: Outputs


class Agreement(NamedTuple):
    size: tuple[int, int]
    detections: int
    agreeing: int
    box_error: float  # The largest among those that agree, in pixels.
    score_error: float

    @property
    def passes(self) -> bool:
        return self.agreeing >= _LEAST_AGREEING * self.detections


def make_trials(model: Detector, class_thresholds: Floats | None = None) -> list[Trial]:
    """Wide and shrunk, tall and enlarged, and a strip. A good model finds nothing in made-up
    pictures, so these keep every score; the last trial is of the file as users will run it.
    """
    side = model.spec.size[0]
    shapes = [(1.83, 1.37, _ALL_SCORES), (0.47, 0.81, _ALL_SCORES), (2.6, 0.45, _ALL_SCORES)]
    trials = []
    for seed, (across, down, threshold) in enumerate([*shapes, (0.9, 0.9, None)]):
        picture = _picture(round(across * side), round(down * side), seed)
        expected = detect(model, picture, threshold, None if threshold else class_thresholds)
        trials.append(Trial(np.asarray(picture), threshold, expected))
    return trials


def detect(
    model: Detector,
    picture: Image.Image,
    threshold: float | None = None,
    class_thresholds: Floats | None = None,
) -> Outputs:
    """The outputs that the file must give, computed with PyTorch and Pillow."""
    spec = model.spec
    width, height = size = spec.resizing.fitted(*picture.size)
    if spec.resizing.is_pointwise:
        pixels = resampled(picture, (0, 0, *picture.size), size)
    else:
        pixels = np.asarray(_resized(picture, size))
    canvas = np.zeros((*spec.resizing.canvas([size])[::-1], 3), pixels.dtype)
    canvas[:height, :width] = pixels
    images = Images.single(torch.from_numpy(canvas), height, width)
    threshold = spec.score_threshold if threshold is None else threshold
    with torch.no_grad(), scoring_over(model, threshold):
        (found,) = model.detect(images, spec.max_dets)
    ids = np.array([category["id"] for category in metadata(spec)["classes"]], object)
    outputs = {
        "boxes": found.xyxy.numpy() * np.tile(np.divide(picture.size, size), 2),
        "scores": found.scores.numpy(),
        "class_ids": ids[found.labels.numpy()],
    } | ({} if found.masks is None else {"masks": found.masks.numpy()})
    if class_thresholds is None:
        return outputs
    is_kept = outputs["scores"] >= class_thresholds[found.labels.numpy()]
    return {name: values[is_kept] for name, values in outputs.items()}


def run_trials(
    file: Path, trials: list[Trial], class_thresholds: Floats | None = None
) -> list[Agreement]:
    shapes: dict[str, tuple[int, ...]] = {THRESHOLD: ()}
    if class_thresholds is not None:
        shapes[CLASS_THRESHOLDS] = class_thresholds.shape
    agreements = []
    for threshold in dict.fromkeys(trial.threshold for trial in trials):
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # Both take much memory.
        replaced = {  # The session only borrows these values, so they must outlive it.
            name: onnxruntime.OrtValue.ortvalue_from_numpy(np.full(shape, threshold, np.float32))
            for name, shape in shapes.items()
            if threshold is not None
        }
        for name, value in replaced.items():
            options.add_initializer(name, value)
        session = onnxruntime.InferenceSession(file, options, _PROVIDERS)
        for trial in trials:
            if trial.threshold == threshold:
                outputs = session.run(list(trial.expected), {"image": trial.pixels})
                found = dict(zip(trial.expected, outputs, strict=True))
                agreements.append(compare(trial.expected, found, trial.pixels.shape[1::-1]))
        del session
    return agreements


def compare(expected: Outputs, found: Outputs, size: tuple[int, int]) -> Agreement:
    """Pair detections one to one, in any order."""
    free, errors = np.ones(len(found["scores"]), bool), []
    for row, score in enumerate(expected["scores"]):
        moved = np.abs(found["boxes"] - expected["boxes"][row]).max(axis=1)
        rescored = np.abs(found["scores"] - score)
        alike = free & (found["class_ids"] == expected["class_ids"][row])
        alike &= (moved <= _BOX_TOLERANCE * max(size)) & (rescored <= _SCORE_TOLERANCE * score**0.5)
        for twin in sorted(np.flatnonzero(alike), key=moved.__getitem__):
            redrawn = found["masks"][twin] - expected["masks"][row] if "masks" in found else 0
            if np.abs(redrawn).max() <= _MASK_TOLERANCE:
                free[twin] = False
                errors.append((moved[twin], rescored[twin]))
                break
    box_error, score_error = np.max([(0, 0), *errors], axis=0).tolist()
    count = max(len(expected["scores"]), len(free))
    return Agreement(size, count, len(errors), box_error, score_error)


def _resized(picture: Image.Image, size: tuple[int, int]) -> Image.Image:
    """onnxruntime rounds a few pixels the other way, which is enough to move a DETR's weakest
    guesses. So its pixels are taken wherever they are within a level of Pillow's on each axis.
    """
    session = onnxruntime.InferenceSession(resizer().SerializeToString(), providers=_PROVIDERS)
    inputs = {"image": np.asarray(picture), "resized_size": np.array(size[::-1], np.int64)}
    (theirs,), ours = session.run(None, inputs), np.asarray(picture.resize(size, _FILTER))
    return Image.fromarray(np.where(np.abs(theirs.astype(np.int16) - ours) <= 2, theirs, ours))


def _picture(width: int, height: int, seed: int) -> Image.Image:
    """Blobs under grain. A plain area would give its anchors equal scores, in no set order."""
    rng = np.random.default_rng(seed)
    ground = Image.fromarray(rng.integers(20, 140, (7, 7, 3), np.uint8))
    picture = ground.resize((width, height), Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(picture)
    for draw in (canvas.ellipse, canvas.rectangle) * 4:
        corner = rng.uniform(0, 0.75, 2) * picture.size
        box = np.append(corner, corner + rng.uniform(0.15, 0.4, 2) * min(picture.size))
        draw(box.tolist(), tuple(rng.integers(0, 230, 3).tolist()))
    grain = rng.integers(0, 25, (height, width, 3), np.uint8)
    return Image.fromarray(np.minimum(np.asarray(picture), 230) + grain)
