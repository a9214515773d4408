"""A results file can be in any order and larger than RAM, so it is copied into columns on disk."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadydet.core.classes import Id
from steadydet.core.errors import InputError, brief
from steadydet.core.geometry.instances import Floats, Ints
from steadydet.core.geometry.masks import Mask
from steadydet.core.problems import Problems
from steadydet.core.reporter import Reporter
from steadydet.core.sorting import distinct
from steadydet.data.columns import (
    Blobs,
    BlobWriter,
    ColumnWriter,
    pack_mask,
    read_column,
    unpack_mask,
)
from steadydet.data.store import Store
from steadydet.formats.coco_results import Results, read_results
from steadydet.formats.records import id_key

# After this many rows the columns are mapped again, to free their pages.
_BOXES_MAPPED, _MASKS_MAPPED = 1 << 16, 1 << 13
_FILLED_AT_ONCE = 1 << 16


class Spooled(NamedTuple):
    """One image's detections."""

    image: int
    positions: Ints  # Each detection's index in the results file.
    labels: Ints
    scores: Floats
    xywh: Floats  # NaN where there is only a mask.
    masks: list[Mask | None]  # Empty unless they were asked for.
    mask_areas: Floats  # For each of `masks`. NaN for polygons.


class Spool:
    def __init__(self, folder: Path, path: Path, store: Store, reporter: Reporter) -> None:
        self.path, self._folder = path, folder
        self.count = self.with_box = self.with_mask = 0
        self._write(store, reporter)
        owners = read_column(folder, "images", "i")
        self._order = np.argsort(owners, kind="stable")
        self._ends = np.searchsorted(owners, np.arange(len(store), dtype="i"), "right", self._order)

    def images(self, *, masks: bool) -> Iterator[Spooled]:
        folder, start, mapped_until = self._folder, 0, 0
        for image, end in enumerate(self._ends.tolist()):
            if start >= mapped_until:
                numbers = read_column(folder, "numbers", "d").reshape(-1, 5)
                labels, areas = (
                    read_column(folder, "labels", "i"),
                    read_column(folder, "areas", "d"),
                )
                blobs = Blobs(folder, "masks")
                mapped_until = start + (_MASKS_MAPPED if masks else _BOXES_MAPPED)
            positions, start = self._order[start:end], end
            rows = numbers.take(positions, axis=0)
            masked = positions if masks and self.with_mask else positions[:0]
            yield Spooled(
                image,
                positions,
                labels.take(positions).astype(np.int64),
                rows[:, 0],
                rows[:, 1:],
                list(map(unpack_mask, blobs.take(masked))) if len(masked) else [],
                areas.take(masked),
            )

    def _write(self, store: Store, reporter: Reporter) -> None:
        images = {id_key(store.image_id(image)): image for image in range(len(store))}
        classes = {id_key(category.id): label for label, category in enumerate(store.classes)}
        owners, labels = (ColumnWriter(self._folder, name, "i") for name in ("images", "labels"))
        numbers, masks = ColumnWriter(self._folder, "numbers", "d"), _MaskColumns(self._folder)
        problems, first = Problems(), 0
        for part in read_results(self.path):
            image, label = _look_up(images, part.image_ids), _look_up(classes, part.class_ids)
            if image.min() < 0:
                row = int(image.argmin())
                raise InputError(
                    f"{self.path}, detection [{first + row}]: the data set has no image with id "
                    f"{brief(part.image_ids.item(row))}. Score against the set that the detections "
                    "were made on."
                )
            unknown = np.flatnonzero(label < 0).tolist()
            for row in unknown:
                problems.add(
                    "detections of a category that the data set lacks are not scored",
                    f"[{first + row}] has id {brief(part.class_ids.item(row))}",
                )
            image[unknown] = len(store)  # No image reads these rows.
            owners.extend(image.tobytes())
            labels.extend(label.tobytes())
            numbers.extend(np.column_stack([part.scores, part.xywh]).tobytes())
            self.count += len(label) - len(unknown)
            self.with_box += int(((label >= 0) & ~np.isnan(part.xywh[:, 0])).sum())
            if part.masks:
                self.with_mask += masks.write(first, part, unknown)
            first += len(label)
        if self.with_mask:
            masks.fill_until(first)
        for column in (numbers, owners, labels, masks):
            column.flush()
        problems.report(self.path, reporter)


class _MaskColumns:
    """Each row's mask and its area. A file of boxes alone leaves these columns empty."""

    def __init__(self, folder: Path) -> None:
        self._blobs, self._areas = BlobWriter(folder, "masks"), ColumnWriter(folder, "areas", "d")
        self._rows = 0

    def write(self, first: int, part: Results, left_out: list[int]) -> int:
        """The rows in `left_out` get no mask. Returns the number of masks written."""
        self.fill_until(first)
        blobs = list(map(pack_mask, part.masks))
        for row in left_out:
            blobs[row] = b""
        self._blobs.extend(blobs)
        self._areas.extend(part.mask_areas.tobytes())
        self._rows += len(blobs)
        return len(blobs) - blobs.count(b"")

    def fill_until(self, end: int) -> None:
        """Give the rows before `end` no mask, if they have not been written."""
        while count := min(end - self._rows, _FILLED_AT_ONCE):
            self._blobs.extend([b""] * count)
            self._areas.extend([np.nan] * count)
            self._rows += count

    def flush(self) -> None:
        self._blobs.flush()
        self._areas.flush()


def _look_up(rows: Mapping[Id, int], ids: NDArray[Any]) -> Ints:
    """The row of each id, or -1 if it is unknown."""
    if ids.dtype != object:
        found, places = distinct(ids)
        return np.array([rows.get(given, -1) for given in found], "i")[places]
    listed = ids.tolist()
    row_of = {given: rows.get(id_key(given), -1) for given in set(listed)}
    for given, row in row_of.items():
        if row < 0 and isinstance(given, str):  # The id may be a file's stem, such as "000012".
            row_of[given] = rows.get(id_key(given[:-1].lstrip("0") + given[-1:]), -1)
    return np.fromiter(map(row_of.__getitem__, listed), "i", len(listed))
