"""Keras YOLO's list: each line has an image's path, then x0,y0,x1,y1,class for each box."""

import re
from collections.abc import Iterator
from pathlib import Path

from steadydet.core.errors import brief
from steadydet.core.limits import MAX_OBJECTS_PER_IMAGE, too_many_objects
from steadydet.formats import outlines
from steadydet.formats.pairing import IMAGE_SUFFIXES
from steadydet.formats.parsing.text import filled_lines, head_lines, is_comment, number, placed
from steadydet.formats.sheets import Item, Reader, Reading, Shape, Sheet

_PATH_END = re.compile(rf"({'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})\"?(\s+|$)", re.I)
_BOX = re.compile(r"(-?[\d.]+,\s?){4}\d+(\s|$)")


def recognises(path: Path) -> bool:
    ends = ((line, _PATH_END.search(line)) for line in head_lines(path))
    return any(end and _BOX.match(line, end.end()) for line, end in ends)


def _read(item: Item, reading: Reading) -> Iterator[Sheet]:
    path = item.label
    assert path
    for count, line in filled_lines(path):
        if is_comment(line):
            continue
        with placed(path, f"line {count:,}"):
            if not (end := _PATH_END.search(line)):
                raise ValueError(f"expected an image's path and its boxes, found {brief(line)}")
            name, boxes = (
                line[: end.end(1)].lstrip('"'),
                line[end.end() :].replace(", ", ",").split(),
            )
            if len(boxes) > MAX_OBJECTS_PER_IMAGE:
                raise too_many_objects(f"{path}, line {count:,}")
            shapes = [_shape(count, box) for box in boxes]
        yield Sheet(name, name, (0, 0), f"line {count}", shapes)


def _shape(count: int, box: str) -> Shape:
    *corners, index = box.split(",")
    if len(corners) != 4 or not re.fullmatch("[0-9]{1,9}", index):
        raise ValueError(f"a box is x0,y0,x1,y1,class with the class as a number, not {brief(box)}")
    return outlines.corners(count, int(index), *(number(side, "each corner") for side in corners))


READER = Reader(_read, "line {number}", by_index=True, repeats_images=True)
