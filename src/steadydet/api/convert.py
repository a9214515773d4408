"""`steadydet.convert`: write every split of a data set in another format."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import IO, Any

from steadydet.api import data_arguments
from steadydet.core.classes import Category, Id
from steadydet.core.errors import InputError, did_you_mean, explained, plural
from steadydet.core.files import make_folder, rename, sync_tree, write_fix
from steadydet.core.geometry.instances import Ints
from steadydet.core.problems import Problems
from steadydet.core.reporter import Reporter
from steadydet.core.windows_paths import length_advice
from steadydet.data.combining.class_edits import ClassEdits
from steadydet.data.combining.joined_classes import join_classes
from steadydet.data.dataset import Split, open_split
from steadydet.data.finding.choice import find_layout
from steadydet.data.finding.ledger import left_out_labels, report_left_out
from steadydet.data.image_check import MISSING
from steadydet.data.options import DataOptions
from steadydet.data.pixels.decode import naming_image
from steadydet.data.pixels.image_copy import ImageCopy, plan_copy
from steadydet.data.predicted import open_predictions
from steadydet.data.store import Store
from steadydet.formats.discovery.layout import Data, PathLike
from steadydet.formats.records import id_key
from steadydet.formats.sources import Source
from steadydet.formats.split_names import UNNAMED, split_of, split_words
from steadydet.formats.table import WRITERS
from steadydet.formats.writers.base import Labelled, Writer
from steadydet.formats.writers.file_names import FileNames, last_part
from steadydet.report.events import Events
from steadydet.report.prediction_files import IMAGES, RESULTS, holds_predictions

_UNFINISHED = "unfinished.partial"


def convert(
    data: Data,
    out: PathLike,
    to: str,
    *,
    format: str | None = None,
    labels: PathLike | None = None,
    images: PathLike | None = None,
    remap: Sequence[str] | None = None,
    keep_class: Sequence[str] | None = None,
    rename_class: Sequence[str] | None = None,
    crowds_are_objects: bool = False,
    cache_dir: PathLike | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Write `data`, with its images, into the new or empty folder `out`.

    `to` is "coco", "voc", "yolo", "tfrecord", "labelme", "labelstudio" or "cvat". `data` may be a
    folder that `predict` wrote. The result's `changes` lists what did not carry over as it was.
    """
    with Events(quiet=quiet) as events:
        options = data_arguments.data_options(images, remap, cache_dir, labels, format, events)
        options = replace(options, crowds_are_objects=crowds_are_objects)
        edits = ClassEdits(keep_class, rename_class)
        return write_data_set(data, Path(out).expanduser(), str(to).lower(), options, edits)


def checked_writer(to: str, folder: Path) -> type[Writer]:
    """Raises InputError unless `to` is a format that can be written, and `folder` is free."""
    if to not in WRITERS:
        raise InputError(
            f"--to {to}: no such format.{did_you_mean(to, WRITERS)} "
            f"Choose from {', '.join(WRITERS)}."
        )
    _require_empty(folder)
    return resolve_name(WRITERS[to])


def write_data_set(
    data: Data, folder: Path, to: str, options: DataOptions, edits: ClassEdits
) -> dict[str, Any]:
    writer_class = checked_writer(to, folder)
    splits = _splits(data, writer_class, options)
    edits.refuse_unknown(splits.values())
    splits = {name: edits.applied_to(split, options.reporter) for name, split in splits.items()}
    classes, places = join_classes(split.store.classes for split in splits.values())
    if not classes:
        raise InputError(f"{data} has no classes, so it has no labels to convert.")
    changes, counts = Problems(), {}
    with _filling(folder) as scratch:
        writer, names = writer_class(scratch, classes, changes), FileNames()
        for (name, split), numbers in zip(splits.items(), places, strict=True):
            _note_other_labels(name, split, [classes[n] for n in numbers], changes)
            names, before = names if writer.mixes_splits else FileNames(), writer.objects
            writer.write_split(name, _images(split, numbers, names, writer, options.reporter))
            counts[name] = {"images": len(split.store), "objects": writer.objects - before}
        writer.finish(list(splits))
    return {
        "format": to,
        "out": str(folder),
        "images": sum(count["images"] for count in counts.values()),
        "objects": writer.objects,
        "masks": writer.masks,
        "splits": counts,
        "changes": [
            {"kind": kind, "count": count, "places": changes.places[kind]}
            for kind, count in changes.counts.items()
        ],
    }


def _splits(data: Data, writer_class: type[Writer], options: DataOptions) -> dict[str, Split]:
    if isinstance(data, str | os.PathLike):
        named = Path(os.path.expanduser(data))
        if holds_predictions(folder := named.parent if named.name in (IMAGES, RESULTS) else named):
            if options.labels or options.format:
                raise InputError(f"{folder} holds predictions. Leave out --labels and --format.")
            return {"train": open_predictions(folder / IMAGES, folder / RESULTS, options)}
    sources = _named((layout := find_layout(data, options)).splits())
    report_left_out(left_out_labels(layout, sources.values(), options), options)
    return {name: _open(source, writer_class, options) for name, source in sources.items()}


def _named(sources: Mapping[str, Source]) -> dict[str, Source]:
    """Names every unnamed split. A lone source is named after its file, if that says which."""
    named: dict[str, Source] = {}
    for name, source in sources.items():
        if name == UNNAMED:
            told = _told_split(Path(str(source))) if len(sources) == 1 else UNNAMED
            name = told if told != UNNAMED else "other" if "train" in sources else "train"
        named[name] = source
    return named


def _told_split(path: Path) -> str:
    """The split that a path names. A folder's whole name must match: my-test-data is no split."""
    if os.path.isfile(path):
        if (told := split_of(path.name)) != UNNAMED:
            return told
        path = path.parent
    told = split_of(path.name)
    return told if path.name.lower() in split_words(told) else UNNAMED


def _open(source: Source, writer_class: type[Writer], options: DataOptions) -> Split:
    """Needs all images or none, since a copy that lacks a few would pass for a whole one."""
    split = open_split(source, options, tolerant=True)
    store = split.store
    if len(split) == len(store):
        return split
    if options.images or split.problems.counts.get(MISSING) != len(store):
        return open_split(source, options.without_notes())  # It raises, with the fix.
    if (store.has_shares or writer_class.needs_sizes) and not store.sizes.all():
        image = int(store.sizes[:, 0].argmin())
        raise InputError(
            f"{source}, {store.image_place(image)}: the image is missing and the labels do not "
            f"give its size, which the new format needs. Name the image folder with --images DIR."
        )
    return split


def _note_other_labels(
    name: str, split: Split, classes: Sequence[Category], changes: Problems
) -> None:
    for original, joined in zip(split.store.classes, classes, strict=True):
        if original.id != joined.id:
            kind = "class ids that differ between splits are made alike"
            changes.add(kind, f"{original.name} in {name}: {original.id} to {joined.id}")
    for _ in range(sum(split.store.listed_counts.values()) - split.store.object_count):
        changes.add("objects that cannot be read, which `check` lists, are left out", name)


def _images(
    split: Split, numbers: Ints, names: FileNames, writer: Writer, reporter: Reporter
) -> Iterator[Labelled]:
    store = split.store
    for image, image_id in enumerate(_image_ids(store, writer)):
        reporter.progress(f"Writing image {image + 1:,} of {len(store):,} of {split.source}")
        wanted = store.image_name(image) or str(store.image_id(image))
        size, copy = store.declared_size(image) or (0, 0), None
        if len(split):
            size, orientation = split.size(image), int(split.frames[image, 2])
            with naming_image(split.path(image)):
                copy = plan_copy(split.path(image), size, orientation, writer.codecs)
        name = names.claim(
            wanted, copy.suffix if copy else ".jpg", force_suffix=bool(copy and copy.encodes)
        )
        if name != wanted:
            kind = "images are renamed, so that their names are safe, distinct and fit their kind"
            kind = "image names lose their folders" if name == last_part(wanted) else kind
            writer.losses.add(kind, f"{wanted} to {name}")
        if copy is None or copy.change:
            missing = "no images were found, so only the labels are written"
            writer.losses.add(copy.change if copy else missing, name)
        objects = store.objects(image, masks=True)
        objects = replace(objects, labels=numbers[objects.labels])
        yield Labelled(image_id, name, *size, objects, copy and partial(_write, copy))


def _image_ids(store: Store, writer: Writer) -> Iterator[Id]:
    keys = (id_key(store.image_id(image)) for image in range(len(store)))
    keeps = not writer.needs_numbers or all(type(key) is int and abs(key) < 2**63 for key in keys)
    for image in range(len(store)):
        image_id = id_key(store.image_id(image))
        if not keeps:
            kind = "images are numbered from 1, since COCO tools need numbers as ids"
            writer.losses.add(kind, f"{image_id} to {image + 1}")
        yield image_id if keeps else image + 1


def _write(copy: ImageCopy, target: IO[bytes]) -> None:
    with naming_image(copy.file):
        copy.write(target)


def _require_empty(folder: Path) -> None:
    if not os.path.lexists(folder):
        return
    with explained(folder, "cannot write here", "Name a folder."):
        names = [entry.name for entry in folder.iterdir()]
    if _UNFINISHED in names:
        raise InputError(
            f"{folder} holds a conversion that is running or was stopped. "
            "Delete that folder, or name another."
        )
    if names:
        raise InputError(
            f"{folder} already holds {plural(len(names), 'item')}, and nothing is overwritten. "
            "Name a new or empty folder."
        )


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder inside `folder`, whose contents move up once they are complete."""
    _require_empty(folder)
    is_new, unfinished = not os.path.exists(folder), folder / _UNFINISHED
    make_folder(folder, "another folder")
    started = False
    try:
        unfinished.mkdir()  # Of two conversions into one folder, only one gets past this.
        started = True
        (scratch := unfinished / ".hidden" / "data").mkdir(parents=True)
        yield scratch
        sync_tree(scratch)
        for entry in sorted(scratch.iterdir(), key=Path.is_file):  # Lists of contents come last.
            rename(entry, folder / entry.name)
    except OSError as error:
        fix = length_advice(error.filename) or f" {write_fix(error)}, or name another folder."
        raise InputError(
            f"{error.filename or folder}: {error.strerror or error}, so nothing was converted.{fix}"
        ) from error
    finally:
        if started:
            shutil.rmtree(unfinished, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                folder.rmdir()  # Only if it is empty.
