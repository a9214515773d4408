"""LabelMe: one JSON file for each image, which may hold the image too."""

import base64
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from steadydet.core.errors import InputError, brief
from steadydet.core.geometry.masks import placed_bitmap
from steadydet.core.limits import MAX_OBJECTS_PER_IMAGE, too_many_objects
from steadydet.core.problems import Problems
from steadydet.formats import outlines
from steadydet.formats.coco_fields import number, text
from steadydet.formats.pairing import Finder, base_name, without_image_suffix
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
    file_for_each_image,
    is_second_label,
    paired_image,
    pinned_path,
)
from steadydet.formats.sources import LabelSet

_OWN_KEY = re.compile(r'"(shapes|imagePath|imageData)"\s*:')
_NUMBERED = re.compile(r"(.+)-([0-9]{1,4})")
_FILES_SAMPLED = 32
_NUMBERED_CLASSES = (
    "names that number an image's objects are each one object, and a class of their own; "
    "--format labelme-instances reads cow-1 as a cow"
)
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


def inspected(source: LabelSet) -> LabelSet:
    """Before it had groups, LabelMe told objects apart as cow-1, cow-2, counting in each image."""
    counts: list[int] = []
    with suppress(InputError):  # A fault is shown when the labels are read.
        for item in islice(_items(Reading(source, Finder(), Problems())), _FILES_SAMPLED):
            numbers: dict[str, set[int]] = {}
            for drawn in (item.label and _parse(item.label)[1]) or ():
                if drawn.group_id is not None:
                    return source
                if match := _NUMBERED.fullmatch(str(drawn.label)):
                    numbers.setdefault(match[1], set()).add(int(match[2]))
            if any(
                min(found) > 1 or max(found) - min(found) >= len(found)
                for found in numbers.values()
            ):
                return source
            counts += map(len, numbers.values())
    return replace(source, numbered=max(counts, default=0) > 1)


_items = file_for_each_image((".json",))


def _read(item: Item, reading: Reading, *, by_instance: bool = False) -> Iterator[Sheet]:
    """`by_instance` follows LabelMe 3: shapes of one name are one object, and -N is no class."""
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
        if is_second_label(item, written, reading):
            return
        file = paired_image(item, written, reading)
    beside = Path(os.path.normpath(path.parent / written))
    if not reading.finder.images and os.path.isfile(beside):
        file = beside if file is None or file.name == beside.name else file
    shapes = []
    for count, entry in enumerate(drawn):
        with placed(path, f"shapes[{count}]"):
            shape, group, numbered = (
                _shape(count, entry, size),
                entry.group_id,
                _NUMBERED.fullmatch(str(entry.label)),
            )
        if by_instance:
            shape, group = (
                shape._replace(name=numbered[1] if numbered and shape.name else shape.name),
                entry.label,
            )
        elif numbered and reading.source.numbered:
            reading.problems.add(_NUMBERED_CLASSES, f"{reading.place(path)}: {entry.label}")
            group = entry.label
        shapes.append((shape, group))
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
INSTANCE_READER = READER._replace(read=partial(_read, by_instance=True))
