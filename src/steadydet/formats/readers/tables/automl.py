"""The CSV of Google's AutoML, Vertex AI and TFLite Model Maker: [split,]image,class,8 shares."""

import re
from collections.abc import Iterator
from pathlib import Path

from steadydet.core.errors import InputError, brief
from steadydet.formats.pairing import IMAGE_SUFFIXES, base_name, suffix_of
from steadydet.formats.parsing.tables import Header, find_header, rows
from steadydet.formats.parsing.text import number, placed
from steadydet.formats.readers.tables import shares
from steadydet.formats.sheets import Item, Reader, Reading, Sheet

_SPLITS = dict.fromkeys(("train", "training", "unassigned", ""), "train") | {"test": "test"}
_SPLITS |= dict.fromkeys(("validate", "validation", "valid", "val"), "val")
_WIDTH = 11


def recognises(path: Path) -> bool:
    return bool(find_header(path, lambda row: _is_row(row) and _has_box(row)))


def subsets_of(path: Path) -> list[str]:
    """The splits that rows name. AutoML would deal out the unassigned ones; here they train."""
    found = list(dict.fromkeys(split for _, split, _ in _rows(path)))
    return found if len(found) > 1 or found != ["train"] else []


def _without_split(cells: list[str]) -> list[str]:
    return cells[1:] if cells and cells[0].lower() in _SPLITS else cells


def _is_row(row: Header) -> bool:
    return _has_image(_without_split(row.cells)[:1])


def _has_image(cells: list[str]) -> bool:
    return any(suffix_of(cell) in IMAGE_SUFFIXES for cell in cells)


def _has_box(row: Header) -> bool:
    values = _without_split(row.cells)[2:]
    is_share = [bool(re.fullmatch(r"-?[01]?([.,]\d+)?|[\d.]+e-\d+", cell, re.I)) for cell in values]
    return len(values) >= 6 and all(is_share) and all(values[at] for at in (0, 1, 4, 5))


def _rows(path: Path) -> Iterator[tuple[int, str, list[str]]]:
    # A first row with a misspelled split must be refused, and not skipped as a title.
    if not (first := find_header(path, lambda row: _has_image(row.cells[:2]))):
        raise InputError(
            f"{path} has no row like AutoML's: TRAIN,image,class,x0,y0,,,x1,y1,, Export it again."
        )
    for line, row in rows(path, first, is_data=True, width=_WIDTH):
        yield line, _SPLITS.get(row[0].lower(), "train"), _without_split(row)[: _WIDTH - 1]


def _read(item: Item, reading: Reading) -> Iterator[Sheet]:
    path = item.label
    assert path
    for line, split, (written, name, *values) in _rows(path):
        if split not in (reading.source.subsets or [split]):
            continue
        with placed(path, f"line {line:,}"):
            if suffix_of(written) not in IMAGE_SUFFIXES:
                raise ValueError(f"{brief(written)} is neither a split nor an image")
            values = values if all(values) else [*values[:2], *values[4:6]]
            ring = [number(value, "each corner", largest=0) for value in values]
        shapes = [shares.box(line, name, ring)] if name or any(values) else []
        file = shares.image_file(written, item, reading)
        yield Sheet(
            written,
            base_name(written) if file else written,
            (0, 0),
            f"line {line}",
            shapes,
            file=file,
        )


READER = Reader(_read, "line {number}", shares.items, in_shares=True, repeats_images=True)
