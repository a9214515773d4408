"""Seeded TFRecords with full-size PNG masks, as the TF Object Detection API has them."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from tf_records import encoded, features, write_label_map, write_records

_SCENES = 4  # Records repeat these, since encoding a large mask is slow.


def mask_records(folder, name, images, size=(3000, 4000), masks=50, seed=0):
    """Writes `name` and label_map.pbtxt, and returns the first. `size` is width, height."""
    rng = np.random.default_rng(seed)
    scenes = [_scene(rng, size, masks) for _ in range(min(images, _SCENES))]
    examples = (
        scenes[n % _SCENES] | {"image/filename": f"{n}.jpg", "image/source_id": str(n + 1)}
        for n in range(images)
    )
    write_label_map(Path(folder, "label_map.pbtxt"), ["object"])
    return write_records(Path(folder, name), examples)


def _scene(rng, size, count):
    ground = Image.fromarray(rng.integers(0, 120, (12, 12, 3), np.uint8))
    picture = ground.resize(size, Image.Resampling.BILINEAR)
    boxes, masks = [], []
    for _ in range(count):
        radii = rng.uniform(0.03, 0.15, 2)
        centre = rng.uniform(radii, 1 - radii)
        corners = (np.concatenate([centre - radii, centre + radii]) * (*size, *size)).tolist()
        ImageDraw.Draw(picture).ellipse(corners, tuple(rng.integers(130, 256, 3).tolist()))
        mask = Image.new("L", size)
        ImageDraw.Draw(mask).ellipse(corners, 1)
        boxes.append(np.divide(mask.getbbox(), (*size, *size)))
        masks.append(encoded(mask))
    image = {"encoded": encoded(picture, "JPEG", quality=90)}
    return features(boxes, size, image=image, text=["object"] * count, mask=masks)
