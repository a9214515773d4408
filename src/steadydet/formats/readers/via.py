"""The VGG Image Annotator, versions 1 and 2: its JSON export, its project file and its CSV."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from steadydet.core.classes import MAX_CLASSES
from steadydet.core.errors import InputError, brief
from steadydet.core.limits import MAX_OBJECTS_PER_IMAGE, too_many_objects
from steadydet.formats import outlines
from steadydet.formats.coco_fields import number
from steadydet.formats.pairing import IMAGE_SUFFIXES, suffix_of
from steadydet.formats.parsing.json_stream import JsonStream, open_json
from steadydet.formats.parsing.tables import Header, find_header, plain, rows
from steadydet.formats.parsing.text import json_head, placed
from steadydet.formats.sheets import Item, Reader, Reading, Shape, Sheet

_OWN_KEY = re.compile(r'"(_via_settings|_via_img_metadata|regions)"\s*:')
_COLUMNS = ("filename", "regionshapeattributes", "regionattributes")
_CLASS_KEYS = ("class", "classname", "label", "category", "type", "object", "name")
_ONLY_CLASS = "object"


class _Region(msgspec.Struct, gc=False):
    shape_attributes: dict[str, Any]
    region_attributes: dict[str, Any] = {}


class _Image(msgspec.Struct, gc=False):
    filename: str
    regions: list[_Region | None] | dict[str, _Region]

    def drawn(self) -> list[_Region]:
        regions = self.regions.values() if isinstance(self.regions, dict) else self.regions
        return [region for region in regions if region and region.shape_attributes]


def recognises(path: Path) -> object:
    return _OWN_KEY.search(json_head(path)) if path.suffix.lower() == ".json" else csv_header(path)


def csv_header(path: Path) -> Header | None:
    return find_header(path, lambda row: set(row.names) >= set(_COLUMNS))


def _read(item: Item, reading: Reading) -> Iterator[Sheet]:
    path = item.label
    assert path
    key = _class_attribute(path, reading)
    for place, image in _images(path):
        shapes = []
        for count, region in enumerate(image.drawn()):
            with placed(path, f"{place} region {count}"):
                name = _ONLY_CLASS if key is None else _class(region.region_attributes.get(key))
                shapes.append(_shape(count, name, region.shape_attributes))
        yield Sheet(image.filename, image.filename, (0, 0), place, shapes)


def _images(path: Path) -> Iterator[tuple[str, _Image]]:
    if path.suffix.lower() != ".json" and (header := csv_header(path)):
        for line, row in rows(path, header):
            name, *cells = (row[header.names.index(column)] for column in _COLUMNS)
            with placed(path, f"line {line:,}"):
                if not (name and (any(cells) or suffix_of(name) in IMAGE_SUFFIXES)):
                    raise ValueError(f"{brief(name)} is no image")
                try:
                    shape, attributes = (json.loads(cell or "{}") for cell in cells)
                except (ValueError, RecursionError):
                    raise ValueError("its attributes are not JSON") from None
                region = {"shape_attributes": shape, "region_attributes": attributes}
                image = _Image(name, [msgspec.convert(region, _Region)])
            yield f"line {line}", image
        return
    with open_json(path) as stream:
        for place, entry in _entries(stream):
            with placed(path, place):
                image = msgspec.convert(entry, _Image)
            yield place, image
        stream.finish()


def _entries(stream: JsonStream) -> Iterator[tuple[str, Any]]:
    if stream.peek() == "[":
        yield from ((f"[{count}]", entry) for count, entry in enumerate(stream.items()))
        return
    for key in stream.keys():  # noqa: SIM118 (not a dict)
        if key == "_via_img_metadata":
            yield from ((brief(name), stream.value()) for name in stream.keys())  # noqa: SIM118
        elif key.startswith("_via_"):
            stream.skip()
        else:
            yield brief(key), stream.value()


def _class_attribute(path: Path, reading: Reading) -> str | None:
    """VIA has no classes, only attributes that each project names as it likes."""
    used: dict[str, None] = {}
    for place, image in _images(path):
        if len(image.regions) > MAX_OBJECTS_PER_IMAGE:
            raise too_many_objects(f"{path}, {place}")
        for region in image.drawn():
            filled = (
                key for key, value in region.region_attributes.items() if value not in ("", {})
            )
            used.update(dict.fromkeys(islice(filled, MAX_CLASSES - len(used))))
    if len(used) < 2:
        return next(iter(used), None)
    for wanted in _CLASS_KEYS:
        for key in used:
            if plain(key) in (wanted, f"{wanted}s", f"{wanted}es"):
                kind = f"the region attribute {key!r} is the class, and others are ignored"
                for other in sorted(used.keys() - {key}):
                    reading.problems.add(kind, brief(other))
                return key
    raise InputError(
        f"{path}: any of the region attributes {brief(list(used))} could be the class. "
        'Rename the right one to "class" in VIA, and export again.'
    )


def _class(value: Any) -> str:
    if isinstance(value, dict):  # Check boxes.
        ticked = [option for option, is_set in value.items() if is_set]
        if len(ticked) > 1:
            raise ValueError(f"it has several classes, {brief(ticked)}")
        return ticked[0] if ticked else ""
    if isinstance(value, list):
        raise ValueError(f"its class must be text, not {brief(value)}")
    return "" if value is None else str(value)


def _shape(count: int, name: str, drawn: dict[str, Any]) -> Shape:
    kind = str(drawn.get("name")).strip().lower()
    if kind == "rect":
        return outlines.box(count, name, *(number(drawn, k) for k in ("x", "y", "width", "height")))
    if kind in ("circle", "ellipse"):
        keys = ("cx", "cy", "r", "r") if kind == "circle" else ("cx", "cy", "rx", "ry")
        turn = number(drawn, "theta") if drawn.get("theta") else 0
        x, y, rx, ry = (number(drawn, key) for key in keys)
        return outlines.ellipse(count, name, x, y, rx, ry, turn)
    if kind in ("polygon", "polyline"):
        xs, ys = (
            msgspec.convert(drawn.get(f"all_points_{axis}"), list[float], strict=False)
            for axis in "xy"
        )
        ring = (
            [v for point in zip(xs, ys, strict=True) for v in point] if len(xs) == len(ys) else []
        )
        is_closed = kind == "polygon" or (len(ring) > 6 and ring[:2] == ring[-2:])
        return outlines.polygon(count, name, ring) if is_closed else outlines.no_object(count)
    if kind == "point":
        return outlines.no_object(count)
    raise ValueError(f"the shape {brief(kind)} is not one of VIA's")


READER = Reader(_read, "{image} region {number}", repeats_images=True)
