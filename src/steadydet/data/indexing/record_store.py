"""Build the store of a set of TFRecords from its files' journals."""

import hashlib
import json
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from steadydet.core.classes import Id
from steadydet.core.errors import InputError
from steadydet.core.geometry.masks import Rle
from steadydet.core.problems import Problems
from steadydet.data.columns import ColumnWriter
from steadydet.data.indexing.cache import cache_folder, cached_store, writing_to
from steadydet.data.indexing.record_classes import find_classes, read_label_map
from steadydet.data.indexing.record_files import local_copy, plain_files
from steadydet.data.indexing.record_images import PLACES, RecordImages
from steadydet.data.indexing.record_journal import Journal, Scanned, Summary
from steadydet.data.indexing.record_scan import Scanner
from steadydet.data.indexing.store_builder import StoreBuilder
from steadydet.data.options import DataOptions
from steadydet.formats.records import (
    ClassRecord,
    ImageRecord,
    LeftOut,
    ObjectRecord,
    Record,
    id_key,
    place_of,
    position_of,
)
from steadydet.formats.remote import location
from steadydet.formats.sources import RecordSet
from steadydet.formats.tensorflow.tf_classes import Classes, mapped_classes
from steadydet.formats.tensorflow.tf_detection import ClassTag

_RECORDS_VERSION = 1  # Raise it when journals, or the way that they become a store, change.
_OBJECT_PLACE = "{image} object {number}"


def open_records(source: RecordSet, options: DataOptions) -> RecordImages:
    cache = cache_folder(options.cache_dir)
    folder = cache / f"records-v{_RECORDS_VERSION}"
    fetch = partial(local_copy, folder=folder, reporter=options.reporter)
    files, journals, summaries = [], [], []
    tags: dict[ClassTag, str] = {}
    for note in source.notes:
        options.reporter.note(f"{source}: {note}.")
    with writing_to(cache):
        folder.mkdir(exist_ok=True)
        # The label map is read first, so that a fault in it shows before the slow indexing.
        items = read_label_map(location(options.labels), fetch) if options.labels else None
        with closing(Scanner(source, folder, options.reporter, options.masks)) as scanner:
            for file in plain_files(source.files, folder, options.reporter):
                journal, summary = scanner.scan(file)
                files.append(file)
                journals.append(journal)
                summaries.append(summary)
                for tag, record in summary.tags:
                    tags.setdefault(tag, f"{file.origin}, record {record:,}")
        _require_detections(source, summaries)
        if items:
            classes = mapped_classes(tags, items, options.labels)
        else:
            classes = find_classes(source, tags, fetch, options.reporter)
    for note in classes.notes:
        options.reporter.note(f"{source}: {note}.")
    meaning = [list(classes.names.items()), [classes.ids[tag] for tag in tags]]
    digest = hashlib.sha256(json.dumps([[f.digest for f in files], meaning]).encode()).hexdigest()
    masks = options.masks and any(summary.has_masks for summary in summaries)
    reader = _JournalReader(journals, summaries, classes, masks, options.crowds_are_objects)

    def build(target: Path) -> None:
        builder = StoreBuilder(target, source, reader.problems, _OBJECT_PLACE)
        builder.build(reader.records(target), digest)

    key = f"r{_RECORDS_VERSION}-{digest[:24]}{'-masks' * masks}"
    return RecordImages(cached_store(cache, key, options.crowds_are_objects, build), files)


def _require_detections(source: RecordSet, summaries: Sequence[Summary]) -> None:
    if not any(summary.records for summary in summaries):
        raise InputError(f"{source} holds no records. Write it again, and close the writer.")
    if not any(summary.has_box_lists for summary in summaries):
        raise InputError(
            f"{source}: no record has image/object/bbox/xmin, so this is not detection data. "
            "Name records made for the TF Object Detection API."
        )


class _JournalReader:
    """Turns journals into records. Places name no path, because copies of a set share a store."""

    def __init__(
        self,
        journals: Sequence[Journal],
        summaries: Sequence[Summary],
        classes: Classes,
        masks: bool,
        crowds_are_objects: bool,
    ) -> None:
        self.problems = Problems()
        self._journals, self._classes = journals, classes
        self._masks, self._keeps_crowds = masks, not crowds_are_objects
        self._starts = list(accumulate((summary.records for summary in summaries), initial=0))

    def records(self, folder: Path) -> Iterator[Record]:
        for class_id, name in self._classes.names.items():
            yield ClassRecord(class_id, name, None)
        ids, has_names = self._identities()
        places = ColumnWriter(folder, PLACES, "q")
        for row, (file, entry) in enumerate(self._entries()):
            labels = entry.labels
            name = (labels.filename if has_names else "") or str(ids[row])
            yield ImageRecord(ids[row], name, *entry.size, self._record_place(row))
            offset, length = labels.image or (0, 0)
            places.extend((file, entry.frame.number, offset, length, entry.bytes_per_pixel))
            for kind in labels.notes + entry.mask_notes * self._masks:
                self.problems.add(kind, self._record_place(row))
            yield from self._objects(entry, row, ids[row])
        places.flush()

    def _record_place(self, row: int) -> str:
        file = bisect_right(self._starts, row) - 1
        return f"file {file} " * (len(self._journals) > 1) + f"record {row - self._starts[file]}"

    def _entries(self) -> Iterator[tuple[int, Scanned]]:
        for file, journal in enumerate(self._journals):
            for entry in journal.entries():
                yield file, entry

    def _identities(self) -> tuple[Sequence[Id], bool]:
        """Each image's id, and whether file names are usable: some writers repeat a single name."""
        given: list[str] = []
        names: set[str] = set()
        for _, entry in self._entries():
            given.append(entry.labels.source_id)
            if len(names) < 2:
                names.add(entry.labels.filename)
        has_names = len(names) > 1 or len(given) == 1
        ids = [id_key(text.lstrip("0") or "0") for text in given]
        if not all(isinstance(number, int) for number in ids) or len(set(ids)) < len(ids):
            ids = list(map(id_key, given))
        if all(given) and len(set(ids)) == len(ids):
            return ids, has_names
        seen = {""}
        for row, text in enumerate(given if any(given) else ()):
            if text in seen:
                kind = "image/source_id is missing or repeated, so image ids are record numbers"
                self.problems.add(kind, self._record_place(row))
            seen.add(text)
        return range(len(given)), has_names

    def _objects(self, entry: Scanned, row: int, image_id: Id) -> Iterator[Record]:
        (width, height), boxes = entry.size, entry.labels.boxes
        # Multiplying in float32, as TensorFlow does, restores most whole-pixel coordinates exactly.
        shares = np.array([box.xyxy for box in boxes], np.float32).reshape(-1, 4)
        with np.errstate(all="ignore"):
            corners = (shares * np.array([width, height] * 2, np.float32)).tolist()
        for place, (box, (x0, y0, x1, y1)) in enumerate(zip(boxes, corners, strict=True)):
            position, class_id = position_of(row, place), self._classes.ids[box.tag]
            if class_id is None or not width or not math.isfinite(x0 + y0 + x1 + y1):
                which = "of the background class" if class_id is None else "with no usable box"
                kind = f"objects {which} are left out of training and scoring"
                self.problems.add(kind, place_of(position, _OBJECT_PLACE, self._record_place(row)))
                yield LeftOut("background" if class_id is None else class_id)
                continue
            counts = entry.masks[place] if self._masks and entry.masks else b""
            yield ObjectRecord(
                position,
                image_id,
                class_id,
                (x0, y0, x1 - x0, y1 - y0),
                box.area if 0 < box.area < math.inf else abs((x1 - x0) * (y1 - y0)),
                box.crowd and self._keeps_crowds,
                Rle(height, width, counts) if counts else None,
                box.difficult,
            )
