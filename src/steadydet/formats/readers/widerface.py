"""WIDER FACE: an image's path, its number of faces, and a line for each face."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from steadydet.core.errors import InputError, brief
from steadydet.core.limits import MAX_OBJECTS_PER_IMAGE, too_many_objects
from steadydet.formats import outlines
from steadydet.formats.pairing import IMAGE_SUFFIXES, suffix_of
from steadydet.formats.parsing.text import filled_lines, head_lines, number, placed
from steadydet.formats.sheets import Item, Reader, Reading, Shape, Sheet

_CLASS = "face"
_COUNT = re.compile(r"[0-9]{1,18}")
_VALUES, _INVALID = 10, 7  # x y w h blur expression illumination invalid occlusion pose


def recognises(path: Path) -> bool:
    pairs = pairwise(head_lines(path)[:4])
    return any(_is_image(name) and re.fullmatch(r"[-\d\s.,;]+", row) for name, row in pairs)


def _is_image(line: str) -> bool:
    return suffix_of(line) in IMAGE_SUFFIXES


def _read(item: Item, reading: Reading) -> Iterator[Sheet]:
    path = item.label
    assert path
    name, start, stated = "", 0, None
    faces: list[Shape] = []

    def finished() -> Sheet:
        # RetinaFace's copy puts "# " before each path, and gives no counts.
        if stated != len(faces) and not name.startswith("#"):
            said = "no count of faces" if stated is None else f"a count of {stated:,} faces"
            raise InputError(
                f"{path}, line {start:,}: {name} has {said}, but {len(faces):,} follow. "
                "Correct the count, or download the file again."
            )
        image = name.removeprefix("#").strip()
        return Sheet(image, image, (0, 0), f"line {start}", faces)

    for count, line in filled_lines(path):
        if _is_image(line):
            if name:
                yield finished()
            name, start, stated, faces = line, count, None, []
            continue
        with placed(path, f"line {count:,}"):
            if not name:
                raise ValueError(f"expected an image's path, found {brief(line)}")
            if stated is None and not faces and _COUNT.fullmatch(line):
                stated = int(line)
            elif stated != 0 or line.strip("0 \t"):  # After a count of 0 comes a line of zeros.
                faces.append(_face(count, line))
        if max(stated or 0, len(faces)) > MAX_OBJECTS_PER_IMAGE:
            raise too_many_objects(f"{path}, line {count:,}")
    if name:
        yield finished()


def _face(count: int, line: str) -> Shape:
    values = [number(cell, "each value") for cell in line.replace(";", " ").split()]
    if len(values) < 4:
        raise ValueError(f"expected an image's path or x y width height, found {brief(line)}")
    shape = outlines.box(count, _CLASS, *values[:4])
    if len(values) == _VALUES and values[_INVALID] == 1:
        fault = "faces marked invalid count as crowds, neither object nor background"
        return shape._replace(crowd=True, difficult=True, faults=(*shape.faults, fault))
    return shape


READER = Reader(_read, "line {number}")
