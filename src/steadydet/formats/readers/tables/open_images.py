"""Open Images' CSV of boxes, with the class names from its file of descriptions."""

import re
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path

from steadydet.core.errors import InputError
from steadydet.formats.pairing import names_in
from steadydet.formats.parsing.tables import Header, find_header, rows
from steadydet.formats.parsing.text import number, placed
from steadydet.formats.readers.tables import shares
from steadydet.formats.sheets import Item, Reader, Reading, Sheet

_COLUMNS = ("imageid", "labelname", "xmin", "ymin", "xmax", "ymax")
_DESCRIPTIONS = re.compile(r".*class(es|.descriptions.*)\.csv", re.I)


def recognises(path: Path) -> Header | None:
    return find_header(path, lambda row: set(row.names) >= set(_COLUMNS))


def _items(reading: Reading) -> Iterator[Item]:
    for item in shares.items(reading):
        assert item.label
        above = item.label.parent.parent
        files = (
            folder / name
            for folder in (item.label.parent, above / "metadata", above)
            for name in names_in(folder, (".csv",))
        )
        yield item._replace(
            companions=tuple(file for file in files if _DESCRIPTIONS.fullmatch(file.name))[:1]
        )


def _class_names(files: tuple[Path, ...]) -> dict[str, str]:
    """Maps ids such as /m/011k07 to names."""
    names: dict[str, str] = {}
    for file in files:
        if first := find_header(file, lambda row: len(row.cells) == 2):
            names |= {key: name for _, (key, name, *_) in rows(file, first, is_data=True)}
    return names


def _read(item: Item, reading: Reading) -> Iterator[Sheet]:
    """Absent images are left out: the published tables list far more than people download."""
    path = item.label
    assert path
    if not (header := recognises(path)):
        raise InputError(
            f"{path} lacks Open Images' columns: ImageID, LabelName, XMin, XMax, YMin, YMax."
        )
    names, places = _class_names(item.companions), list(map(header.names.index, _COLUMNS))
    find = lru_cache(16)(partial(shares.image_file, item=item, reading=reading))
    has_images, absent = any(find(row[places[0]]) for _, row in rows(path, header)), ""
    for line, row in rows(path, header):
        written, label, *corners = (row[at] for at in places)
        if not (file := find(written)) and has_images:
            if written != absent:
                reading.problems.add(
                    "listed images that are not here are left out", absent := written
                )
            continue
        cells = dict(zip(header.names, row, strict=False))
        with placed(path, f"line {line:,}"):
            if not written:
                raise ValueError("the row names no image")
            ring = [number(value, "each corner", largest=0) for value in corners]
        shape = shares.box(line, names.get(label) or cells.get("classname") or label, ring)
        shapes = (
            [shape._replace(crowd=cells.get("isgroupof") == "1")] if label or any(corners) else []
        )
        yield Sheet(
            written, file.name if file else written, (0, 0), f"line {line}", shapes, file=file
        )


READER = Reader(_read, "line {number}", _items, in_shares=True, repeats_images=True)
