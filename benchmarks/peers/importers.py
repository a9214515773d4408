"""Read a data set with another tool's importer: `importers FORMAT FOLDER OUT.json`.

This runs in the tools' own environment, which need not have steadydet. Each reader yields an
image's stem and its objects. An object is a class name, a box (x0, y0, x1, y1) and COCO run
lengths, where the box or the mask may be None.
"""

import json
import sys
from importlib.metadata import version
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from pycocotools import mask as mask_api


def _encoded(bitmap):
    return mask_api.encode(np.asfortranarray(bitmap, np.uint8))


def pycocotools(folder):
    from pycocotools.coco import COCO

    coco = COCO(folder / "train/_annotations.coco.json")
    for key, image in coco.imgs.items():
        objects = []
        for entry in coco.imgToAnns[key]:
            x, y, width, height = entry["bbox"]
            mask = _encoded(coco.annToMask(entry)) if entry["segmentation"] else None
            name = coco.cats[entry["category_id"]]["name"]
            objects.append((name, [x, y, x + width, y + height], mask))
        yield Path(image["file_name"]).stem, objects


def _datumaro_items(path, kind):
    import datumaro

    dataset = datumaro.Dataset.import_from(str(path), kind)
    names = dataset.categories()[datumaro.AnnotationType.label]
    for item in dataset:
        assert item.media.data is not None, f"the image of {item.id} was not found"
        yield item.id, [(names[own.label].name, own) for own in item.annotations]


def _corners(shape):
    x, y, width, height = map(float, shape.get_bbox())
    return [x, y, x + width, y + height]


def datumaro_voc(folder):
    for stem, shapes in _datumaro_items(folder, "voc"):
        masks = {own.group: (name, own) for name, own in shapes if own.type.name == "mask"}
        boxes, objects = [pair for pair in shapes if pair[1].type.name == "bbox"], []
        for number, (name, box) in enumerate(boxes, 1):
            mask_name, mask = masks.get(number, (name, None))
            assert mask_name == name, f"{stem}: a mask of {mask_name} is in a box of {name}"
            objects.append((name, _corners(box), mask and _encoded(mask.image)))
        yield stem, objects


def datumaro_cvat(folder):
    for stem, shapes in _datumaro_items(folder / "train/annotations.xml", "cvat"):
        objects = [
            (name, None, _encoded(own.image))
            if own.type.name == "mask"
            else (name, _corners(own), None)
            for name, own in shapes
        ]
        yield stem, objects


def supervision_yolo(folder):
    """Datumaro reads no YOLO polygons."""
    import supervision

    paths = (str(folder / part) for part in ("train/images", "train/labels", "data.yaml"))
    dataset = supervision.DetectionDataset.from_yolo(*paths)
    for path, _, found in dataset:
        masks = [None] * len(found) if found.mask is None else map(_encoded, found.mask)
        names = [dataset.classes[label] for label in found.class_id]
        yield Path(path).stem, list(zip(names, found.xyxy.tolist(), masks, strict=True))


def labelme(folder):
    from labelme._label_file import read_label_file  # What its window opens a file with.
    from PIL import Image

    for file in sorted(folder.glob("train/*.json")):
        loaded, objects = read_label_file(filename=str(file)), []
        with Image.open(file.parent / loaded.image_path) as image:
            size = image.height, image.width
        for shape in loaded.shapes:
            points, mask = np.array(shape["points"], float), None
            if shape["shape_type"] == "polygon":
                (mask,) = mask_api.frPyObjects([points.ravel().tolist()], *size)
            objects.append((shape["label"], [*points.min(axis=0), *points.max(axis=0)], mask))
        yield file.stem, objects


def label_studio(folder):
    from label_studio_sdk.converter.brush import decode_rle
    from label_studio_sdk.label_interface import LabelInterface

    interface = LabelInterface((folder / "label_config.xml").read_text(encoding="utf-8"))
    interface.validate()
    for task in json.loads((folder / "train/tasks.json").read_bytes()):
        (work,), objects = task["annotations"], []
        image = folder / unquote(task["data"]["image"].partition("?d=")[2])
        # Version 2.1's validate_task raises TypeError on any task that has annotations.
        assert interface.validate_task({"data": task["data"]}) and image.is_file()
        assert not (faults := interface.validate_prediction(work, return_errors=True)), faults
        assert interface.validate_annotation(work)
        for region in work["result"]:
            value, width, height = (
                region[key] for key in ("value", "original_width", "original_height")
            )
            (name,) = value[region["type"]]
            if "rle" in value:
                pixels = decode_rle(value["rle"]).reshape(height, width, 4)
                objects.append((name, None, _encoded(pixels[..., 3] > 0)))
            else:
                x, y = value["x"], value["y"]
                percent = np.array([x, y, x + value["width"], y + value["height"]])
                objects.append((name, percent * (width, height, width, height) / 100, None))
        yield image.stem, objects


# For each format: the package that reads it, and how.
READERS = {
    "coco": ("pycocotools", pycocotools),
    "voc": ("datumaro", datumaro_voc),
    "yolo": ("supervision", supervision_yolo),
    "labelme": ("labelme", labelme),
    "labelstudio": ("label-studio-sdk", label_studio),
    "cvat": ("datumaro", datumaro_cvat),
}


def _plain(value):
    return value.decode() if isinstance(value, bytes) else value.tolist()


if __name__ == "__main__":
    name, folder, out = sys.argv[1:]
    package, read = READERS[name]
    result = {"tool": f"{package} {version(package)}", "images": dict(read(Path(folder)))}
    Path(out).write_text(json.dumps(result, default=_plain))
