"""A summary of each image's objects, by which two readings of a data set can be compared."""

import zlib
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
        # For each image with objects: their count, their classes' checksum, and their boxes' sum.
        self.images: dict[str, Floats] = {}
        self.listed_images = self.objects = 0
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

    def covers(self, other: "Evidence") -> bool:
        """Whether this holds nearly all that `other` does."""
        if self.images.keys().isdisjoint(other.images):  # Records need not name their images.
            is_records = TFRECORD in (self.layout.format, other.layout.format)
            return is_records and self.objects == other.objects
        agreeing = sum(self._agrees(name, other) for name in other.images)
        return agreeing >= _AGREEING_SHARE * len(other.images)

    def _agrees(self, name: str, other: "Evidence") -> bool:
        ours, theirs = self.images.get(name), other.images[name]
        if ours is None or ours[0] != theirs[0]:
            return False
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
        for image in np.flatnonzero(store.objects_per_image()).tolist():
            objects = store.objects(image, masks=False)
            stem = without_image_suffix(UPLOAD_PREFIX.sub("", base_name(store.image_name(image))))
            summary = np.array(
                [len(objects), checksums[objects.labels].sum(), *objects.xywh.sum(axis=0)]
            )
            self.images[loosely(stem)] = self.images.get(loosely(stem), 0) + summary
