"""DOTA, KITTI and VisDrone: a text file for each image, with a row in pixels for each object."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from steadydet.core.errors import brief
from steadydet.core.limits import MAX_OBJECTS_PER_IMAGE, too_many_objects
from steadydet.formats import outlines
from steadydet.formats.parsing.text import filled_lines, head_lines, is_comment, number, placed
from steadydet.formats.readers.yolo.labels import NO_LABELS
from steadydet.formats.sheets import (
    Item,
    Reader,
    Reading,
    Shape,
    Sheet,
    file_for_each_image,
    paired_image,
    pinned_path,
)

_NUMBER = r"[-+]?[\d.][-+\d.,e]*"
_IGNORED = "regions marked to be ignored count as crowds, neither object nor background"
_VISDRONE_CLASSES = (
    *("ignored region", "pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle"),
    *("awning-tricycle", "bus", "motor", "others"),
)


class Rows(NamedTuple):
    columns: str  # For messages.
    pattern: str  # What a whole row looks like, with single spaces between its cells.
    shape: Callable[[int, list[str]], Shape]
    headings: tuple[str, ...] = ()  # How the lines that are no rows start, in lower case.
    separators: str = r"[\s;]+"

    def recognises(self, path: Path) -> bool:
        lines = [line for line in head_lines(path) if self._is_row(line)]
        return any(
            re.fullmatch(self.pattern, " ".join(self._cells(line[:999])), re.I)
            for line in lines[:3]
        )

    @property
    def reader(self) -> Reader:
        def is_labels(path: Path) -> bool:
            return self.recognises(path) or not (head_lines(path) or NO_LABELS.fullmatch(path.name))

        return Reader(
            self._read, "{image} line {number}", file_for_each_image((".txt",), is_labels)
        )

    def _is_row(self, line: str) -> bool:
        return not (is_comment(line) or line.lower().startswith(self.headings))

    def _cells(self, line: str) -> list[str]:
        cells = list(filter(None, re.split(self.separators, line)))
        return cells if len(cells) > 1 else line.rstrip(",").split(",")

    def _read(self, item: Item, reading: Reading) -> Iterator[Sheet]:
        path, shapes = item.label, list[Shape]()
        assert path
        for count, line in filled_lines(path):
            if len(shapes) == MAX_OBJECTS_PER_IMAGE:
                raise too_many_objects(path)
            if self._is_row(line):
                with placed(path, f"line {count:,}"):
                    try:
                        shapes.append(self.shape(count, self._cells(line)))
                    except IndexError:
                        raise ValueError(f"a row is: {self.columns}; not {brief(line)}") from None
        with placed(path, "its image"):
            file = paired_image(item, "", reading)
        name = file.name if file else path.stem
        yield Sheet(
            str(path),
            name,
            (0, 0),
            reading.place(path),
            shapes,
            path.stem,
            file or pinned_path(path.parent / name, reading),
        )


def _numbers(cells: list[str], count: int) -> list[float]:
    return [number(cells[at], "each value") for at in range(count)]


def _ignored(shape: Shape) -> Shape:
    return shape._replace(crowd=True, difficult=True, faults=(*shape.faults, _IGNORED))


def _dota(count: int, cells: list[str]) -> Shape:
    # The flag is 1 for a difficult object, and 2 for one that a tile's edge cuts.
    has_flag = len(cells) > 9 and cells[-1].isdecimal()
    ring, name = _numbers(cells, 8), " ".join([cells[8], *cells[9 : len(cells) - has_flag]])
    is_upright = len(set(ring[::2])) < 3 and len(set(ring[1::2])) < 3
    shape = (outlines.around if is_upright else outlines.upright_box)(count, name, ring)
    return shape._replace(difficult=has_flag and cells[-1].strip("0") != "")


def _kitti(count: int, cells: list[str]) -> Shape:
    """A name may hold spaces, and 14 numbers follow it, or 15 with a score."""
    first = next(
        (at for at in range(1, len(cells)) if re.fullmatch(_NUMBER, cells[at][:99])), len(cells)
    )
    first = max(first, len(cells) - 15)
    name = " ".join(cells[:first])
    shape = outlines.corners(count, name, *_numbers(cells[first:], 14)[3:7])
    return _ignored(shape) if name.lower() == "dontcare" else shape


def _visdrone(count: int, cells: list[str]) -> Shape:
    *box, counted, category = _numbers(cells, 8)[:6]
    if len(cells) > 8:
        raise ValueError(
            f"it has {len(cells)} values, as VisDrone's video labels do, where an image's have 8"
        )
    if category not in range(len(_VISDRONE_CLASSES)):
        raise ValueError(f"VisDrone's classes run from 0 to 11, not to {category:g}")
    shape = outlines.box(count, _VISDRONE_CLASSES[int(category)], *box)
    return shape if counted and 0 < category < 11 else _ignored(shape)


DOTA = Rows(
    "x1 y1 x2 y2 x3 y3 x4 y4 class difficult",
    rf"({_NUMBER} ){{8}}(?!nan|inf)[^\W\d].*",
    _dota,
    headings=("imagesource:", "gsd:", "acquisition"),
)
KITTI = Rows(
    "class, 3 numbers, left top right bottom, 7 numbers",
    rf"(?!.*\.(jpe?g|png) )[^\W\d][^.]*?( {_NUMBER}){{14,15}}",
    _kitti,
)
VISDRONE = Rows(
    "left,top,width,height,counted,class,truncation,occlusion",
    r"(-?\d+ ){4}[01] \d\d? -?\d -?\d",
    _visdrone,
    separators=r"[\s;,]+",
)
