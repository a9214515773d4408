"""Whether other tools' importers read the detections from each format of `predict --to`.

PYTHON belongs to an environment for those tools, whose OpenCV builds clash with the tracker's:

    python -m venv tools
    tools/bin/pip install datumaro label-studio-sdk labelme pycocotools supervision

Run it with a model that finds boxes, and with one that finds masks. The PHOTOS need distinct stems.
"""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from pycocotools import mask as mask_api

from benchmarks.peers.importers import READERS
from benchmarks.tools.outside import measure, steadydet
from benchmarks.tools.targets import argument_parser, verdict

# In the other formats a box is cut to its image, and a mask's box is its extent.
KEEP_BOXES = ("coco", "voc")
PIXELS_OFF = 0.01
# LabelMe's polygons are simplified, and supervision fills a YOLO polygon's outline too.
LEAST_MASK_IOU = {"labelme": 0.9, "yolo": 0.9}


def detections(folder):
    """For each image's stem, its (class name, COCO result) pairs. Each result gains a `size`."""
    listing = json.loads((folder / "images.json").read_bytes())
    names = {entry["id"]: entry["name"] for entry in listing["categories"]}
    images = {entry["id"]: entry for entry in listing["images"]}
    found = {Path(image["file_name"]).stem: [] for image in images.values()}
    for entry in json.loads((folder / "detections.json").read_bytes()):
        image = images[entry["image_id"]]
        entry["size"] = image["width"], image["height"]
        found[Path(image["file_name"]).stem].append((names[entry["category_id"]], entry))
    return found


def corners(xywh):
    x, y, width, height = xywh
    return np.array([x, y, x + width, y + height])


def extent(mask):
    return corners(mask_api.toBbox(mask))


def compare(to, expected, imported):
    """The largest error of a box's side, and the IoU of all the masks' pixels, if there are any."""
    gap, common, either = 0, 0, 0
    for stem, objects in expected.items():
        masks = [entry.get("segmentation") for _, entry in objects]
        masks = [mask if mask and mask_api.area(mask) else None for mask in masks]
        # VOC has one picture for all the masks, so it gives a pixel to only one of them.
        layers = (mask_api.decode(mask).astype(int) for mask in masks if mask)
        counted = to != "voc" or sum(layers) < 2
        for (_, entry), ours, (_, box, theirs) in zip(objects, masks, imported[stem], strict=True):
            wanted = corners(entry["bbox"])
            if to not in KEEP_BOXES:
                wanted = extent(ours) if ours else wanted.clip(0, entry["size"] * 2)
            gap = max(gap, np.abs(wanted - (box or extent(theirs))).max())
            if ours:
                ours, theirs = mask_api.decode(ours), mask_api.decode(theirs) if theirs else 0
                common += int((ours & theirs & counted).sum())
                either += int(((ours | theirs) & counted).sum())
    return gap, common / either if either else None


def check(python, to, predictions, expected):
    data, out = predictions.with_name(to), predictions.with_name(f"{to}.json")
    assert measure(steadydet("convert", predictions, data, "--to", to)).result["objects"]
    command = [python, "-m", "benchmarks.peers.importers", to, data, out]
    reading = subprocess.run(command, capture_output=True, text=True)
    if reading.returncode:
        return verdict(f"{to} is accepted:\n{reading.stderr[-1500:]}", False)
    tool, imported = json.loads(out.read_bytes()).values()
    ours, theirs = (
        {stem: [name for name, *_ in objects] for stem, objects in images.items()}
        for images in (expected, imported)
    )
    if ours != theirs:
        return verdict(f"{to} has the same images and classes in {tool}", False)
    gap, iou = compare(to, expected, imported)
    figures = f"{sum(map(len, ours.values()))} boxes within {gap:.4f} pixels"
    figures += "" if iou is None else f", mask IoU {iou:.4f}"
    met = gap <= PIXELS_OFF and (iou is None or iou >= LEAST_MASK_IOU.get(to, 1))
    return verdict(f"{to} is read alike by {tool}: {figures}", met)


def main():
    parser = argument_parser(__doc__)
    for name in ("python", "model", "photos"):
        parser.add_argument(name, metavar=name.upper())
    parser.add_argument("--threshold", default="0.5")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # `predict --to` is these two steps, and keeps no detections to compare with.
        predictions = Path(scratch) / "predictions"
        options = ["--out", predictions, "--threshold", given.threshold, "--no-pictures"]
        assert measure(steadydet("predict", given.model, given.photos, *options)).result["images"]
        expected = detections(predictions)
        outcomes = [check(given.python, to, predictions, expected) for to in READERS]
    return not all(outcomes)
