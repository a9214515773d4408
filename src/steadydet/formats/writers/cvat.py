"""CVAT for images 1.1: a folder for each split, with `annotations.xml` and `images`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from steadydet.core.classes import Category
from steadydet.core.geometry.masks import Box, Mask
from steadydet.core.problems import Problems
from steadydet.formats.writers.base import Labelled, Writer, decimal, new_text, save_image, xml_text
from steadydet.formats.writers.outlines import boxed_bitmap, lone_polygon

_PLACES = 4


class CvatWriter(Writer):
    needs_sizes = True

    def __init__(self, folder: Path, classes: Sequence[Category], losses: Problems) -> None:
        super().__init__(folder, classes, losses)
        self.keep_only_names(xml_text)

    def write_split(self, split: str, images: Iterable[Labelled]) -> None:
        with new_text(self.folder / split / "annotations.xml") as file:
            file.write('<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n')
            file.write(f"  <version>1.1</version>\n{_indented(self._meta())}")
            for frame, image in enumerate(images):
                save_image(image, self.folder / split / "images")
                file.write(_indented(self._image(frame, image)))
            file.write("</annotations>\n")

    def finish(self, splits: Sequence[str]) -> None:
        """There is nothing to add, since each split's file lists the classes."""

    def _meta(self) -> Element:
        meta = Element("meta")
        task = SubElement(meta, "task")
        SubElement(task, "mode").text = "annotation"
        labels = SubElement(task, "labels")
        for name in self.names:
            label = SubElement(labels, "label")
            SubElement(label, "name").text = name
            SubElement(label, "type").text = "any"
            SubElement(label, "attributes")
        return meta

    def _image(self, frame: int, image: Labelled) -> Element:
        size = {"width": str(image.width), "height": str(image.height)}
        element = Element("image", {"id": str(frame), "name": image.name} | size)
        for label, box, mask in self.plain_objects(image):
            tag, geometry = _shape(box, mask, image)
            common = {"label": self.names[label], "occluded": "0", "z_order": "0"}
            SubElement(element, tag, common | geometry)
        return element


def _shape(box: Box, mask: Mask | None, image: Labelled) -> tuple[str, dict[str, str]]:
    if mask is None:
        sides = (decimal(side, _PLACES) for side in box)
        return "box", dict(zip(("xtl", "ytl", "xbr", "ybr"), sides, strict=True))
    if (ring := lone_polygon(mask, image.width, image.height)) is not None:
        points = (f"{decimal(x, _PLACES)},{decimal(y, _PLACES)}" for x, y in ring.tolist())
        return "polygon", {"points": ";".join(points)}
    bitmap, left, top = boxed_bitmap(mask, image.width, image.height)
    # The runs go row by row, and the first is of background, even if that makes it empty.
    changes = np.flatnonzero(np.diff(bitmap.ravel(), prepend=False))
    runs = np.diff(changes, prepend=0, append=bitmap.size)
    place = {"left": left, "top": top, "width": bitmap.shape[1], "height": bitmap.shape[0]}
    return "mask", {"rle": ", ".join(map(str, runs))} | {k: str(v) for k, v in place.items()}


def _indented(element: Element) -> str:
    indent(element, level=1)
    return f"  {tostring(element, 'unicode')}\n"
