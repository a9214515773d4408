"""Generated COCO data sets, with pictures of blobs in stated sizes and numbers."""

import itertools
import json

import numpy as np
from PIL import Image, ImageDraw

LABELS = "_annotations.coco.json"


def blobs(folder, sizes, objects, *, reach=(0.03, 0.15), seed=0, classes=1, first_id=1):
    """One JPEG for each (width, height) and object count. A seed gives one scene at any size."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(seed)
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    images, annotations = [], []
    for image_id, ((width, height), count) in enumerate(zip(sizes, objects, strict=True), 1):
        ground = Image.fromarray(rng.integers(0, 120, (12, 12, 3), np.uint8))
        picture = ground.resize((width, height), Image.Resampling.BILINEAR)
        canvas = ImageDraw.Draw(picture)
        for _ in range(count):
            radii = rng.uniform(*reach, 2)
            points = (rng.uniform(radii, 1 - radii) + radii * circle) * (width, height)
            canvas.polygon(points.ravel().tolist(), tuple(rng.integers(130, 256, 3).tolist()))
            extent = np.ptp(points, axis=0)
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": len(annotations) % classes + first_id,
                    "bbox": [*points.min(axis=0).tolist(), *extent.tolist()],
                    "area": float(extent.prod() * np.pi / 4),
                    "iscrowd": 0,
                    "segmentation": [points.round(2).ravel().tolist()],
                }
            )
        picture.save(folder / f"{image_id}.jpg", quality=90)
        images.append(
            {"id": image_id, "file_name": f"{image_id}.jpg", "width": width, "height": height}
        )
    names = ["blob"] + [f"blob {n}" for n in range(2, classes + 1)]
    categories = [{"id": n, "name": name} for n, name in enumerate(names, first_id)]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (folder / LABELS).write_text(json.dumps(coco))


def both_splits(folder, sizes, objects, *, scored=2, **options):
    blobs(folder / "train", sizes, objects, **options)
    blobs(folder / "valid", sizes[:scored], objects[:scored], seed=1, **options)
    return folder


def scenes(folder):
    """The categories of a folder of blobs, and each image's entry with its annotations."""
    coco = json.loads((folder / LABELS).read_text())
    objects = {image["id"]: [] for image in coco["images"]}
    for annotation in coco["annotations"]:
        objects[annotation["image_id"]].append(annotation)
    return coco["categories"], [(image, objects[image["id"]]) for image in coco["images"]]


def repeat(folder, count):
    """Rewrite a folder's labels to list `count` images, which reuse its pictures in turn."""
    categories, distinct = scenes(folder)
    images, annotations = [], []
    for image_id, (image, objects) in zip(range(1, count + 1), itertools.cycle(distinct)):
        images.append(image | {"id": image_id})
        for annotation in objects:
            annotations.append(annotation | {"id": len(annotations) + 1, "image_id": image_id})
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (folder / LABELS).write_text(json.dumps(coco))


def coco_sized(folder, images, polygons):
    """Labels like COCO's train set: 80 classes, about 24 points a polygon, in no order.

    Every entry names the same picture.
    """
    folder.mkdir(parents=True)
    Image.effect_noise((640, 480), 20).convert("RGB").save(folder / "picture.jpg", quality=90)
    rng = np.random.default_rng(0)
    shapes = []
    for _ in range(1000):
        points = (rng.uniform(0, 300, 2) + rng.uniform(0, 150, (rng.integers(8, 41), 2))).round(2)
        box = [*points.min(axis=0).tolist(), *np.ptp(points, axis=0).round(2).tolist()]
        fields = {
            "segmentation": [points.ravel().tolist()],
            "bbox": box,
            "area": 900.5,
            "iscrowd": 0,
        }
        shapes.append(json.dumps(fields)[1:-1])
    entry = '{{"id": {}, "file_name": "picture.jpg", "width": 640, "height": 480}}'
    categories = json.dumps([{"id": n, "name": f"class {n}"} for n in range(80)])
    path = folder / "labels.json"
    with path.open("w") as file:
        file.write('{"images": [' + ",".join(entry.format(5 * n) for n in range(images)))
        file.write('], "annotations": [')
        for n, image in enumerate(rng.integers(images, size=polygons).tolist()):
            links = f'"id": {n + 1}, "image_id": {5 * image}, "category_id": {n % 80}'
            file.write(f"{',' * bool(n)}{{{links}, {shapes[n % 1000]}}}")
        file.write(f'], "categories": {categories}}}')
    return path
