"""Label Studio: `tasks.json` and `images` for each split, and the project's `label_config.xml`."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from steadydet.core.classes import Category
from steadydet.core.errors import InputError
from steadydet.core.geometry.masks import Box, Mask
from steadydet.core.problems import Problems
from steadydet.formats.writers.base import Labelled, Writer, new_text, save_image, xml_text
from steadydet.formats.writers.outlines import boxed_bitmap, lone_polygon

_BOX, _POLYGON, _BRUSH = "RectangleLabels", "PolygonLabels", "BrushLabels"
_CHANNELS = 4
_LONGEST_RUN = 1 << 16
# After a brush's count of values: their 8 bits, and four sizes for a run's length, each less one.
_BRUSH_SIZES = f"{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"


class LabelStudioWriter(Writer):
    needs_sizes = True

    def __init__(self, folder: Path, classes: Sequence[Category], losses: Problems) -> None:
        super().__init__(folder, classes, losses)
        self.keep_only_names(lambda name: xml_text(name).lstrip("$"))  # $name is a task's field.
        self._tools: set[str] = set()  # The drawing tools that the labels need.

    def write_split(self, split: str, images: Iterable[Labelled]) -> None:
        with new_text(self.folder / split / "tasks.json") as file:
            file.write("[")
            for row, image in enumerate(images):
                save_image(image, self.folder / split / "images")
                objects = enumerate(self.plain_objects(image), 1)
                results = [self._result(number, *parts, image) for number, parts in objects]
                address = f"/data/local-files/?d={quote(f'{split}/images/{image.name}')}"
                work = {"was_cancelled": False, "result": results}
                task = {"data": {"image": address}, "annotations": [work]}
                file.write(f"{',' * bool(row)}\n{json.dumps(task)}")
            file.write("\n]\n")

    def finish(self, splits: Sequence[str]) -> None:
        view = Element("View")
        SubElement(view, "Image", name="image", value="$image", zoom="true")
        for tool in sorted(self._tools) or [_BOX]:
            labels = SubElement(view, tool, name=tool.lower(), toName="image")
            for name in self.names:
                SubElement(labels, "Label", value=name)
        indent(view)
        with new_text(self.folder / "label_config.xml") as file:
            file.write(tostring(view, "unicode") + "\n")

    def _result(
        self, number: int, label: int, box: Box, mask: Mask | None, image: Labelled
    ) -> dict[str, Any]:
        tool, geometry = _shape(box, mask, image)
        self._tools.add(tool)
        return {
            "id": f"object{number}",
            "type": tool.lower(),
            "from_name": tool.lower(),
            "to_name": "image",
            "original_width": image.width,
            "original_height": image.height,
            "image_rotation": 0,
            "value": geometry | {tool.lower(): [self.names[label]]},
        }


def _shape(box: Box, mask: Mask | None, image: Labelled) -> tuple[str, dict[str, Any]]:
    percent = np.array([image.width, image.height]) / 100  # Dividing by it can give just over 100.
    if mask is None:
        (x, y), (right, bottom) = (np.reshape(box, (2, 2)) / percent).clip(0, 100).tolist()
        return _BOX, {"x": x, "y": y, "width": right - x, "height": bottom - y, "rotation": 0}
    if (ring := lone_polygon(mask, image.width, image.height)) is not None:
        # Filling rounds halves up, so a point on half a pixel must not come back lower.
        points = ring / percent
        points = np.where(points * percent < ring, np.nextafter(points, np.inf), points)
        return _POLYGON, {"points": points.clip(0, 100).tolist(), "closed": True}
    return _BRUSH, {"format": "rle", "rle": _brush_code(mask, image)}


def _brush_code(mask: Mask, image: Labelled) -> list[int]:
    """The run lengths of an image-sized RGBA picture, row by row, as `brush_mask` reads them."""
    if (total := _CHANNELS * image.width * image.height) >= 1 << 32:
        raise InputError(f"{image.name} is too large for a Label Studio brush. Use --to cvat.")
    bitmap, left, top = boxed_bitmap(mask, image.width, image.height)
    rows, columns = np.nonzero(np.diff(bitmap, prepend=False, append=False))
    changes = _CHANNELS * ((rows + top) * image.width + columns + left)
    fields = [f"{total:032b}", _BRUSH_SIZES]
    for number, run in enumerate(np.diff(changes, prepend=0, append=total).tolist()):
        for done in range(0, run, _LONGEST_RUN):
            # "1" marks a repeated value, and "11" picks the fourth size for its length.
            fields.append(f"111{min(run - done, _LONGEST_RUN) - 1:016b}{255 * (number % 2):08b}")
    bits = "".join(fields)
    return [int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8)]
