"""CVAT's own XML, for images and for video."""

import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from steadydet.core.errors import InputError, brief
from steadydet.core.geometry.masks import check_runs, placed_bitmap
from steadydet.core.limits import MAX_DECODED_PIXELS, MAX_OBJECTS_PER_IMAGE, too_many_objects
from steadydet.formats import outlines
from steadydet.formats.coco_fields import FLAGS
from steadydet.formats.parsing.text import image_size, number, placed
from steadydet.formats.parsing.xml_stream import elements, root_tag
from steadydet.formats.sheets import Declared, Item, Reader, Reading, Shape, Sheet

_DEFAULT = "default"  # The subset of a task that was given none.
_NO_AREA = ("polyline", "points", "tag", "cuboid", "skeleton")


def recognises(path: Path) -> bool:
    return root_tag(path) == "annotations"


def subsets_of(path: Path) -> list[str]:
    """The subsets of a project. The export of a task or a job has none."""
    for _, element in elements(path, opened=("track",)):
        if element.tag == "meta":
            return _subsets(element)
        if element.tag != "version":
            break
    return []


def _subsets(meta: Element) -> list[str]:
    names = (meta.findtext("project/subsets") or "").splitlines()
    names += [subset.text or _DEFAULT for subset in meta.iterfind("project/tasks/task/subset")]
    return list(dict.fromkeys(filter(None, map(str.strip, names))))


def _read(item: Item, reading: Reading) -> Iterator[Sheet | Declared]:
    path = item.label
    assert path
    wanted, known = reading.source.subsets, []
    sizes: dict[str | None, tuple[int, int]] = {}  # The frame size of each task's video.
    for parent, element in elements(path, opened=("track",)):
        owner = parent if parent.tag == "track" else element
        subset = owner.get("subset", "").strip() or _DEFAULT
        if element.tag == "meta":
            labels = element.iterfind(".//labels/label")
            yield Declared([label.findtext("name") or "" for label in labels if _has_area(label)])
            with placed(path, "meta"):
                sizes, known = _video_sizes(element), _subsets(element)
        elif owner.tag in ("image", "track") and len(known) > 1 and subset not in known:
            raise InputError(
                f"{path}, {owner.tag} {brief(owner.get('id'))}: its subset, {brief(subset)}, is "
                "not one of the project's. Export the project again."
            )
        elif owner.tag in ("image", "track") and (len(known) < 2 or subset in (wanted or known)):
            folder = f"{subset}/" * bool(wanted and owner.get("subset"))
            if owner.tag == "image":
                yield _image(path, element, folder)
            elif element.tag != "attribute":
                size = sizes.get(parent.get("task_id")) or sizes.get(None, (0, 0))
                yield _frame(path, parent, element, size, folder)


def _has_area(label: Element) -> bool:
    return (label.findtext("type") or "").strip() not in _NO_AREA


def _video_sizes(meta: Element) -> dict[str | None, tuple[int, int]]:
    sizes: dict[str | None, tuple[int, int]] = {}
    for owner in meta.iter():
        if (size := owner.find("original_size")) is not None:
            sides = image_size(*(number(size.findtext(side), side) for side in ("width", "height")))
            sizes[owner.findtext("id")] = sides
            sizes.setdefault(None, sides)
    return sizes


def _image(path: Path, element: Element, folder: str) -> Sheet:
    name, image_id = element.get("name", "").strip(), element.get("id", "").strip() or None
    place = f"image {brief(name)}"
    with placed(path, place):
        if not name:
            raise ValueError(f"the image with id {brief(image_id)} has no name")
        size = image_size(*_numbers(element, "width", "height"))
    if len(element) > MAX_OBJECTS_PER_IMAGE:
        raise too_many_objects(f"{path}, {place}")
    shapes = []
    for count, drawn in enumerate(element, 1):
        with placed(path, f"{place} shape {count}"):
            group = drawn.get("group_id", "0")
            shape = _shape(count, drawn.get("label", ""), drawn, size)
            shapes.append((shape, None if group == "0" else group))
    key = f"{folder}{name} {image_id}"
    return Sheet(key, folder + name, size, place, outlines.grouped(shapes, size), image_id)


def _frame(path: Path, track: Element, drawn: Element, size: tuple[int, int], folder: str) -> Sheet:
    with placed(path, f"track {brief(track.get('id'))} frame {brief(drawn.get('frame'))}"):
        frame, count = int(drawn.get("frame", "")), int(track.get("id", "0"))
        if not 0 <= count < 1 << 31:
            raise ValueError("a track's id is a whole number from 0 up")
        is_gone = FLAGS.get(drawn.get("outside", "0").strip().lower())
        shapes = [] if is_gone else [_shape(count, track.get("label", ""), drawn, size)]
    name = f"{folder}frame_{frame:06}"
    return Sheet(name, name, size, f"frame {frame}", shapes, frame)


def _shape(count: int, name: str, drawn: Element, size: tuple[int, int]) -> Shape:
    if drawn.tag in _NO_AREA:
        return outlines.no_object(count)
    degrees = number(drawn.get("rotation") or "0", "rotation", largest=0)
    if drawn.tag == "box":
        upright = outlines.corners(count, name, *_numbers(drawn, "xtl", "ytl", "xbr", "ybr"))
        shape = outlines.turned_box(upright, degrees, about_centre=True)
    elif drawn.tag == "polygon":
        points = [point.split(",") for point in drawn.get("points", "").split(";") if point.strip()]
        if odd := [point for point in points if len(point) > 2]:
            raise ValueError(f"a point is x,y with decimal points, not {brief(','.join(odd[0]))}")
        ring = [number(value, "each point") for point in points for value in point]
        shape = outlines.polygon(count, name, ring if len(ring) == 2 * len(points) else [])
    elif drawn.tag == "ellipse":
        x, y, rx, ry = _numbers(drawn, "cx", "cy", "rx", "ry")
        shape = outlines.ellipse(count, name, x, y, rx, ry, degrees * np.pi / 180)
    elif drawn.tag == "mask":
        shape = _mask(count, name, drawn, size)
    else:
        raise ValueError(f"the shape {brief(drawn.tag)} is not one of CVAT's")
    flags = (a.text or "" for a in drawn if a.get("name", "").lower() == "difficult")
    return shape._replace(difficult=True) if FLAGS.get(next(flags, "").strip().lower()) else shape


def _mask(count: int, name: str, drawn: Element, size: tuple[int, int]) -> Shape:
    """CVAT's run lengths go row by row, and cover only the mask's box."""
    left, top, width, height = map(int, _numbers(drawn, "left", "top", "width", "height"))
    if min(width, height) < 1 or width * height > MAX_DECODED_PIXELS:
        raise ValueError(f"a mask of {width} x {height} pixels is outside the limits")
    if not re.fullmatch(r"[\d\s,]*", text := drawn.get("rle", "")):
        raise ValueError("its rle must be whole numbers with commas between")
    runs = np.array(text.replace(",", " ").split(), np.int64)
    check_runs(runs, height, width)
    bitmap = np.repeat(np.arange(len(runs)) & 1 == 1, runs).reshape(height, width)
    return outlines.masked(count, name, placed_bitmap(bitmap, left, top, size[1], size[0]))


def _numbers(element: Element, *names: str) -> list[float]:
    return [number(element.get(name), name) for name in names]


READER = Reader(_read, "{image} shape {number}", repeats_images=True)
