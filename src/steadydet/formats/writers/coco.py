"""COCO JSON: a folder for each split, with its images beside `_annotations.coco.json`."""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from steadydet.core.classes import Category
from steadydet.core.geometry.masks import Mask, Rle
from steadydet.core.problems import Problems
from steadydet.formats.writers.base import Labelled, Writer, new_text, save_image


class CocoWriter(Writer):
    needs_numbers = True  # pycocotools takes an id that is text for a list of its letters.

    def __init__(self, folder: Path, classes: Sequence[Category], losses: Problems) -> None:
        super().__init__(folder, classes, losses)
        self._ids = self.class_numbers(lowest=0)

    def write_split(self, split: str, images: Iterable[Labelled]) -> None:
        folder = self.folder / split
        waiting, before = folder / "annotations.partial", self.objects
        categories = [
            {"id": key, "name": name} for key, name in zip(self._ids, self.names, strict=True)
        ]
        with new_text(folder / "_annotations.coco.json") as file:
            file.write('{"info": {}, "licenses": [],\n"images": [')
            with new_text(waiting) as annotations:
                for row, image in enumerate(images):
                    save_image(image, folder)
                    size = {"width": image.width, "height": image.height} if image.width else {}
                    entry = {"id": image.id, "file_name": image.name} | size
                    file.write(f"{',' * bool(row)}\n{json.dumps(entry)}")
                    for entry in self._annotations(image):
                        annotations.write(f"{',' * (self.objects > before)}\n{json.dumps(entry)}")
                        self.objects += 1
            file.write(f'],\n"categories": {json.dumps(categories)},\n"annotations": [')
            with waiting.open(encoding="utf-8") as annotations:
                shutil.copyfileobj(annotations, file)
            file.write("]}\n")
        waiting.unlink()

    def finish(self, splits: Sequence[str]) -> None:
        """There is nothing to add, since each split's file lists the classes."""

    def _annotations(self, image: Labelled) -> Iterator[dict[str, Any]]:
        objects = image.objects
        for row, mask in enumerate(objects.masks):
            self.masks += mask is not None
            yield {
                "id": self.objects + 1,  # pycocotools takes the id 0 for no match.
                "image_id": image.id,
                "category_id": self._ids[objects.labels[row]],
                "bbox": objects.xywh[row].tolist(),
                "area": float(objects.areas[row]),
                "iscrowd": int(objects.crowd[row]),
                "segmentation": _segmentation(mask),
            } | ({"difficult": 1} if objects.difficult[row] else {})


def _segmentation(mask: Mask | None) -> object:
    if isinstance(mask, Rle):
        return mask.coco() | {"counts": mask.counts.decode()}
    return [np.asarray(ring).tolist() for ring in mask.rings] if mask else []
