"""Label Studio's own JSON, in its full and its short form. Coordinates are percentages."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from steadydet.core.errors import brief
from steadydet.formats import outlines
from steadydet.formats.coco_fields import identifier, number, require_object
from steadydet.formats.pairing import IMAGE_SUFFIXES, suffix_of
from steadydet.formats.parsing.json_stream import open_json
from steadydet.formats.parsing.text import image_size, json_head, placed
from steadydet.formats.readers.masks.brush import brush_mask
from steadydet.formats.sheets import OTHER_FORMAT, Item, Reader, Reading, Shape, Sheet, json_files

_OWN_KEY = re.compile(
    r'"(original_width|was_cancelled|completed_by|annotation_id|completions)"\s*:'
)


class _Work(msgspec.Struct, gc=False):
    result: list[dict[str, Any]] = []
    was_cancelled: bool = False
    skipped: bool = False


class _Task(msgspec.Struct, gc=False):
    data: dict[str, Any]
    annotations: list[_Work] = []
    completions: list[_Work] = []  # Their name before version 1.0.


def recognises(path: Path) -> object:
    start = json_head(path)
    return start.startswith("[") and _OWN_KEY.search(start)


def is_one_task(path: Path) -> object:
    """Older versions, and exports to cloud storage, write a file for each task."""
    start = json_head(path)
    return (
        start.startswith("{")
        and _OWN_KEY.search(start)
        and re.search(r'"(annotations|completions)"\s*:\s*\[', start)
    )


def _read(item: Item, reading: Reading) -> Iterator[Sheet]:
    path = item.label
    assert path
    with open_json(path) as stream:
        is_single = stream.peek() == "{"
        if is_single and not is_one_task(path):
            reading.problems.add(OTHER_FORMAT, reading.place(path))
            return
        for count, entry in enumerate([stream.value()] if is_single else stream.items()):
            place = reading.place(path) if is_single else f"task [{count}]"
            with placed(path, place):
                require_object(entry)
                name, works = _task(entry)
                task_id = identifier(entry, "id") if "id" in entry else None
                size, shapes = _shapes(works[-1] if works else [])
            if len(works) > 1:
                reading.problems.add("tasks annotated several times take the last time", place)
            if works:
                # The short form repeats a task for each of its annotators.
                key = place if task_id is None else f"{task_id} {name}"
                yield Sheet(key, name, size, place, shapes, task_id)
            else:
                reading.problems.add("tasks that nobody annotated are left out", place)
        stream.finish()


def _task(entry: dict[str, Any]) -> tuple[str, list[list[dict[str, Any]]]]:
    """The image's name, and each annotator's results."""
    if "data" in entry:
        task = msgspec.convert(entry, _Task)
        done = (
            work
            for work in task.annotations + task.completions
            if not (work.was_cancelled or work.skipped)
        )
        fields, works = task.data, [work.result for work in done]
    else:
        lists = (value for value in entry.values() if isinstance(value, list))
        drawn = [v for values in lists for v in values if isinstance(v, dict)]
        fields, works = entry, [[{**value, "value": value} for value in drawn]]
    texts = [value for value in fields.values() if isinstance(value, str)]
    names = [t for t in texts if IMAGE_SUFFIXES & {suffix_of(t), suffix_of(t.partition("?")[0])}]
    if not isinstance(name := fields.get("image", next(iter(names), None)), str):
        raise ValueError("it names no image")
    if "/data/" in name and "?d=" in name and suffix_of(name) not in IMAGE_SUFFIXES:
        return unquote(name.partition("?d=")[0].rpartition("/")[2]), works  # Before version 1.0.
    return unquote(name) if name.startswith("/data/upload/") else name, works


def _shapes(results: list[dict[str, Any]]) -> tuple[tuple[int, int], list[Shape]]:
    size = (0, 0)
    regions: dict[str, dict[str, Any]] = {}  # A region's class may come in a result of its own.
    for count, result in enumerate(results):
        if result.get("original_width") is None:
            if isinstance(value := result.get("value"), dict) and value.keys() & {"x", "points"}:
                raise ValueError("a region has no original_width and original_height")
            continue  # A choice for the whole image, or a relation.
        size = image_size(number(result, "original_width"), number(result, "original_height"))
        if not size[0]:
            raise ValueError("a result has no original_width and original_height")
        require_object(value := result.get("value"))
        regions.setdefault(str(result.get("id", count)), {}).update(value or {})
    return size, [_shape(count, value, size) for count, value in enumerate(regions.values())]


def _shape(count: int, value: dict[str, Any], size: tuple[int, int]) -> Shape:
    lists = [value[key] for key in value if key.endswith("labels")]
    names = msgspec.convert(lists[0], list[str]) if lists else []
    if len(names) > 1:
        raise ValueError(f"a region has several classes, {brief(names)}")
    name, (sx, sy) = names[0] if names else "", (side / 100 for side in size)
    if "rle" in value:
        return outlines.masked(
            count, name, brush_mask(msgspec.convert(value["rle"], list[int]), *size)
        )
    if "points" in value:
        points = msgspec.convert(value["points"], list[tuple[float, float]], strict=False)
        return outlines.polygon(count, name, [v for x, y in points for v in (x * sx, y * sy)])
    x, y = number(value, "x") * sx, number(value, "y") * sy
    degrees = number(value, "rotation") if value.get("rotation") else 0
    if "radiusX" in value:
        radii = number(value, "radiusX") * sx, number(value, "radiusY") * sy
        return outlines.ellipse(count, name, x, y, *radii, math.radians(degrees))
    if "height" not in value:
        return outlines.no_object(count)
    box = outlines.box(count, name, x, y, number(value, "width") * sx, number(value, "height") * sy)
    return outlines.turned_box(box, degrees, about_centre=False)


READER = Reader(_read, "{image} region {number}", json_files)
