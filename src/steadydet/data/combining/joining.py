"""Join splits of several data sets, in any formats, into one. Classes join by name."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from steadydet.core.classes import Category
from steadydet.core.geometry.instances import Ints
from steadydet.core.problems import Problems
from steadydet.core.reporter import Reporter
from steadydet.data.combining.class_edits import shown
from steadydet.data.combining.joined_classes import join_classes
from steadydet.data.dataset import JoinedImages, Split
from steadydet.data.indexing.cache import cache_key, cached_store
from steadydet.data.indexing.store_builder import StoreBuilder
from steadydet.formats.records import (
    ClassRecord,
    ImageRecord,
    ObjectRecord,
    Record,
    id_key,
    position_of,
)


def joined(parts: Sequence[Split], reporter: Reporter) -> Split:
    """Each of `parts` must hold all the images of its store."""
    if len(parts) == 1:
        return parts[0]
    name = " + ".join(str(part.source) for part in parts)
    classes, labels = join_classes(part.store.classes for part in parts)
    for part in parts:
        reporter.note(f"Joining {part.describe()}.")
        if not part.store.object_count:
            reporter.note(
                f"Warning: {part.source} has no objects, so its images count as background. If "
                "`predict` wrote it, `steadydet convert` makes labels of its detections."
            )
    _report_missing_classes(parts, classes, labels, reporter)
    _report_shared_files(parts, reporter)
    keeps_ids = _have_distinct_ids(parts)
    if not keeps_ids:
        reporter.note(
            f"{name}: their image ids clash, so the images are numbered from 1, in order."
        )

    def build(folder: Path) -> None:
        digest = hashlib.sha256(" ".join(part.store.digest for part in parts).encode()).hexdigest()
        records = _records(parts, classes, labels, keeps_ids, reporter)
        StoreBuilder(folder, name, Problems(), "{image} object {number}").build(records, digest)

    key = cache_key(name, [part.store.folder.name for part in parts])
    store = cached_store(parts[0].store.folder.parent, key, False, build)
    return Split(
        name,
        store,
        JoinedImages(parts),
        np.concatenate([part.frames for part in parts]),
        np.arange(len(store)),
        files_key=cache_key([part.files_key for part in parts]),
        class_edits=max(part.class_edits for part in parts),
    )


def _records(
    parts: Sequence[Split],
    classes: Sequence[Category],
    labels: Sequence[Ints],
    keeps_ids: bool,
    reporter: Reporter,
) -> Iterator[Record]:
    yield from (ClassRecord(category.id, str(category), None) for category in classes)
    row = 0
    for part, joined_labels in zip(parts, labels, strict=True):
        store = part.store
        for image in range(len(store)):
            reporter.progress(f"Joining image {image + 1:,} of {len(store):,} of {part.source}")
            image_id = store.image_id(image) if keeps_ids else row + 1
            width, height = store.declared_size(image) or (0, 0)
            place = f"{store.image_place(image)} of {part.source}"
            yield ImageRecord(image_id, store.image_name(image), width, height, place)
            objects = store.objects(image, masks=True)
            for index, label in enumerate(joined_labels[objects.labels].tolist()):
                yield ObjectRecord(
                    position_of(row, index + 1),
                    image_id,
                    classes[label].id,
                    tuple(objects.xywh[index].tolist()),
                    float(objects.areas[index]),
                    bool(objects.crowd[index]),
                    objects.masks[index],
                    bool(objects.difficult[index]),
                )
            row += 1


def _have_distinct_ids(parts: Sequence[Split]) -> bool:
    ids = (id_key(part.store.image_id(image)) for part in parts for image in part.images)
    return len(set(ids)) == sum(map(len, parts))


def _report_missing_classes(
    parts: Sequence[Split], classes: Sequence[Category], labels: Sequence[Ints], reporter: Reporter
) -> None:
    """A set that lists a class and has no object of it is taken at its word."""
    used = {
        int(label)
        for part, joined_labels in zip(parts, labels, strict=True)
        for label in joined_labels[np.flatnonzero(part.store.class_counts)]
    }
    for part, joined_labels in zip(parts, labels, strict=True):
        if missing := [str(classes[label]) for label in sorted(used - set(joined_labels.tolist()))]:
            reporter.note(
                f"Warning: {part.source} has no class {shown(missing)}, which another set labels. "
                "If its images show such objects, they count as background: label them, or use "
                "--keep-class. If it has another name for them, use --rename-class OLD=NEW."
            )


def _report_shared_files(parts: Sequence[Split], reporter: Reporter) -> None:
    earlier = parts[0].file_keys()
    for part in parts[1:]:
        keys = part.file_keys()
        if len(shared := np.flatnonzero(np.isin(keys, earlier))):
            reporter.note(
                f"Warning: {len(shared):,} of the {len(part):,} images of {part.source} are in an "
                f"earlier set too, such as {part.path(shared[0])}. They are used twice, each time "
                "with one set's labels."
            )
        earlier = np.concatenate([earlier, keys])
