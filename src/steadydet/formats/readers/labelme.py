"""LabelMe: one JSON file for each image, which may hold the image too."""

import base64
import math
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from steadydet.core.errors import InputError, brief
from steadydet.core.geometry.masks import placed_bitmap
from steadydet.core.limits import MAX_OBJECTS_PER_IMAGE, too_many_objects
from steadydet.formats import outlines
from steadydet.formats.coco_fields import number, text
from steadydet.formats.pairing import base_name, names_in, without_image_suffix
from steadydet.formats.parsing.json_stream import open_json
from steadydet.formats.parsing.text import image_size, json_head, placed
from steadydet.formats.readers import via
from steadydet.formats.sheets import (
    OTHER_FORMAT,
    Item,
    Reader,
    Reading,
    Shape,
    Sheet,
    paired_image,
    pinned_path,
    report_unlabelled,
)

_OWN_KEY = re.compile(r'"(shapes|imagePath|imageData)"\s*:')
_FIELDS = ("imagePath", "imageWidth", "imageHeight")
_NO_AREA = ("line", "linestrip", "point", "points")


class _Drawn(msgspec.Struct, gc=False):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None
    mask: str | None = None
    difficult: bool | None = None  # X-AnyLabeling's.


def recognises(path: Path) -> object:
    start = json_head(path)
    return start.startswith("{") and _OWN_KEY.search(start) and not via.recognises(path)


def _items(reading: Reading) -> Iterator[Item]:
    for part in reading.source.parts:
        folder = part if part.is_dir() else part.parent
        items = (
            Item(folder / name, reading.finder.images_of(folder, name.rpartition(".")[0]))
            for name in (names_in(part, (".json",)) if part.is_dir() else [part.name])
        )
        yield from report_unlabelled(folder, items, reading) if part.is_dir() else items


def _read(item: Item, reading: Reading) -> Iterator[Sheet]:
    path = item.label
    assert path
    fields, drawn = _parse(path)
    if drawn is None:
        if fields:
            raise InputError(f'{path} has no "shapes" list. Save it from LabelMe again.')
        reading.problems.add(OTHER_FORMAT, reading.place(path))
        return
    with placed(path, "its image"):
        written = (text(fields, "imagePath") or "").replace("\\", "/")
        size = image_size(number(fields, "imageWidth"), number(fields, "imageHeight"))
        file = paired_image(item, written, reading)
    beside = Path(os.path.normpath(path.parent / written))
    if not reading.finder.images and os.path.isfile(beside):
        file = beside if file is None or file.name == beside.name else file
    shapes = []
    for count, entry in enumerate(drawn):
        with placed(path, f"shapes[{count}]"):
            shapes.append((_shape(count, entry, size), entry.group_id))
    name = file.name if file else base_name(written) or path.stem
    embedded = partial(_image_bytes, path) if fields.get("imageData") else None
    if not (file or embedded):
        file = pinned_path(path.parent / name, reading)
    image_id, joined = without_image_suffix(path.stem), outlines.grouped(shapes, size)
    yield Sheet(str(path), name, size, reading.place(path), joined, image_id, file, embedded)


def _parse(path: Path) -> tuple[dict[str, Any], list[_Drawn] | None]:
    fields: dict[str, Any] = {}
    drawn: list[_Drawn] | None = None
    with open_json(path) as stream:
        if stream.peek() == "[":
            return fields, None
        for key in stream.keys():  # noqa: SIM118 (not a dict)
            if key == "shapes" and stream.peek() == "[":
                drawn = drawn or []
                for entry in stream.items():
                    if len(drawn) == MAX_OBJECTS_PER_IMAGE:
                        raise too_many_objects(path)
                    with placed(path, f"shapes[{len(drawn)}]"):
                        drawn.append(msgspec.convert(entry, _Drawn, strict=False))
            elif key == "imageData" and stream.peek() == '"':
                fields[key] = sum(map(len, stream.base64_text()))
            elif key in _FIELDS:
                fields[key] = stream.value()
            else:
                stream.skip()
        stream.finish()
    return fields, drawn


def _image_bytes(path: Path) -> Iterator[bytes]:
    with open_json(path) as stream, placed(path, "imageData"):
        for key in stream.keys():  # noqa: SIM118 (not a dict)
            if key == "imageData" and stream.peek() == '"':
                rest = ""
                for piece in stream.base64_text():
                    rest += piece
                    whole = len(rest) // 4 * 4
                    yield base64.b64decode(rest[:whole])
                    rest = rest[whole:]
                return
            stream.skip()


def _shape(count: int, drawn: _Drawn, size: tuple[int, int]) -> Shape:
    name, kind = str(drawn.label), (drawn.shape_type or "polygon").strip().lower()
    if kind in _NO_AREA:
        return outlines.no_object(count)
    if name == "_background_":
        return outlines.no_object(count, "shapes labelled _background_ are passed over")
    shape = _geometry(count, name, kind, drawn, size)
    if name == "__ignore__":
        return outlines.no_object(count, "shapes labelled __ignore__ are passed over")
    return shape._replace(difficult=True) if drawn.difficult else shape


def _geometry(count: int, name: str, kind: str, drawn: _Drawn, size: tuple[int, int]) -> Shape:
    points, ring = drawn.points, [value for point in drawn.points for value in point]
    if kind == "polygon":
        return outlines.polygon(count, name, ring)
    if kind not in ("rectangle", "oriented_rectangle", "rotation", "circle", "mask"):
        raise ValueError(f"the shape_type {brief(kind)} is not one of LabelMe's")
    if len(points) < 2 or not math.isfinite(sum(ring)):
        return outlines.unusable(count, name)
    if kind == "rectangle":
        return outlines.around(count, name, ring)
    if kind == "circle":
        radius = math.dist(*points[:2])
        return outlines.ellipse(count, name, *points[0], radius, radius)
    if kind == "mask":
        bitmap = outlines.read_bitmap(base64.b64decode(drawn.mask or ""))
        bitmap = (bitmap[..., :3].max(axis=2) if bitmap.ndim == 3 else bitmap) != 0
        left, top = int(min(ring[::2])), int(min(ring[1::2]))
        return outlines.masked(count, name, placed_bitmap(bitmap, left, top, size[1], size[0]))
    return outlines.upright_box(count, name, ring)


READER = Reader(_read, "{image} shapes[{number}]", _items)
