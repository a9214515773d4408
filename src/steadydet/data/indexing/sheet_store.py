"""Build the store of a split in a format other than COCO and TFRecord, or find it in the cache."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from steadydet.core.errors import InputError
from steadydet.core.files import write_json
from steadydet.core.problems import Problems
from steadydet.data.indexing.cache import cache_folder, cache_key, cached_store
from steadydet.data.indexing.record_files import local_copy
from steadydet.data.indexing.sheet_records import SheetRecords
from steadydet.data.indexing.store_builder import StoreBuilder
from steadydet.data.locate import parse_remap, remapped, require_folder
from steadydet.data.options import DataOptions
from steadydet.data.store import Store
from steadydet.formats.class_lists import ClassList, read_class_list
from steadydet.formats.class_table import ClassTable, tidy
from steadydet.formats.pairing import Finder
from steadydet.formats.remote import location
from steadydet.formats.sheets import Declared, Item, Reading, Shape, Sheet
from steadydet.formats.sources import LabelSet
from steadydet.formats.table import READERS
from steadydet.formats.yolo_settings import has_keypoints

_SHEETS_VERSION = 3  # Raise this when a reader changes its result, to rebuild cached stores.
_ANNOUNCE_ABOVE_FILES = 10_000


def open_sheets(source: LabelSet, options: DataOptions) -> Store:
    source = replace(source, keypoints=source.keypoints or has_keypoints(source.class_file))
    cache, reader = cache_folder(options.cache_dir), READERS[source.format]
    for note in source.notes:
        options.reporter.note(f"{source}: {note}.")
    finder = _finder(options)
    images = finder.images
    origin = location(options.labels) if options.labels else source.class_file
    path = origin and local_copy(origin, cache, options.reporter)
    by_index, closed = reader.by_index, bool(options.labels)
    listed = read_class_list(path, origin, may_be_empty=not (by_index or closed)) if path else None
    part_lists = {} if closed else {part: read_class_list(file) for part, file in source.part_lists}
    if part_lists:
        options.reporter.note(
            f"{source}: its folders list other classes, so each is read by its own list."
        )
    if by_index and not listed:
        options.reporter.note(
            f"{source}: no file names its classes, so they go by number. --labels FILE names one."
        )
    elif by_index and listed and listed.counts_from_one:
        options.reporter.note(
            f"{source}: YOLO counts classes from 0, so class 0 is the first of {origin}."
        )
    if source.class_file and not closed and not source.class_file.is_relative_to(source.root):
        options.reporter.note(
            f"{source}: classes come from {origin}. --labels FILE names another list."
        )
    closed |= by_index and bool(listed) and not part_lists
    peers = () if closed else source.peers
    elsewhere = sorted({name for peer in peers for name in _class_names(peer, cache)})
    fingerprint, count = _fingerprint(source, finder)

    def build(folder: Path) -> None:
        if count > _ANNOUNCE_ABOVE_FILES:
            options.reporter.note(f"Indexing {source} ({count:,} files). This happens once.")
        reading = Reading(source, finder, Problems())
        try:
            classes = ClassTable(listed, origin, by_index=by_index, closed=closed)
        except ValueError as error:
            raise InputError(f"{origin}: {error}. Correct that file.") from None
        stream = SheetRecords(reading, reader, classes, folder, options)
        builder = StoreBuilder(folder, source, reading.problems, reader.wording)
        records = stream.records(_sheets(reading, part_lists), elsewhere)
        builder.build(records, stream.digest, shares=reader.in_shares)

    key = cache_key(fingerprint, listed, closed, elsewhere, images, list(options.remap), part_lists)
    return cached_store(cache, f"s{_SHEETS_VERSION}-{key}", options.crowds_are_objects, build)


def items_of(source: LabelSet, options: DataOptions) -> Iterator[Item]:
    """The files that a split is read from."""
    return READERS[source.format].items(Reading(source, _finder(options), Problems()))


def _finder(options: DataOptions) -> Finder:
    return Finder(
        require_folder(options.images), partial(remapped, remap=parse_remap(options.remap))
    )


def _sheets(reading: Reading, part_lists: Mapping[Path, ClassList]) -> Iterator[Sheet | Declared]:
    reader = READERS[reading.source.format]
    for item in reader.items(reading):
        listed = part_lists.get(item.label.parent) if item.label else None
        for sheet in reader.read(item, reading):
            if listed and isinstance(sheet, Sheet):
                sheet = sheet._replace(shapes=_named(sheet, listed))
            yield sheet


def _named(sheet: Sheet, listed: ClassList) -> Iterator[Shape]:
    """Replace each shape's class index by its name in its folder's list."""
    for shape in sheet.shapes:
        if not (isinstance(shape.name, int) and shape.name < len(listed.items)):
            raise ValueError(
                f"{sheet.place} has the class {shape.name}, which its folder's list lacks"
            )
        yield shape._replace(name=listed.items[shape.name].shown)


def _fingerprint(source: LabelSet, finder: Finder) -> tuple[str, int]:
    """A key that changes with any file that the split is read from, and their number."""
    reader, count = READERS[source.format], 0
    facts = (
        source.format,
        source.root,
        source.subsets,
        source.keypoints,
        source.numbered,
        source.first_rules,
    )
    digest = hashlib.sha256(ascii(facts).encode())

    def add(path: Path | None, *, content: bool = True) -> None:
        digest.update(os.fsencode(path or "") + b"\0")
        with suppress(OSError, ValueError):
            if path and content:
                status = path.stat()
                digest.update(
                    b"%d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                )

    for part in source.parts:
        add(part, content=not part.is_dir())
    problems = Problems()
    for item in reader.items(Reading(source, finder, problems)):
        count += 1
        add(item.label)
        for companion in item.companions:
            add(companion)
        for image in item.images:
            add(image, content=reader.in_shares)  # Such formats take the size from the image.
    digest.update(ascii(problems).encode())  # Problems cover the files that are in no item.
    return digest.hexdigest(), count


def _class_names(source: LabelSet, cache: Path) -> list[str]:
    """The class names that a split uses. Its faults are shown only when it is opened."""
    names: set[str] = set()
    with suppress(InputError, OSError):
        finder = Finder()
        note = cache / f"classes-v{_SHEETS_VERSION}-{_fingerprint(source, finder)[0][:24]}.json"
        with suppress(OSError, ValueError, TypeError):
            return list(map(str, json.loads(note.read_bytes())))
        table = ClassTable(None, source, by_index=False, closed=False)
        with suppress(InputError, ValueError):
            for sheet in _sheets(Reading(source, finder, Problems()), {}):
                for shape in sheet.shapes if isinstance(sheet, Sheet) else ():
                    if isinstance(shape.name, str) and shape.name.strip():
                        table.link(shape.name)
                        names.add(tidy(shape.name))
        write_json(note, sorted(names))
    return sorted(names)
