"""The fields that COCO data sets and COCO results share. A bad one raises ValueError."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import msgspec
import numpy as np

from steadydet.core.classes import Id
from steadydet.core.errors import brief
from steadydet.core.geometry.masks import MAX_PIXELS, Box, Mask, Polygons, Rle, check_runs

MAX_COORDINATE = 1e6  # Filling a polygon takes memory in proportion to its outline.
_Side = Annotated[float, msgspec.Meta(ge=-1e300, le=1e300)]
_Coordinate = Annotated[float, msgspec.Meta(ge=-MAX_COORDINATE, le=MAX_COORDINATE)]
PlainRing = Annotated[list[_Coordinate], msgspec.Meta(min_length=6)]
PlainBox = tuple[_Side, _Side, _Side, _Side]
FLAGS = {"0": False, "0.0": False, "false": False, "none": False, "": False}
FLAGS |= {"1": True, "1.0": True, "true": True}
BROKEN_POLYGON = "polygons with under 3 points or impossible coordinates are left out"
UNUSABLE = "objects with no usable box or mask are left out of training and scoring"
ODD_DIFFICULT = 'objects whose "difficult" is not 0 or 1 count as not difficult'
_BROKEN = "the RLE mask is broken: "


def require_object(entry: Any) -> None:
    if not isinstance(entry, dict):
        raise ValueError(f"expected an object in braces, found {brief(entry)}")


def identifier(entry: dict[str, Any], key: str) -> Id:
    value = entry.get(key)
    if type(value) is int or type(value) is str:
        return value
    if type(value) is float and value.is_integer():
        return int(value)
    if value is None:
        raise ValueError(f'"{key}" is missing')
    raise ValueError(f'"{key}" must be a whole number or a string, not {brief(value)}')


def number(entry: dict[str, Any], key: str) -> float:
    """NaN where the field is absent or null."""
    value = entry.get(key)
    try:
        return math.nan if value is None else _floats([value])[0]
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f'"{key}" must be a number, not {brief(value)}') from None


def text(entry: dict[str, Any], key: str) -> str | None:
    value = entry.get(key)
    if isinstance(value, list | dict | bool):
        raise ValueError(f'"{key}" must be text, not {brief(value)}')
    return None if value is None else str(value)


def box(entry: dict[str, Any]) -> Box | None:
    """None where the box is absent or not finite."""
    value = entry.get("bbox")
    if value is None or value == []:
        return None
    try:
        if not isinstance(value, list):
            raise TypeError
        x, y, w, h = _floats([math.nan if side is None else side for side in value])
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f'"bbox" must be [x, y, width, height], not {brief(value)}') from None
    return (x, y, w, h) if math.isfinite(x + y + w + h) else None


def mask(entry: dict[str, Any]) -> tuple[Mask | None, int]:
    """The mask, and the number of its polygons that enclose nothing and were left out."""
    value = entry.get("segmentation")
    if value in (None, [], {}, ""):
        return None, 0
    if isinstance(value, dict):
        rle = parse_rle(value)
        with _naming_the_mask():
            rle.runs()
        return rle, 0
    try:
        if not isinstance(value, list):
            raise TypeError
        nested = value if isinstance(value[0], list) else [value]
        rings = [_floats(ring) for ring in nested if ring != []]
    except (TypeError, ValueError, OverflowError):
        raise ValueError(
            f'"segmentation" must be polygons [[x, y, x, y, ...]] or an RLE, not {brief(value)}'
        ) from None
    usable = [ring for ring in rings if encloses_something(ring)]
    return Polygons(usable) if usable else None, len(rings) - len(usable)


def _floats(values: Any) -> list[float]:
    """Numbers may be quoted, but true and false are not numbers."""
    if not isinstance(values, list) or bool in set(map(type, values)):
        raise TypeError
    return list(map(float, values))


def _whole_numbers(values: Any) -> list[int]:
    numbers = _floats(values)
    if not all(map(float.is_integer, numbers)):
        raise TypeError
    return list(map(int, numbers))


def encloses_something(ring: list[float]) -> bool:
    if len(ring) < 6 or len(ring) % 2 or not math.isfinite(sum(ring)):
        return False
    return min(ring) >= -MAX_COORDINATE and max(ring) <= MAX_COORDINATE


def parse_rle(value: dict[str, Any]) -> Rle:
    """The caller must check compressed counts, since checking many masks at once is far quicker."""
    try:
        height, width = size = value["size"]
        if type(height) is not int or type(width) is not int:
            height, width = _whole_numbers(list(size) if isinstance(size, tuple) else size)
        counts = value["counts"]
        counts = counts.encode(errors="surrogatepass") if isinstance(counts, str) else counts
        runs = None if isinstance(counts, bytes) else np.array(_whole_numbers(counts), np.int64)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise ValueError(
            'an RLE needs "size": [height, width] and "counts": a string or whole numbers'
        ) from None
    if height < 1 or width < 1 or height * width > MAX_PIXELS:
        raise ValueError(f"{_BROKEN}its size, {height} x {width}, is outside the limits")
    if runs is None:
        return Rle(height, width, counts)
    with _naming_the_mask():
        check_runs(runs, height, width)
    return Rle.from_runs(runs, height, width)


@contextmanager
def _naming_the_mask() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{_BROKEN}{error}") from None
