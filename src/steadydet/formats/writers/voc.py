"""Pascal VOC in its official layout, with the `labelmap.txt` that CVAT adds."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from PIL import Image

from steadydet.core.classes import Category
from steadydet.core.geometry.instances import to_xyxy
from steadydet.core.geometry.masks import Mask
from steadydet.core.problems import Problems
from steadydet.formats.mask_colours import voc_colour
from steadydet.formats.writers.base import (
    USUAL_SPLITS,
    Labelled,
    Writer,
    decimal,
    new_text,
    paint,
    save_image,
    xml_text,
)
from steadydet.formats.writers.outlines import one_ring

_PLACES = 4
_VOID = 255


class VocWriter(Writer):
    mixes_splits = True

    def __init__(self, folder: Path, classes: Sequence[Category], losses: Problems) -> None:
        super().__init__(folder, classes, losses)
        self.keep_only_names(xml_text)

    def write_split(self, split: str, images: Iterable[Labelled]) -> None:
        listing = self.folder / "ImageSets" / "Main" / f"{split}.txt"
        with new_text(listing) as stems:
            for image in images:
                save_image(image, self.folder / "JPEGImages")
                root = self._annotation(image)
                with new_text(self.folder / "Annotations" / f"{image.stem}.xml") as file:
                    file.write(tostring(root, "unicode") + "\n")
                stems.write(f"{image.stem}\n")
        if split not in USUAL_SPLITS:  # In VOC, these are the images that no list names.
            listing.unlink()

    def finish(self, splits: Sequence[str]) -> None:
        with new_text(self.folder / "labelmap.txt") as file:
            file.write("# label:color_rgb:parts:actions\nbackground:0,0,0::\n")
            for number, name in enumerate(self.names, 1):
                if not _fits_label_map(name):
                    kind = "class names that labelmap.txt cannot hold are only in the XML files"
                    self.losses.add(kind, name)
                else:
                    file.write(f"{name}:{','.join(map(str, voc_colour(number)))}::\n")

    def _annotation(self, image: Labelled) -> Element:
        root, objects, whole = Element("annotation"), image.objects, self._save_masks(image)
        _add(root, folder="JPEGImages", filename=image.name)
        _add(SubElement(root, "size"), width=image.width, height=image.height, depth=3)
        _add(root, segmented=int(bool(whole)))
        for row, box in enumerate(to_xyxy(objects.xywh).tolist()):
            if objects.crowd[row]:
                self.lose("crowds become difficult objects", image)
            entry, name = SubElement(root, "object"), self.names[objects.labels[row]]
            difficult = int(objects.difficult[row] or objects.crowd[row])
            _add(entry, name=name, pose="Unspecified", truncated=0, difficult=difficult)
            xmin, ymin, xmax, ymax = (decimal(side, _PLACES) for side in box)
            _add(SubElement(entry, "bndbox"), xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
            if (mask := objects.masks[row]) is not None and row not in whole:
                self._add_polygon(entry, mask, image)
        self.masks += len(whole)
        self.objects += len(objects)
        indent(root)
        return root

    def _add_polygon(self, entry: Element, mask: Mask, image: Labelled) -> None:
        """The polygon element, in the form that Roboflow writes."""
        ring = one_ring(mask, image.width, image.height) if image.width else None
        if ring is None:
            self.lose("masks with no pixels, or on an image of unknown size, are left out", image)
            return
        self.lose(
            "masks that the PNG cannot hold whole get a <polygon>, which few tools read", image
        )
        self.masks += 1
        polygon = SubElement(entry, "polygon")
        for number, (x, y) in enumerate(ring.tolist(), 1):
            _add(polygon, **{f"x{number}": decimal(x, _PLACES), f"y{number}": decimal(y, _PLACES)})

    def _save_masks(self, image: Labelled) -> set[int]:
        """One picture, with the value k for the k-th object. Returns the rows that it holds."""
        masks = {
            row: mask.to_rle(image.height, image.width)
            for row, mask in enumerate(image.objects.masks[: _VOID - 1])
            if mask is not None and image.width
        }
        if not masks:
            return set()
        canvas = Image.new("P", (image.width, image.height))
        areas = {row: mask.area() for row, mask in masks.items()}
        for row in sorted(masks, key=lambda row: -areas[row]):  # Small ones lie over large ones.
            paint(canvas, masks[row], row + 1)
        canvas.putpalette(_PALETTE)
        self._save_picture(canvas, "SegmentationObject", image)
        self._save_picture(self._by_class(canvas, image), "SegmentationClass", image)
        shown = canvas.histogram()
        return {row for row, area in areas.items() if shown[row + 1] == area > 0}

    def _by_class(self, canvas: Image.Image, image: Labelled) -> Image.Image:
        """The same pixels in the colours of labelmap.txt. Datumaro needs both pictures."""
        labels = image.objects.labels[: _VOID - 1].tolist()
        numbers = [0, *(label + 1 if _fits_label_map(self.names[label]) else 0 for label in labels)]
        if len(self.names) < _VOID:
            return canvas.point(numbers + [0] * (256 - len(numbers)))
        coloured = canvas.copy()  # A palette has too few entries for the classes' own numbers.
        coloured.putpalette([part for number in numbers for part in voc_colour(number)])
        return coloured.convert("RGB")

    def _save_picture(self, picture: Image.Image, folder: str, image: Labelled) -> None:
        (self.folder / folder).mkdir(exist_ok=True)
        with (self.folder / folder / f"{image.stem}.png").open("xb") as file:
            picture.save(file, "PNG")


def _fits_label_map(name: str) -> bool:
    return ":" not in name and not name.startswith("#") and name != "background"


def _add(parent: Element, **children: object) -> None:
    for tag, value in children.items():
        SubElement(parent, tag).text = str(value)


_PALETTE = [part for number in range(256) for part in voc_colour(number)]
