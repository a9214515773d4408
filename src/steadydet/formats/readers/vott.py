"""Microsoft's VoTT: version 2's file for each asset and its JSON export, and version 1's file."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from steadydet.core.errors import brief
from steadydet.core.limits import MAX_OBJECTS_PER_IMAGE, too_many_objects
from steadydet.formats import outlines, splits
from steadydet.formats.format import Match
from steadydet.formats.pairing import IMAGE_SUFFIXES, suffix_of
from steadydet.formats.parsing.json_stream import open_json
from steadydet.formats.parsing.text import image_size, json_head, placed
from steadydet.formats.sheets import (
    OTHER_FORMAT,
    Item,
    Reader,
    Reading,
    Shape,
    Sheet,
    by_written_path,
    image_beside,
    json_files,
    pinned_path,
)
from steadydet.formats.sources import Splits

_OWN_KEY = re.compile(r'"asset"\s*:\s*\{|"frames"\s*:\s*\{[^{]*\{[^}]*"(x1|tags)"')
_UNVISITED = 0


class _Size(msgspec.Struct, gc=False):
    width: float = 0
    height: float = 0


class _Box(_Size, gc=False):
    left: float = 0
    top: float = 0


class _Point(msgspec.Struct, gc=False):
    x: float
    y: float


class _Region(msgspec.Struct, gc=False):
    type: str
    tags: list[str] = []
    bounds: _Box | None = msgspec.field(default=None, name="boundingBox")
    points: list[_Point] = []


class _Asset(msgspec.Struct, gc=False):
    name: str
    path: str = ""
    size: _Size | None = None
    state: int = 2


class _Labelled(msgspec.Struct, gc=False):
    asset: _Asset
    regions: list[_Region] = []


class _Corners(msgspec.Struct, gc=False):
    x1: float
    y1: float
    x2: float
    y2: float


class _FirstRegion(_Corners, gc=False):
    """In version 1 the corners are on a canvas of this width and height, and `box` is in pixels."""

    width: float
    height: float
    tags: list[str] = []
    box: _Corners | None = None


def recognises(path: Path) -> object:
    start = json_head(path)
    return start.startswith("{") and _OWN_KEY.search(start)


def find_splits(match: Match) -> Splits:
    """An export repeats the asset files as they once were, so it is read only without them."""
    assets = [file for file in match.files if file.name.endswith("-asset.json")]
    return (
        splits.by_path(match._replace(files=assets)) if assets else splits.by_file_or_folder(match)
    )


def _read(item: Item, reading: Reading) -> Iterator[Sheet]:
    path, single = item.label, {}
    assert path
    with open_json(path) as stream:
        is_ours = False
        for key in stream.keys() if stream.peek() != "[" else ():
            is_ours |= key in ("asset", "assets", "frames")
            if key in ("asset", "regions"):
                single[key] = stream.value()
            elif key == "assets" and not single:
                for asset_id in stream.keys():  # noqa: SIM118
                    yield from _asset(stream.value(), path, f"asset {brief(asset_id)}", reading)
            elif key == "frames":
                for name in stream.keys():  # noqa: SIM118
                    yield _frame(name, stream.value(), path, reading)
            else:
                stream.skip()
        if not is_ours:
            reading.problems.add(OTHER_FORMAT, reading.place(path))
            return
        stream.finish()
    if single:
        yield from _asset(single, path, "its asset", reading)


def _asset(entry: Any, path: Path, where: str, reading: Reading) -> Iterator[Sheet]:
    place = f"{reading.place(path)} {where}"
    with placed(path, where):
        labelled = msgspec.convert(entry, _Labelled, strict=False)
        asset, stated = labelled.asset, labelled.asset.size or _Size()
        if len(labelled.regions) > MAX_OBJECTS_PER_IMAGE:
            raise too_many_objects(f"{path}, {where}")
        size = image_size(stated.width, stated.height)
        shapes = [
            _shape(count, tag, region)
            for count, region in enumerate(labelled.regions)
            for tag in region.tags or [""]
        ]
    if suffix_of(asset.name) not in IMAGE_SUFFIXES and (
        asset.size is None or "#t=" in asset.name or not shapes
    ):
        reading.problems.add(
            "videos and their frames are left out; export the frames as images", place
        )
    elif asset.state == _UNVISITED and not shapes:
        reading.problems.add("images that nobody looked at are left out", place)
    else:  # An export keeps the %20 in its copies' names.
        name = unquote(asset.name)
        file = image_beside(path, asset.name, reading) or image_beside(path, name, reading)
        file = file or by_written_path(unquote(asset.path.removeprefix("file:")), path, reading)
        name = file.name if file else name
        yield Sheet(
            f"{path.parent} {name}",
            name,
            size,
            place,
            shapes,
            file=file or pinned_path(path.parent / name, reading),
        )


def _shape(count: int, tag: str, region: _Region) -> Shape:
    kind, box = region.type.strip().upper(), region.bounds
    ring = [value for point in region.points for value in (point.x, point.y)]
    if kind == "POLYGON":
        return outlines.polygon(count, tag, ring)
    if kind in ("POINT", "POLYLINE"):
        return outlines.no_object(count)
    if kind not in ("RECTANGLE", "SQUARE"):
        raise ValueError(f"the region type {brief(region.type)} is not one of VoTT's")
    return (
        outlines.box(count, tag, box.left, box.top, box.width, box.height)
        if box
        else outlines.around(count, tag, ring)
    )


def _frame(name: str, entry: Any, path: Path, reading: Reading) -> Sheet:
    """Version 1 keeps its file beside the folder of images, and names it after that folder."""
    with placed(path, f"frame {brief(name)}"):
        if suffix_of(name) not in IMAGE_SUFFIXES:
            raise ValueError(
                "it is known only by its number; open it in VoTT 1.7 or later, and save it"
            )
        regions = msgspec.convert(
            list(filter(None, msgspec.convert(entry, list))), list[_FirstRegion], strict=False
        )
        boxes = [region.box for region in regions if region.box]
        if len(boxes) < len(regions):
            raise ValueError(
                "its corners are on VoTT's canvas, not in pixels; save it in VoTT 1.7 or later"
            )
    shapes = [
        outlines.corners(count, tag, box.x1, box.y1, box.x2, box.y2)
        for count, (region, box) in enumerate(zip(regions, boxes, strict=True))
        for tag in region.tags or [""]
    ]
    file = image_beside(path.with_suffix("") / path.name, name, reading)
    return Sheet(
        f"{path} {name}",
        name,
        (0, 0),
        f"{reading.place(path)} frame {brief(name)}",
        shapes,
        file=file,
    )


READER = Reader(_read, "{image} region {number}", json_files)
