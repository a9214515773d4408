"""Open the files that `predict` wrote as a split, with the detections for its labels."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from steadydet.core.classes import Category, Id
from steadydet.core.errors import InputError
from steadydet.core.problems import Problems
from steadydet.data.dataset import Split, find_locator
from steadydet.data.image_check import check_images
from steadydet.data.indexing.cache import cache_folder, cache_key, cached_store, file_status
from steadydet.data.indexing.store_builder import StoreBuilder
from steadydet.data.locate import ImageLocator, parse_remap
from steadydet.data.options import DataOptions
from steadydet.formats.coco_results import read_results
from steadydet.formats.parsing.json_stream import open_json
from steadydet.formats.parsing.text import placed
from steadydet.formats.records import ClassRecord, ImageRecord, ObjectRecord, Record


class _Class(msgspec.Struct):
    id: Id
    name: str | None


class _Image(msgspec.Struct):
    id: int
    file_name: str
    width: int = 0
    height: int = 0
    error: str | None = None
    frame: int | None = None


def open_predictions(listing: Path, results: Path, options: DataOptions) -> Split:
    """`listing` names the images as `predict` was given them, so from the working folder."""
    key = cache_key(str(results.resolve()), file_status(listing), file_status(results))

    def build(folder: Path) -> None:
        problems = Problems()
        records = _records(listing, results, problems)
        StoreBuilder(folder, results, problems, "detection [{number}]").build(records, key)

    store = cached_store(cache_folder(options.cache_dir), key, False, build)
    store.problems.report(results, options.reporter)
    locator = ImageLocator(Path.cwd(), 0, parse_remap(options.remap))
    if options.images:
        locator = find_locator(listing, store, options.images, locator.remap, options.reporter)
    frames, files_key, problems = check_images(store, listing, locator, options.reporter)
    return Split(listing.parent, store, locator, frames, np.arange(len(store)), problems, files_key)


def _records(listing: Path, results: Path, problems: Problems) -> Iterator[Record]:
    position, found_ids = 0, set[Id]()
    for part in read_results(results):
        class_ids = part.class_ids.tolist()
        found_ids.update(class_ids)
        masks = part.masks or [None] * len(class_ids)
        columns = part.image_ids.tolist(), class_ids, part.xywh.tolist(), masks
        for image_id, class_id, (x, y, width, height), mask in zip(*columns, strict=True):
            area = width * height if mask is None else mask.area()
            yield ObjectRecord(
                position, image_id, class_id, (x, y, width, height), area, False, mask
            )
            position += 1
    for record in _classes_and_images(listing, problems):
        # Models that were trained on COCO have a slot called N/A for each gap in its ids.
        if not isinstance(record, ClassRecord) or record.name != "N/A" or record.id in found_ids:
            yield record


def _classes_and_images(listing: Path, problems: Problems) -> Iterator[Record]:
    with open_json(listing) as stream:
        for key in stream.keys():  # noqa: SIM118 (not a dict)
            if key not in ("categories", "images"):
                stream.skip()
                continue
            for number, entry in enumerate(stream.items()):
                place = f"{key}[{number}]"
                with placed(listing, place):
                    read = (
                        msgspec.convert(entry, _Image)
                        if key == "images"
                        else msgspec.convert(entry, _Class)
                    )
                if isinstance(read, _Class):
                    yield ClassRecord(read.id, str(Category(read.id, read.name)), None)
                elif read.frame is not None:
                    raise InputError(
                        f"{listing}: {place} is a frame of the video {read.file_name}, and a data "
                        "set needs image files. Save the frames as images, and predict on those."
                    )
                elif read.error:
                    problems.add("images that got no result are left out", read.file_name)
                else:
                    yield ImageRecord(read.id, read.file_name, read.width, read.height, place)
        stream.finish()
