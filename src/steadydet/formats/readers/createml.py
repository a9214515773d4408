"""Apple's CreateML JSON, as Roboflow and labelImg write it too. A box is given by its centre."""

import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from steadydet.core.limits import MAX_OBJECTS_PER_IMAGE, too_many_objects
from steadydet.formats import outlines
from steadydet.formats.parsing.json_stream import open_json
from steadydet.formats.parsing.text import json_head, placed
from steadydet.formats.sheets import (
    OTHER_FORMAT,
    Item,
    Reader,
    Reading,
    Sheet,
    image_beside,
    json_files,
    pinned_path,
)

_OWN_KEY = re.compile(r'"coordinates"\s*:\s*\{|"imagefilename"\s*:|"verified"\s*:')
_IMAGE_KEY = re.compile(r'"image(filename)?"\s*:\s*"')


class _Box(msgspec.Struct, gc=False):
    x: float
    y: float
    width: float
    height: float


class _Object(msgspec.Struct, gc=False):
    label: str | int
    coordinates: _Box


class _Image(msgspec.Struct, gc=False):
    image: str = ""
    annotations: list[_Object] = []
    imagefilename: str = ""  # Apple's own names for the two fields above.
    annotation: list[_Object] = []


def recognises(path: Path) -> object:
    start = json_head(path)
    has_no_objects = re.search(r'"annotations?"\s*:\s*\[\s*\]', start) and '"data"' not in start
    return (
        start.startswith("[")
        and _IMAGE_KEY.search(start)
        and (_OWN_KEY.search(start) or has_no_objects)
    )


def _read(item: Item, reading: Reading) -> Iterator[Sheet]:
    path = item.label
    assert path
    with open_json(path) as stream:
        if stream.peek() == "{":
            reading.problems.add(OTHER_FORMAT, reading.place(path))
            return
        for count, entry in enumerate(stream.items()):
            place = f"{reading.place(path)} [{count}]"
            with placed(path, f"[{count}]"):
                image = msgspec.convert(entry, _Image, strict=False)
                if not (name := image.image or image.imagefilename):
                    raise ValueError('it has no "image"')
            if len(objects := image.annotations + image.annotation) > MAX_OBJECTS_PER_IMAGE:
                raise too_many_objects(f"{path}, [{count}]")
            shapes = [
                outlines.box(
                    at,
                    str(each.label),
                    box.x - box.width / 2,
                    box.y - box.height / 2,
                    box.width,
                    box.height,
                )
                for at, each in enumerate(objects)
                for box in [each.coordinates]
            ]
            file = image_beside(path, name, reading) or pinned_path(path.parent / name, reading)
            yield Sheet(f"{path.parent} {name}", name, (0, 0), place, shapes, file=file)
        stream.finish()


READER = Reader(_read, "{image} annotation {number}", json_files)
