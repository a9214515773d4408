"""Turn a reader's sheets into the store's records: ids, classes, and coordinates in pixels."""

import hashlib
import os
import struct
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from steadydet.core.classes import Id
from steadydet.core.errors import InputError, plural
from steadydet.core.geometry.masks import Polygons
from steadydet.data.columns import pack_mask
from steadydet.data.options import DataOptions
from steadydet.data.pixels.decode import UnreadableImageError, read_header
from steadydet.formats.class_table import ClassTable
from steadydet.formats.pairing import base_name, without_image_suffix
from steadydet.formats.records import (
    ImageRecord,
    LeftOut,
    ObjectRecord,
    Record,
    id_key,
    place_of,
    position_of,
)
from steadydet.formats.sheets import Declared, Reader, Reading, Shape, Sheet

_OBJECT = struct.Struct("<qq4d??")
_EMBEDDED = "embedded"


class SheetRecords:
    """The digest covers what the labels mean, not their paths, so a moved data set resumes."""

    def __init__(
        self,
        reading: Reading,
        reader: Reader,
        classes: ClassTable,
        folder: Path,
        options: DataOptions,
    ) -> None:
        self._source, self._problems = reading.source, reading.problems
        self._reader, self._classes, self._folder, self._options = reader, classes, folder, options
        self._hash = hashlib.sha256()
        self._rows: dict[Id, int] = {}
        self._files: set[int] = set()  # The hashes of the images' paths.
        self._facts = array("q")  # For each image: the hash of its key, its width and its height.

    def digest(self) -> str:
        return self._hash.hexdigest()

    def records(
        self, sheets: Iterable[Sheet | Declared], elsewhere: Iterable[str]
    ) -> Iterator[Record]:
        try:
            for sheet in sheets:
                if isinstance(sheet, Declared):
                    self._classes.declare(sheet.names)
                else:
                    yield from self._sheet(sheet)
            for record in self._classes.records(elsewhere, self._problems):
                self._hash.update(ascii(tuple(record)).encode())
                yield record
        except ValueError as error:
            raise InputError(f"{self._source}: {error}. Correct the labels.") from None

    def _sheet(self, sheet: Sheet) -> Iterator[Record]:
        image_id = self._identify(sheet)
        if (row := self._rows.get(image_id)) is None:
            row = self._rows[image_id] = len(self._rows)
            size = _real_size(sheet.file) if self._reader.in_shares else sheet.size
            self._facts.extend((hash(sheet.key), *size))
            if sheet.file and len(self._source.parts) > 1:
                if (file_key := hash(sheet.file)) in self._files:
                    self._problems.add(
                        "images with labels in two places are kept twice", sheet.place
                    )
                self._files.add(file_key)
            self._hash.update(ascii((image_id, sheet.name, size)).encode())
            self._options.reporter.progress(f"Indexing {self._source}: {plural(row + 1, 'image')}")
            yield ImageRecord(image_id, sheet.name, *size, sheet.place, self._file(sheet, row))
        elif not self._reader.repeats_images:
            self._problems.add("images that are listed twice count once", sheet.place)
            return
        width, height = self._facts[3 * row + 1 : 3 * row + 3]
        if sheet.size not in ((0, 0), (width, height)):
            earlier = f"{width} x {height}" if width else "none"
            raise InputError(
                f"{self._source}, {sheet.place}: the size of {sheet.name} is {sheet.size[0]} x "
                f"{sheet.size[1]} here, and {earlier} before. Give each image one name and size."
            )
        scale = (width, height) if self._reader.in_shares and width else None
        for shape in sheet.shapes:
            if record := self._object(shape, sheet, row, image_id, scale):
                yield record

    def _identify(self, sheet: Sheet) -> Id:
        """The labels' own id, or the file's stem. If another image has that, a longer name."""
        stated = without_image_suffix(base_name(sheet.name)) if sheet.id is None else sheet.id
        if isinstance(stated, str) and stated.isascii() and stated.isdigit():
            stated = stated.lstrip("0") or "0"
        for given in (stated, sheet.name, f"{sheet.place} {sheet.name}", f"#{len(self._rows)}"):
            row = self._rows.get(image_id := id_key(given))
            if row is None or self._facts[3 * row] == hash(sheet.key):
                break
            # An id made from the place would differ for each of an image's sheets.
            if given == sheet.name and self._reader.repeats_images:
                return f"{sheet.key} ({self._source.format})"
        return image_id

    def _file(self, sheet: Sheet, row: int) -> str:
        if sheet.file or not sheet.embedded:
            return str(sheet.file or "")
        (self._folder / _EMBEDDED).mkdir(exist_ok=True)
        with (self._folder / _EMBEDDED / str(row)).open("wb") as file:
            file.writelines(sheet.embedded())
            file.flush()
            os.fsync(file.fileno())
        return f"{_EMBEDDED}/{row}"

    def _object(
        self, shape: Shape, sheet: Sheet, row: int, image_id: Id, scale: tuple[int, int] | None
    ) -> Record | None:
        name, faults = shape.name, shape.faults
        if isinstance(name, str) and not name.strip():
            name, faults = None, ("shapes with no class name are left out",)
        for kind in faults:
            self._problems.add(kind, place_of(shape.number, self._reader.wording, sheet.place))
        if name is None:
            return None
        try:
            link = self._classes.link(name)
        except ValueError as error:
            raise InputError(
                f"{self._source}, {place_of(shape.number, self._reader.wording, sheet.place)}: "
                f"{error}. Correct it, or name the right list of classes with --labels."
            ) from None
        if shape.xywh is None:
            return LeftOut(link)
        (x, y, w, h), mask = shape.xywh, shape.mask
        if scale:
            x, y, w, h = x * scale[0], y * scale[1], w * scale[0], h * scale[1]
            if isinstance(mask, Polygons):
                mask = Polygons([(np.reshape(r, (-1, 2)) * scale).ravel() for r in mask.rings])
        self._hash.update(_OBJECT.pack(row, link, x, y, w, h, shape.crowd, shape.difficult))
        self._hash.update(pack_mask(mask))
        area = abs(w * h) if mask is None else mask.area()
        crowd = shape.crowd and not self._options.crowds_are_objects
        position = position_of(row, shape.number)
        return ObjectRecord(
            position, image_id, link, (x, y, w, h), area, crowd, mask, shape.difficult
        )


def _real_size(file: Path | None) -> tuple[int, int]:
    try:
        return read_header(file).upright_size() if file else (0, 0)
    except UnreadableImageError:  # It is reported with the other images' faults.
        return 0, 0
