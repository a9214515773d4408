"""Generate a small segmentation set: discs, squares and triangles on a cluttered ground."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from steadydet.core.files import write_json
from steadydet.core.geometry.instances import Floats
from steadydet.core.geometry.masks import Polygons

_CORNERS = {"disc": 32, "square": 4, "triangle": 3}
_OVERSAMPLE = 4
_PLACING_TRIES = 5


def write_shapes(folder: Path, images: int, side: int, seed: int) -> None:
    """Write images and `_annotations.coco.json`. Equal arguments give equal files."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    coco: dict[str, list[dict[str, Any]]] = {
        "categories": [{"id": n, "name": name} for n, name in enumerate(_CORNERS, 1)],
        "images": [],
        "annotations": [],
    }
    for image_id in range(1, images + 1):
        shapes = _place_shapes(rng, side)
        name = f"{image_id:04}.jpg"
        _paint(rng, side, shapes).save(folder / name, quality=92)
        coco["images"].append({"id": image_id, "file_name": name, "width": side, "height": side})
        for class_id, points in shapes:
            ring = points.ravel().tolist()
            coco["annotations"].append(
                {
                    "id": len(coco["annotations"]) + 1,
                    "image_id": image_id,
                    "category_id": class_id,
                    "bbox": Polygons([ring]).xywh(),
                    "area": round(Polygons([ring]).area(), 2),
                    "iscrowd": 0,
                    "segmentation": [ring],
                }
            )
    write_json(folder / "_annotations.coco.json", coco)


def _place_shapes(rng: np.random.Generator, side: int) -> list[tuple[int, Floats]]:
    circles: list[tuple[Floats, float]] = []
    shapes = []
    for _ in range(_PLACING_TRIES):
        radius = rng.uniform(0.11, 0.24) * side
        centre = rng.uniform(radius, side - radius, 2)
        if all(math.dist(centre, other) > radius + reach for other, reach in circles):
            circles.append((centre, radius))
            kind = int(rng.integers(len(_CORNERS)))
            corners = list(_CORNERS.values())[kind]
            angles = 2 * np.pi * (rng.random() + np.arange(corners) / corners)
            points = centre + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
            shapes.append((kind + 1, points.round(2)))
    return shapes


def _paint(rng: np.random.Generator, side: int, shapes: list[tuple[int, Floats]]) -> Image.Image:
    large = side * _OVERSAMPLE
    blotches = Image.fromarray(rng.integers(20, 110, (6, 6, 3), np.uint8))
    picture = blotches.resize((large, large), Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(picture)
    for _ in range(3):
        colour = tuple(rng.integers(0, 200, 3).tolist())
        canvas.line(rng.uniform(0, large, 4).tolist(), colour, _OVERSAMPLE)
    for class_id, points in shapes:
        # Each class has its own range of colours, so that even an untrained model learns quickly.
        channels = rng.integers(60, 170, 3)
        channels[class_id - 1] = rng.integers(190, 256)
        colour = tuple(channels.tolist())
        canvas.polygon((points * _OVERSAMPLE).ravel().tolist(), colour)
    return picture.reduce(_OVERSAMPLE)
