"""A summary of each image's objects, by which two readings of a data set can be compared."""

import zlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from steadydet.core.errors import InputError
from steadydet.core.geometry.instances import Floats
from steadydet.data.dataset import open_labels
from steadydet.data.options import DataOptions
from steadydet.data.store import Store
from steadydet.formats.discovery.layout import Layout
from steadydet.formats.pairing import UPLOAD_PREFIX, base_name, loosely, without_image_suffix
from steadydet.formats.table import TFRECORD

_AGREEING_SHARE = 0.95  # Converters drop crowds and clip boxes, so a few images may differ.
_PIXELS, _SHARE = 3, 0.03  # How far one box may differ between two formats.


class Evidence:
    def __init__(self, layout: Layout, options: DataOptions) -> None:
        self.layout, self.fault = layout, layout.fault
        # By image name, a row for each image with objects: their count, their classes' checksum,
        # and their boxes' sum. Splits may reuse a name.
        self._summaries: dict[str, list[Floats]] = {}
        self.listed_images = self.images = self.objects = self.masks = 0
        # A label map may give a record's classes other names than its source had.
        self._has_names, self._has_pixels = layout.format is not TFRECORD, True
        options = replace(options.without_notes(), masks=False)
        try:
            for source in dict.fromkeys(
                source for each in layout.sources.values() for source in each
            ):
                self._add(open_labels(source, options))
        except InputError as error:
            self.fault = error

    @property
    def merit(self) -> tuple[bool, bool]:
        """What decides between readings that agree: a validation split, then masks."""
        sources = self.layout.sources
        return sources.get("val") not in (None, sources.get("train")), self.masks > 0

    def covers(self, other: "Evidence", share: float = _AGREEING_SHARE) -> bool:
        """Whether this holds nearly all that `other` does."""
        if self._summaries.keys().isdisjoint(other._summaries):  # Records need not name images.
            is_records = TFRECORD in (self.layout.format, other.layout.format)
            return is_records and self.objects == other.objects
        agreeing = sum(
            any(self._agrees(ours, theirs, other) for ours in self._namesakes(name, theirs))
            for name, rows in other._summaries.items()
            for theirs in rows
        )
        return agreeing >= share * other.images

    def _namesakes(self, name: str, theirs: Floats) -> Iterator[Floats]:
        """The rows of this name with as many objects."""
        return (ours for ours in self._summaries.get(name, ()) if ours[0] == theirs[0])

    def _agrees(self, ours: Floats, theirs: Floats, other: "Evidence") -> bool:
        if self._has_names and other._has_names and ours[1] != theirs[1]:
            return False
        is_close = np.allclose(ours[2:], theirs[2:], _SHARE, _PIXELS * ours[0])
        return is_close or not (self._has_pixels and other._has_pixels)

    def _add(self, store: Store) -> None:
        names = [loosely(str(category)) for category in store.classes]
        checksums = np.array(
            [zlib.crc32(name.encode(errors="replace")) for name in names], np.int64
        )
        self._has_names &= not all(name.removeprefix("class_").isdecimal() for name in names)
        self._has_pixels &= not store.has_shares
        self.listed_images += len(store)
        self.objects += store.object_count
        self.masks += store.mask_count
        for image in np.flatnonzero(store.objects_per_image()).tolist():
            objects = store.objects(image, masks=False)
            stem = without_image_suffix(UPLOAD_PREFIX.sub("", base_name(store.image_name(image))))
            summary = np.array(
                [len(objects), checksums[objects.labels].sum(), *objects.xywh.sum(axis=0)]
            )
            self._summaries.setdefault(loosely(stem), []).append(summary)
            self.images += 1
