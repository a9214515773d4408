"""Small COCO files for tests, and a plain reference for masks."""

import json

import numpy as np
from notes import Notes
from PIL import Image
from pycocotools import mask as mask_api

from steadydet.core.reporter import SILENT
from steadydet.data.dataset import open_labels, open_split
from steadydet.data.options import DataOptions


def image(image_id=1, name=None, width=40, height=30):
    return {
        "id": image_id,
        "file_name": name or f"{image_id}.png",
        "width": width,
        "height": height,
    }


def annotation(**fields):
    plain = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [2, 3, 10, 20], "area": 200}
    return plain | {"iscrowd": 0} | fields


def detection(**fields):
    return {"image_id": 1, "category_id": 1, "bbox": [2, 3, 10, 20], "score": 0.5} | fields


def coco(annotations=None, images=None, categories=None):
    return {
        "images": [image()] if images is None else images,
        "categories": [{"id": 1, "name": "cat"}] if categories is None else categories,
        "annotations": [annotation()] if annotations is None else annotations,
    }


def write(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value), encoding="utf-8")
    return path


def picture(path, size=(40, 30), colour="grey"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path)
    return path


def labels(path, progress=SILENT.progress, **options):
    """The store, and the lines said while opening it."""
    said = Notes()
    said.progress = progress
    return open_labels(path, DataOptions(**options, reporter=said)), said


def split(path, **options):
    said = Notes()
    return open_split(path, DataOptions(**options, reporter=said)), said


def encode(bitmap):
    coded = mask_api.encode(np.asfortranarray(bitmap, np.uint8))
    return {"size": coded["size"], "counts": coded["counts"].decode()}


def runs_of(bitmap):
    flat = np.concatenate([[False], bitmap.T.ravel()])
    return np.diff(np.flatnonzero(flat[1:] != flat[:-1]), prepend=0, append=bitmap.size).tolist()


def bitmap_of(rle):
    return mask_api.decode(rle.coco()).astype(bool)
