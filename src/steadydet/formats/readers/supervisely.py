"""Supervisely: ann/NAME.json for each img/NAME. Its pixel coordinates include both ends."""

import base64
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from steadydet.core.errors import brief
from steadydet.core.geometry.masks import Polygons, placed_bitmap, rle_from_toggles
from steadydet.core.limits import MAX_OBJECTS_PER_IMAGE, MAX_RECORD_CHARACTERS, too_many_objects
from steadydet.formats import outlines
from steadydet.formats.coco_fields import encloses_something
from steadydet.formats.parsing.json_stream import open_json
from steadydet.formats.parsing.text import image_size, json_head, placed
from steadydet.formats.sheets import (
    OTHER_FORMAT,
    Item,
    Reader,
    Reading,
    Shape,
    Sheet,
    file_for_each_image,
    paired_image,
    pinned_path,
)

_OBJECTS, _SIZE = re.compile(r'"objects"\s*:\s*\['), re.compile(r'"size"\s*:\s*\{|"classTitle"')
_NO_AREA = ("point", "line", "polyline", "graph", "cuboid", "cuboid_2d")
_Points = list[tuple[float, float]]


class _Outline(msgspec.Struct, gc=False):
    exterior: _Points = []
    interior: list[_Points] = []


class _Bitmap(msgspec.Struct, gc=False):
    data: str
    origin: tuple[int, int]


class _Object(msgspec.Struct, gc=False, rename="camel"):
    class_title: str
    geometry_type: str | None = None
    points: _Outline | _Points | None = None
    parts: list[_Outline] = []
    bitmap: _Bitmap | None = None
    angle: float = 0
    instance: str | int | None = None  # Figures with the same one are parts of one object.


class _Size(msgspec.Struct, gc=False):
    width: float
    height: float


def recognises(path: Path) -> object:
    start = json_head(path)
    return start.startswith("{") and _OBJECTS.search(start) and _SIZE.search(start)


def _read(item: Item, reading: Reading) -> Iterator[Sheet]:
    path, size = item.label, (0, 0)
    objects: list[_Object] | None = None
    assert path
    with open_json(path) as stream:
        for key in stream.keys():  # noqa: SIM118 (not a dict)
            with placed(path, key[:40]):
                if key == "size":
                    stated = msgspec.convert(stream.value(), _Size, strict=False)
                    size = image_size(stated.width, stated.height)
                elif key == "objects":
                    objects = []
                    for entry in stream.items():
                        if len(objects) == MAX_OBJECTS_PER_IMAGE:
                            raise too_many_objects(path)
                        objects.append(msgspec.convert(entry, _Object, strict=False))
                else:
                    stream.skip()
        stream.finish()
    if objects is None:
        reading.problems.add(OTHER_FORMAT, reading.place(path))
        return
    shapes = []
    for count, figure in enumerate(objects):
        with placed(path, f"objects[{count}]"):
            shapes += [
                (shape, figure.instance or (figure.parts and f"#{count}") or None)
                for shape in _shapes(count, figure, size)
            ]
    with placed(path, "its image"):
        file = paired_image(item, path.stem, reading)
    name = file.name if file else path.stem
    yield Sheet(
        str(path),
        name,
        size,
        reading.place(path),
        outlines.grouped(shapes, size),
        file=file or pinned_path(path.parent / name, reading),
    )


def _shapes(count: int, figure: _Object, size: tuple[int, int]) -> list[Shape]:
    name, points = figure.class_title, figure.points
    outline = points if isinstance(points, _Outline) else _Outline(points or [])
    # Files from before 2020 name no geometry.
    usual = (
        "bitmap"
        if figure.bitmap
        else {1: "point", 2: "rectangle"}.get(len(outline.exterior), "polygon")
    )
    kind = (figure.geometry_type or usual).strip().lower()
    if kind in _NO_AREA:
        return [outlines.no_object(count)]
    if kind in ("bitmap", "alpha_mask") and figure.bitmap:
        return [_bitmap(count, name, figure.bitmap, size)]
    if kind in ("polygon", "multipolygon"):
        return [_polygon(count, name, part, size) for part in figure.parts or [outline]]
    if kind not in ("rectangle", "oriented_bbox"):
        raise ValueError(
            f"the geometryType {brief(kind)} is not one of Supervisely's, or lacks its data"
        )
    shape = outlines.around(count, name, _flat(outline.exterior))
    if shape.xywh:
        x, y, width, height = shape.xywh
        shape = shape._replace(xywh=(x, y, width + 1, height + 1))
    return [outlines.turned_box(shape, math.degrees(figure.angle), about_centre=True)]


def _flat(points: _Points) -> list[float]:
    return [value for point in points for value in point]


def _polygon(count: int, name: str, outline: _Outline, size: tuple[int, int]) -> Shape:
    shape = outlines.polygon(count, name, _flat(outline.exterior))
    holes = list(filter(encloses_something, map(_flat, outline.interior)))
    if not (holes and shape.mask):
        return shape
    if not size[0]:
        raise ValueError("a polygon with holes needs its image's size, and the file gives none")
    filled = (mask.to_rle(*size[::-1]) for mask in (shape.mask, Polygons(holes)))
    toggles = np.concatenate([mask.runs().cumsum() for mask in filled])
    return shape._replace(mask=rle_from_toggles(toggles, *size[::-1]))


def _bitmap(count: int, name: str, bitmap: _Bitmap, size: tuple[int, int]) -> Shape:
    content = base64.b64decode(bitmap.data)
    with suppress(zlib.error):  # Some writers do not compress the PNG file again.
        content = zlib.decompressobj().decompress(content, 4 * MAX_RECORD_CHARACTERS)
    pixels = outlines.read_bitmap(content)
    if pixels.ndim == 3:
        pixels = pixels[..., -1] if pixels.shape[2] % 2 == 0 else pixels.max(axis=2)
    return outlines.masked(count, name, placed_bitmap(pixels != 0, *bitmap.origin, *size[::-1]))


READER = Reader(_read, "{image} objects[{number}]", file_for_each_image((".json",), recognises))
