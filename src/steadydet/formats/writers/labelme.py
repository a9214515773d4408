"""LabelMe: a folder for each split, with a JSON file beside each image."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from steadydet.core.classes import Category
from steadydet.core.geometry.masks import Mask, Polygons, Rle
from steadydet.core.problems import Problems
from steadydet.formats.writers.base import Labelled, Writer, new_text, save_image, xml_text
from steadydet.formats.writers.outlines import one_ring

_VERSION = "5.5.0"  # LabelMe warns of a file whose major version differs from its own.
_RESERVED_NAMES = ("_background_", "__ignore__")
_TOLERANCE = 1.0  # In pixels. An outline with a point at every pixel could not be edited.


class LabelMeWriter(Writer):
    needs_sizes = True

    def __init__(self, folder: Path, classes: Sequence[Category], losses: Problems) -> None:
        super().__init__(folder, classes, losses)
        self.keep_only_names(_allowed)

    def write_split(self, split: str, images: Iterable[Labelled]) -> None:
        for image in images:
            save_image(image, self.folder / split)
            document: dict[str, Any] = {
                "version": _VERSION,
                "flags": {},
                "shapes": list(self._shapes(image)),
                "imagePath": image.name,
                "imageData": None,
                "imageHeight": image.height,
                "imageWidth": image.width,
            }
            with new_text(self.folder / split / f"{image.stem}.json") as file:
                file.write(json.dumps(document) + "\n")

    def finish(self, splits: Sequence[str]) -> None:
        with new_text(self.folder / "labels.txt") as file:  # For `labelme --labels`.
            file.writelines(f"{name}\n" for name in self.names)

    def _shapes(self, image: Labelled) -> Iterator[dict[str, Any]]:
        for number, (label, box, mask) in enumerate(self.plain_objects(image), 1):
            ring = None if mask is None else one_ring(mask, image.width, image.height, _TOLERANCE)
            if (
                mask is not None
                and ring is not None
                and _pixels(Polygons([ring.ravel()]), image) != _pixels(mask, image)
            ):
                self.lose("masks become polygons that follow them within a pixel", image)
            yield {
                "label": self.names[label],
                "points": [box[:2], box[2:]] if ring is None else ring.tolist(),
                # Without groups, LabelMe's converters merge the polygons of one class.
                "group_id": None if ring is None else number,
                "description": "",
                "shape_type": "rectangle" if ring is None else "polygon",
                "flags": {},
            }


def _pixels(mask: Mask, image: Labelled) -> Rle:
    return mask.to_rle(image.height, image.width)


def _allowed(name: str) -> str:
    name = xml_text(name)
    return name.strip("_") if name in _RESERVED_NAMES else name
