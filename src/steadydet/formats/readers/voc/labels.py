"""Pascal VOC XML: one file for each image, and perhaps lists of those that make a split."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from steadydet.core.errors import InputError, brief
from steadydet.core.geometry.masks import Rle, indexed_masks
from steadydet.core.limits import MAX_OBJECTS_PER_IMAGE, too_many_objects
from steadydet.core.sizes import MIB
from steadydet.formats import outlines
from steadydet.formats.coco_fields import FLAGS, ODD_DIFFICULT
from steadydet.formats.mask_colours import read_values
from steadydet.formats.pairing import base_name, child, names_in, without_image_suffix
from steadydet.formats.parsing.text import filled_lines, head_lines, image_size, number, placed
from steadydet.formats.parsing.xml_stream import elements, root_tag
from steadydet.formats.sheets import (
    OTHER_FORMAT,
    Item,
    Reader,
    Reading,
    Shape,
    Sheet,
    by_written_path,
    is_second_label,
    paired_image,
    pinned_path,
    report_unlabelled,
)

_XML, _PNG = (".xml",), (".png",)
_PAIR = re.compile(r"(.{1,999}?\.\w{3,4})\s+(\S.{0,999}\.xml)", re.I)  # RT-DETR's and Paddle's.
_CLASS_FLAG = re.compile(r"(?<=\S)\s+(-1|0|1)$")
_CROWDED = 5000  # At this many objects, count the rest quickly to refuse a huge file early.
_BOTH_BOXES = "objects with both an upright and a rotated box keep the upright one"
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def recognises(path: Path) -> bool:
    if path.suffix.lower() == ".txt":
        return any(map(_PAIR.fullmatch, head_lines(path)[:3]))
    return root_tag(path) == "annotation"


def annotations_of(listing: Path) -> Path | None:
    """The folder of XML files that a list in ImageSets refers to."""
    for folder in listing.parents[:2]:
        if folder.name.lower() == "imagesets":
            return child(folder.parent, "annotations")
    return None


def listed_stems(listing: Path) -> Iterator[str]:
    for _, line in filled_lines(listing):
        yield without_image_suffix(line.replace("\\", "/").removesuffix(".xml"))


def _items(reading: Reading) -> Iterator[Item]:
    listed = {stem for listing in reading.source.without for stem in listed_stems(listing)}
    for part in reading.source.parts:
        if part.is_dir():
            masks = child(part.parent, "segmentationobject")
            names = (name for name in names_in(part, _XML) if name[:-4] not in listed)
            items = (_item(part, name[:-4], part / name, masks, reading) for name in names)
            yield from items if listed else report_unlabelled(part, items, reading)
        elif part.suffix.lower() == ".xml":
            masks = child(part.parent.parent, "segmentationobject")
            yield _item(part.parent, part.stem, part, masks, reading)
        elif annotations := annotations_of(part):
            yield from _image_set(part, annotations, reading)
        else:
            yield from _pairs(part, reading)


def _item(
    folder: Path, stem: str, label: Path | None, masks: Path | None, reading: Reading
) -> Item:
    found = reading.finder.named(masks, stem, _PNG) if masks else ()
    return Item(label, reading.finder.images_of(folder, stem), found[:1])


def _image_set(listing: Path, annotations: Path, reading: Reading) -> Iterator[Item]:
    masks = child(annotations.parent, "segmentationobject")
    for written in listed_stems(listing):
        inner, _, stem = written.rpartition("/")
        folder = (
            annotations / inner if inner and os.path.isdir(annotations / inner) else annotations
        )
        labels = reading.finder.named(folder, stem, _XML)
        if not labels and (bare := _CLASS_FLAG.sub("", stem[:999])) != stem:
            labels, stem = reading.finder.named(folder, bare, _XML), bare
        item = _item(folder, stem, next(iter(labels), None), masks, reading)
        if item.label or item.images:
            yield item
        else:
            kind = "listed names with neither an XML file nor an image are left out"
            reading.problems.add(kind, f"{brief(written)} in {listing.name}")


def _pairs(listing: Path, reading: Reading) -> Iterator[Item]:
    finder = reading.finder
    bases = [*filter(None, [finder.images]), *listing.parents[:3]]

    def find(written: str) -> Path | None:
        name = base_name(written)
        folder = finder.folder_of(written, bases, lambda folder: os.path.isfile(folder / name))
        return folder and folder / name

    for count, line in filled_lines(listing):
        pair = _PAIR.fullmatch(line)
        if not pair or not (label := find(pair[2])):
            cause = f"{pair[2]} is not there" if pair else f"{brief(line)} is no such pair"
            raise InputError(
                f"{listing}, line {count:,}: {cause}. Each line names an image and its XML file, "
                "from the list's folder or from --images DIR."
            )
        image = find(pair[1])
        yield Item(label, (image,) if image else finder.images_of(label.parent, label.stem))


def _closed_objects(path: Path) -> int:
    """A quick lower bound on the file's objects. It misses odd spellings of the tag."""
    with path.open("rb") as file:
        return sum(chunk.count(b"</object>") for chunk in iter(lambda: file.read(MIB), b""))


def _read(item: Item, reading: Reading) -> Iterator[Sheet]:
    if item.label is None:
        image = item.images[0]
        reading.problems.add("listed images with no XML file have no objects", image.name)
        yield Sheet(str(image), image.name, (0, 0), reading.place(image), (), file=image)
        return
    path, written, full, size = item.label, "", "", (0, 0)
    shapes: list[Shape] = []
    for root, element in elements(path, opened=("objects",)):
        if root.tag not in ("annotation", "objects"):
            reading.problems.add(OTHER_FORMAT, reading.place(path))
            return
        if element.tag == "object":
            if len(shapes) == MAX_OBJECTS_PER_IMAGE:
                raise too_many_objects(path)
            if len(shapes) == _CROWDED and _closed_objects(path) > MAX_OBJECTS_PER_IMAGE:
                raise too_many_objects(path)
            with placed(path, f"object {len(shapes) + 1}"):
                shapes.append(_object(element, len(shapes) + 1))
        elif element.tag == "filename":
            written = base_name((element.text or "").strip())
        elif element.tag == "path":
            full = (element.text or "").strip()
        elif element.tag == "size":
            with placed(path, "size"):
                sides = (number(element.findtext(side), side) for side in ("width", "height"))
                size = image_size(*sides)
    if is_second_label(item, written, reading):
        return
    with placed(path, "filename"):
        file = paired_image(item, written, reading) or by_written_path(full, path, reading)
    for mask in item.companions:
        with placed(mask, f"for {path.name}"):
            size = _add_masks(shapes, mask, size, reading)
    name = file.name if file else written or path.stem
    image_id, file = (
        without_image_suffix(path.stem),
        file or pinned_path(path.parent / name, reading),
    )
    yield Sheet(str(path), name, size, reading.place(path), shapes, image_id, file)


def _object(element: Element, count: int) -> Shape:
    # Direct children only: a person's parts have names and boxes of their own.
    name, box, outline = (
        element.findtext("name") or "",
        element.find("bndbox"),
        element.find("polygon"),
    )
    shape = outlines.unusable(count, name)
    if turned := _turned(element, count, name):
        shape = turned
    elif box is not None:
        sides = (number(box.findtext(side), side) for side in _CORNERS)
        shape = outlines.corners(count, name, *sides)
        shape = outlines.turned_box(shape, _rotation(element), about_centre=True)
        if element.find("robndbox") is not None:
            shape = shape._replace(faults=(*shape.faults, _BOTH_BOXES))
    if outline is not None and len(outline):
        points = (point for point in outline.iter() if re.fullmatch(r"[xy]\d*", point.tag))
        drawn = outlines.polygon(count, name, [number(point.text, point.tag) for point in points])
        faults = shape.faults + drawn.faults
        shape = shape._replace(mask=drawn.mask, faults=faults) if shape.xywh else drawn
    difficult = FLAGS.get((element.findtext("difficult") or "").strip().lower())
    if difficult is None:
        return shape._replace(faults=(*shape.faults, ODD_DIFFICULT))
    return shape._replace(difficult=True) if difficult else shape


def _turned(element: Element, count: int, name: str) -> Shape | None:
    """A rotated box: roLabelImg's centre, sides and radians, or others' four corners."""
    upright = element.find("bndbox")
    if upright is not None and upright.find("xmin") is not None:
        return None
    for box in (each for each in element if each.tag.endswith("bndbox")):
        if box.find("cx") is not None:
            x, y, width, height, radians = (
                number(box.findtext(tag), tag) for tag in ("cx", "cy", "w", "h", "angle")
            )
            shape = outlines.box(count, name, x - width / 2, y - height / 2, width, height)
            return outlines.turned_box(shape, math.degrees(radians), about_centre=True)
        corners = [each for each in box if re.fullmatch(r"[xy](\d|_[a-z]+_[a-z]+)", each.tag)]
        if len(corners) == 8:
            corners.sort(key=lambda each: (each.tag[1:], each.tag[0]))
            return outlines.upright_box(
                count, name, [number(each.text, each.tag) for each in corners]
            )
    return None


def _rotation(element: Element) -> float:
    """CVAT writes a rotated box's corners unturned, and its angle as an attribute."""
    for attribute in element.iterfind("attributes/attribute"):
        if attribute.findtext("name") == "rotation":
            with suppress(ValueError):  # Then it is the user's own attribute.
                return float(attribute.findtext("value") or 0)
    return 0


def _add_masks(
    shapes: list[Shape], file: Path, size: tuple[int, int], reading: Reading
) -> tuple[int, int]:
    """Gives the k-th shape the pixels with palette index k. Returns the mask's size.

    CVAT's masks are in colour, and in another order than its boxes, so those go by their place.
    """
    indexes, in_colour = read_values(file)
    height, width = indexes.shape
    if size not in ((0, 0), (width, height)):
        raise ValueError(f"the mask is {width} x {height}, and its image {size[0]} x {size[1]}")
    void = 255 if indexes.itemsize == 1 else None
    for index, mask in indexed_masks(indexes):
        if in_colour and index and not (index := _covering(shapes, mask)):
            kind = (
                "masks with no box in the XML are left out; --format segmentation reads the "
                "masks alone"
            )
            reading.problems.add(kind, reading.place(file))
        if 0 < index <= len(shapes) and index != void and shapes[index - 1].mask is None:
            shapes[index - 1] = shapes[index - 1]._replace(mask=mask)
    return width, height


def _covering(shapes: list[Shape], mask: Rle) -> int:
    """The place, from 1, of the maskless shape whose box is most like the mask's. 0 if none is."""
    boxes = np.array(
        [shape.xywh if shape.xywh and not shape.mask else (0,) * 4 for shape in shapes], float
    ).reshape(-1, 4)
    own = np.array(mask.xywh())
    ends = np.minimum(boxes[:, :2] + boxes[:, 2:], own[:2] + own[2:])
    shared = (ends - np.maximum(boxes[:, :2], own[:2])).clip(0).prod(axis=1)
    overlaps = shared / (boxes[:, 2:].prod(axis=1) + own[2:].prod() - shared)
    return int(overlaps.argmax()) + 1 if overlaps.max(initial=0) >= 0.5 else 0


READER = Reader(_read, "{image} object {number}", _items)
