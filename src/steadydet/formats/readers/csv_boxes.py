"""The TensorFlow tutorials' CSV: a row for each box, with its corners in pixels."""

import re
from collections.abc import Iterator
from pathlib import Path

from steadydet.core.errors import InputError, brief
from steadydet.formats import outlines
from steadydet.formats.pairing import IMAGE_SUFFIXES, suffix_of
from steadydet.formats.parsing.tables import Header, find_header, rows
from steadydet.formats.parsing.text import (
    LARGEST_LIKELY_SIDE,
    image_size,
    number,
    placed,
    refuse_grouped,
)
from steadydet.formats.sheets import Item, Reader, Reading, Sheet

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_SPELLINGS = {
    "filename": ("filename", "file", "image", "imagename", "imagepath", "filepath", "path"),
    "class": ("class", "classname", "label", "category", "name"),
    "width": ("width", "imagewidth"),
    "height": ("height", "imageheight"),
    "xmin": ("xmin", "x1"),
    "ymin": ("ymin", "y1"),
    "xmax": ("xmax", "x2"),
    "ymax": ("ymax", "y2"),
}
_USUAL = ("filename", "width", "height", "class", *_CORNERS)
_NEEDED = ("filename", "class", *_CORNERS)
_BARE = {8: _USUAL, 6: ("filename", *_CORNERS, "class")}  # Keras-RetinaNet writes six columns.


def holds_boxes(path: Path) -> bool:
    return bool(find_header(path, lambda row: _named(row).keys() >= set(_NEEDED) or _bare(row)))


def _named(header: Header) -> dict[str, int]:
    columns = {}
    for column, spellings in _SPELLINGS.items():
        if found := [name for name in spellings if name in header.names]:
            columns[column] = header.names.index(found[0])
    return columns


def _bare(row: Header) -> dict[str, int]:
    """The columns of a file with no header, if this is its first row."""
    columns = {name: at for at, name in enumerate(_BARE.get(len(row.cells), ()))}
    if columns and suffix_of(row.cells[0]) in IMAGE_SUFFIXES:
        corners = (row.cells[columns[side]] for side in _CORNERS)
        return columns if all(re.fullmatch(r"[-\d.,]*", cell) for cell in corners) else {}
    return {}


def _columns(path: Path) -> tuple[Header, dict[str, int]]:
    header = find_header(path, lambda row: len(_named(row)) > 2 or _bare(row) or _is_odd(row))
    columns = (_bare(header) or _named(header)) if header else {}
    if not header or (missing := [name for name in _NEEDED if name not in columns]):
        lack = f"its header has no column {' or '.join(missing)}" if header else "it has no header"
        raise InputError(f"{path}: {lack}. A CSV of boxes starts with {','.join(_USUAL)}.")
    for name, at in columns.items():
        if not _bare(header) and header.names.count(header.names[at]) > 1:
            raise InputError(f"{path}: its header has two columns for {name}. Remove one.")
    return header, columns


def _is_odd(row: Header) -> bool:
    """Whether the row looks like a header with unknown names, rather than like a title."""
    return len(row.cells) >= len(_NEEDED) and all(row.cells)


def _read(item: Item, reading: Reading) -> Iterator[Sheet]:
    path = item.label
    assert path
    header, columns = _columns(path)
    total = wrong = wrong_if_crossed = 0
    for line, row in rows(path, header, is_data=bool(_bare(header))):
        cells = {column: row[at] for column, at in columns.items()}
        with placed(path, f"line {line:,}"):
            size, corners = _geometry(cells, header.separator)
        name, shapes = cells["filename"], []
        if any(cells[column] for column in ("class", *_CORNERS)):
            shapes.append(outlines.corners(line, cells["class"], *corners))
            x0, y0, x1, y1 = corners
            total += 1
            wrong += not _is_sound(x0, y0, x1, y1, size)
            wrong_if_crossed += not _is_sound(x0, x1, y0, y1, size)
        yield Sheet(name, name, size, f"line {line}", shapes)
    if wrong >= max(3, total / 10) and not wrong_if_crossed:
        raise InputError(
            f"{path}: {wrong:,} of its {total:,} boxes are inverted or outside their image, and "
            "none would be if ymin and xmax changed places, as a converter that reads XML by "
            "position leaves them. Swap those two names in the header, or use the XML files."
        )


def _geometry(cells: dict[str, str], separator: str) -> tuple[tuple[int, int], list[float]]:
    if not cells["filename"]:
        raise ValueError("the row names no image")
    if not cells["class"] and suffix_of(cells["filename"]) not in IMAGE_SUFFIXES:
        raise ValueError(f"{brief(cells['filename'])} is no image, and the row has no class")
    size = image_size(*(number(cells.get(side), side) for side in ("width", "height")))
    largest = max(size) or LARGEST_LIKELY_SIDE
    for side in _CORNERS if separator == ";" else ():  # Such spreadsheets write 1.234 for 1234.
        refuse_grouped(cells[side], side, largest)
    return size, [number(cells[side], side, largest) for side in _CORNERS]


def _is_sound(x0: float, y0: float, x1: float, y1: float, size: tuple[int, int]) -> bool:
    return x0 <= x1 and y0 <= y1 and (not size[0] or (x1 <= size[0] + 1 and y1 <= size[1] + 1))


READER = Reader(_read, "line {number}", repeats_images=True)
