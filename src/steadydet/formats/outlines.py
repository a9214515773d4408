"""The shapes that labelling tools draw, as boxes and masks."""

import io
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from steadydet.core.errors import first_line
from steadydet.core.geometry.masks import Polygons, Rle, union
from steadydet.formats.coco_fields import (
    BROKEN_POLYGON,
    MAX_COORDINATE,
    UNUSABLE,
    encloses_something,
)
from steadydet.formats.sheets import Shape

SWAPPED = "inverted boxes have their corners swapped"
NO_AREA = "points, lines and other shapes with no area are passed over"
_TURNED = "rotated boxes become the upright box around them"
_ELLIPSE_POINTS = 64
Name = str | int


def unusable(number: int, name: Name, fault: str = UNUSABLE) -> Shape:
    return Shape(number, name, None, None, (fault,))


def no_object(number: int, fault: str = NO_AREA) -> Shape:
    return Shape(number, None, None, None, (fault,))


def box(number: int, name: Name, x: float, y: float, width: float, height: float) -> Shape:
    if not abs(x) + abs(y) + abs(width) + abs(height) < 1e100:  # Also true of NaN.
        return unusable(number, name)
    return Shape(number, name, (x, y, width, height))


def corners(number: int, name: Name, x0: float, y0: float, x1: float, y1: float) -> Shape:
    shape = box(number, name, min(x0, x1), min(y0, y1), abs(x1 - x0), abs(y1 - y0))
    return shape._replace(faults=(SWAPPED,)) if shape.xywh and (x1 < x0 or y1 < y0) else shape


def around(number: int, name: Name, ring: Sequence[float]) -> Shape:
    """The box around some points, given as x, y, x, y..."""
    if not ring or not math.isfinite(sum(ring)):
        return unusable(number, name)
    xs, ys = ring[::2], ring[1::2]
    return corners(number, name, min(xs), min(ys), max(xs), max(ys))


def polygon(number: int, name: Name, ring: list[float]) -> Shape:
    if not encloses_something(ring):
        return unusable(number, name, BROKEN_POLYGON)
    return around(number, name, ring)._replace(mask=Polygons([ring]))


def ellipse(
    number: int, name: Name, x: float, y: float, rx: float, ry: float, radians: float = 0
) -> Shape:
    if not abs(x) + abs(y) + abs(rx) + abs(ry) + abs(radians) < MAX_COORDINATE:
        return unusable(number, name)
    angles = np.arange(_ELLIPSE_POINTS) * (2 * math.pi / _ELLIPSE_POINTS)
    points = zip(
        (x + rx * np.cos(angles)).tolist(), (y + ry * np.sin(angles)).tolist(), strict=True
    )
    return polygon(number, name, _turned(points, x, y, radians))


def turned_box(shape: Shape, degrees: float, *, about_centre: bool) -> Shape:
    """Turned clockwise, about its centre or else its top left corner."""
    if shape.xywh is None or shape.name is None or not degrees % 360 > 0:
        return shape
    x, y, w, h = shape.xywh
    points = [(x, y), (x + w, y), (x + w, y + h), (x, y + h)]
    pivot = (x + w / 2, y + h / 2) if about_centre else (x, y)
    ring = _turned(points, *pivot, math.radians(degrees))
    return upright_box(shape.number, shape.name, ring)


def upright_box(number: int, name: Name, ring: Sequence[float]) -> Shape:
    shape = around(number, name, ring)
    return shape._replace(faults=(*shape.faults, _TURNED))


def masked(number: int, name: Name, mask: Rle) -> Shape:
    return Shape(number, name, mask.xywh(), mask)


def grouped(shapes: Iterable[tuple[Shape, Hashable]], size: tuple[int, int]) -> Iterator[Shape]:
    """Outlines of one class in one group are parts of one object. A group of None is no group."""
    groups: dict[Hashable, list[Shape]] = {}
    for shape, group in shapes:
        if group is None or shape.mask is None:
            yield shape
        else:
            groups.setdefault((shape.name, group), []).append(shape)
    for parts in groups.values():
        mask = union([part.mask for part in parts if part.mask], size[1], size[0])
        yield parts[0]._replace(xywh=mask.xywh(), mask=mask)


def read_bitmap(file: Path | bytes) -> NDArray[Any]:
    """A palette image's indexes, a grey one's levels, or else the colours."""
    try:
        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
            return np.asarray(image)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's many parsers raise many kinds of error.
        cause = "it is no image" if "cannot identify" in str(error) else first_line(error)
        raise ValueError(f"cannot read its mask ({cause})") from None


def _turned(
    points: Iterable[tuple[float, float]], x: float, y: float, radians: float
) -> list[float]:
    cos, sin = math.cos(radians), math.sin(radians)
    offsets = [(px - x, py - y) for px, py in points]
    return [v for dx, dy in offsets for v in (x + dx * cos - dy * sin, y + dx * sin + dy * cos)]
