"""makesense.ai's CSV of boxes. Until 2022 it had no header."""

import re
from collections.abc import Iterator
from pathlib import Path

from steadydet.core.errors import InputError
from steadydet.formats import outlines
from steadydet.formats.pairing import IMAGE_SUFFIXES, suffix_of
from steadydet.formats.parsing.tables import Header, find_header, rows
from steadydet.formats.parsing.text import image_size, number, placed
from steadydet.formats.sheets import Item, Reader, Reading, Sheet

_COLUMNS = (
    "labelname",
    "bboxx",
    "bboxy",
    "bboxwidth",
    "bboxheight",
    "imagename",
    "imagewidth",
    "imageheight",
)


def recognises(path: Path) -> Header | None:
    return find_header(path, lambda row: set(row.names) >= set(_COLUMNS) or _is_data(row))


def _is_data(row: Header) -> bool:
    numbers = (*row.cells[1:5], *row.cells[6:])
    has_image = len(row.cells) == len(_COLUMNS) and suffix_of(row.cells[5]) in IMAGE_SUFFIXES
    return has_image and all(re.fullmatch(r"[-\d.,]+", cell) for cell in numbers)


def _read(item: Item, reading: Reading) -> Iterator[Sheet]:
    path = item.label
    assert path
    if not (header := recognises(path)):
        raise InputError(
            f"{path} has no row like makesense's: label_name,bbox_x,bbox_y,... Export it again."
        )
    places = range(len(_COLUMNS)) if _is_data(header) else list(map(header.names.index, _COLUMNS))
    for line, row in rows(path, header, is_data=_is_data(header)):
        label, *box, name, width, height = (row[at] for at in places)
        with placed(path, f"line {line:,}"):
            if not name:
                raise ValueError("the row names no image")
            size = image_size(number(width, "image_width"), number(height, "image_height"))
            shape = outlines.box(line, label, *(number(side, "each bbox value") for side in box))
        yield Sheet(name, name, size, f"line {line}", [shape])


READER = Reader(_read, "line {number}", repeats_images=True)
