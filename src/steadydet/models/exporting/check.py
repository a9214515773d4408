"""Run the written file in onnxruntime, against what PyTorch finds in the same pictures."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from steadydet.core.geometry.instances import Floats
from steadydet.core.geometry.resize import Resize
from steadydet.models.detector import Detector
from steadydet.models.exporting.graph import CLASS_THRESHOLDS
from steadydet.models.exporting.network import THRESHOLD
from steadydet.models.exporting.running import Arrays, ExportedFile, detect
from steadydet.models.exporting.variant import Variant

_ALL_SCORES = -1.0


class Tolerance(NamedTuple):
    box: float  # A share of the picture's long side.
    score: float  # For a score of 1. It falls with the square root.
    mask: float
    least_agreeing: float  # Rounding can turn a near tie in NMS, or at the cap, either way.


FLOAT32, FLOAT16 = Tolerance(2e-3, 2e-3, 0.02, 0.9), Tolerance(1e-2, 3e-2, 0.2, 0.7)


class Trial(NamedTuple):
    pictures: list[Image.Image]
    threshold: float | None  # Replaces the file's threshold.
    expected: Arrays


class Agreement(NamedTuple):
    size: tuple[int, int]
    detections: int
    agreeing: int
    box_error: float  # The largest among those that agree, in pixels.
    score_error: float

    def passes(self, tolerance: Tolerance = FLOAT32) -> bool:
        return self.agreeing >= tolerance.least_agreeing * self.detections


def tolerance_of(variant: Variant) -> Tolerance:
    return FLOAT16 if variant.precision == "float16" else FLOAT32


def make_trials(model: Detector, class_thresholds: Floats | None, variant: Variant) -> list[Trial]:
    """Wide and shrunk, tall and enlarged, and a strip. A good model finds nothing in made-up
    pictures, so these keep every score; the last trial is of the file as users will run it.
    """
    side, trials = model.spec.size[0], []
    shapes = [(1.83, 1.37, _ALL_SCORES), (0.47, 0.81, _ALL_SCORES), (2.6, 0.45, _ALL_SCORES)]
    for number, (across, down, threshold) in enumerate([*shapes, (0.9, 0.9, None)]):
        seeds = [number, number + 4] if variant.takes_several and number % 2 else [number]
        pictures = [_picture(round(across * side), round(down * side), seed) for seed in seeds]
        least_scores = threshold, None if threshold else class_thresholds
        found = [detect(model, picture, *least_scores, variant) for picture in pictures]
        expected = {name: np.concatenate([each[name] for each in found]) for name in found[0]}
        if variant.has_batch_axis:
            counts = [len(each["scores"]) for each in found]
            expected["image_indices"] = np.repeat(np.arange(len(found)), counts)
        trials.append(Trial(pictures, threshold, expected))
    return trials


def run_trials(
    file: Path,
    trials: list[Trial],
    class_thresholds: Floats | None,
    resize: Resize,
    variant: Variant,
) -> list[Agreement]:
    shapes: dict[str, tuple[int, ...]] = {THRESHOLD: ()}
    if class_thresholds is not None:
        shapes[CLASS_THRESHOLDS] = class_thresholds.shape
    agreements = []
    for threshold in dict.fromkeys(trial.threshold for trial in trials):
        replaced = {
            name: np.full(shape, threshold, np.float32)
            for name, shape in shapes.items()
            if threshold is not None
        }
        exported = ExportedFile(file, resize, variant, replaced)
        for pictures, _, expected in (trial for trial in trials if trial.threshold == threshold):
            found = exported.detect(pictures)
            agreements.append(compare(expected, found, pictures[0].size, tolerance_of(variant)))
        del exported
    return agreements


def compare(
    expected: Arrays, found: Arrays, size: tuple[int, int], tolerance: Tolerance = FLOAT32
) -> Agreement:
    """Pair detections one to one, in any order."""
    unpaired, errors = _rows_by_image_and_class(found), []
    for key, rows in _rows_by_image_and_class(expected).items():
        free = np.array(unpaired[key], np.int64)
        for row in rows:
            score = expected["scores"][row]
            moved = np.abs(found["boxes"][free] - expected["boxes"][row]).max(axis=1)
            rescored = np.abs(found["scores"][free] - score)
            alike = moved <= tolerance.box * max(size)
            alike &= rescored <= tolerance.score * score**0.5
            for twin in sorted(np.flatnonzero(alike), key=moved.__getitem__):
                masks = found.get("masks")
                redrawn = 0 if masks is None else masks[free[twin]] - expected["masks"][row]
                if np.abs(redrawn).max() <= tolerance.mask:
                    errors.append((moved[twin], rescored[twin]))
                    free = np.delete(free, twin)
                    break
    box_error, score_error = np.max([(0, 0), *errors], axis=0).tolist()
    count = max(len(expected["scores"]), len(found["scores"]))
    return Agreement(size, count, len(errors), box_error, score_error)


def _rows_by_image_and_class(outputs: Arrays) -> defaultdict[Any, list[int]]:
    images = outputs.get("image_indices", np.zeros(len(outputs["scores"]), np.int64))
    rows = defaultdict(list)
    for row, key in enumerate(zip(images.tolist(), outputs["class_ids"].tolist(), strict=True)):
        rows[key].append(row)
    return rows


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
