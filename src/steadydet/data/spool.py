"""A results file can be in any order and larger than RAM, so it is copied into columns on disk."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from steadydet.core.classes import Id
from steadydet.core.errors import InputError, brief
from steadydet.core.geometry.instances import Floats, Ints
from steadydet.core.geometry.masks import Mask
from steadydet.core.problems import Problems
from steadydet.core.reporter import Reporter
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

_ROWS_MAPPED = 1 << 13  # After this many rows the columns are mapped again, to free their pages.


class Spooled(NamedTuple):
    """One image's detections."""

    image: int
    positions: Ints  # Each detection's index in the results file.
    labels: Ints
    scores: Floats
    xywh: Floats  # NaN where there is only a mask.
    masks: list[Mask | None]  # Empty unless they were asked for.
    mask_areas: Floats  # NaN for polygons.


class Spool:
    def __init__(self, folder: Path, path: Path, store: Store, reporter: Reporter) -> None:
        self.path, self._folder = path, folder
        self.count = self.with_box = self.with_mask = 0
        self._write(store, reporter)
        owners = read_column(folder, "images", "i")
        self._order = np.argsort(owners, kind="stable")
        self._ends = np.searchsorted(owners, np.arange(len(store), dtype="i"), "right", self._order)

    def images(self, *, masks: bool) -> Iterator[Spooled]:
        start = mapped_until = 0
        for image, end in enumerate(self._ends.tolist()):
            if start >= mapped_until:
                numbers = read_column(self._folder, "numbers", "d").reshape(-1, 9)
                blobs, mapped_until = Blobs(self._folder, "masks"), start + _ROWS_MAPPED
            rows, start = numbers.take(self._order[start:end], axis=0), end
            positions, labels, mask_rows = rows[:, :3].T.astype(np.int64)
            outlines = list(map(unpack_mask, blobs.take(mask_rows))) if masks else []
            yield Spooled(image, positions, labels, rows[:, 3], rows[:, 4:8], outlines, rows[:, 8])

    def _write(self, store: Store, reporter: Reporter) -> None:
        images = {id_key(store.image_id(image)): image for image in range(len(store))}
        labels = {id_key(category.id): label for label, category in enumerate(store.classes)}
        owners = ColumnWriter(self._folder, "images", "i")
        numbers = ColumnWriter(self._folder, "numbers", "d")
        masks, problems, first = BlobWriter(self._folder, "masks"), Problems(), 0
        masks.append(b"")  # Row 0 stands for no mask.
        for part in read_results(self.path):
            image, label = _look_up(images, part.image_ids), _look_up(labels, part.class_ids)
            if image.min() < 0:
                row = int(image.argmin())
                raise InputError(
                    f"{self.path}, detection [{first + row}]: the data set has no image with id "
                    f"{brief(part.image_ids[row])}. Score against the set that the detections "
                    "were made on."
                )
            for row in np.flatnonzero(label < 0).tolist():
                problems.add(
                    "detections of a category that the data set lacks are not scored",
                    f"[{first + row}] has id {brief(part.class_ids[row])}",
                )
            kept = label >= 0
            mask_rows = self._write_masks(part, np.flatnonzero(kept), masks)
            positions = first + np.arange(len(kept))
            columns = [positions, label, mask_rows, part.scores, part.xywh, part.mask_areas]
            numbers.extend(np.column_stack(columns).compress(kept, axis=0).tobytes())
            owners.extend(image[kept].tobytes())
            self.count += int(kept.sum())
            self.with_box += int((kept & ~np.isnan(part.xywh[:, 0])).sum())
            first += len(kept)
        for column in (numbers, owners, masks):
            column.flush()
        problems.report(self.path, reporter)

    def _write_masks(self, part: Results, kept: Ints, masks: BlobWriter) -> Ints:
        rows = np.zeros(len(part.masks), np.int64)
        if any(part.masks):
            with_masks = [row for row in kept.tolist() if part.masks[row] is not None]
            masks.extend([pack_mask(part.masks[row]) for row in with_masks])
            rows[with_masks] = 1 + self.with_mask + np.arange(len(with_masks))
            self.with_mask += len(with_masks)
        return rows


def _look_up(rows: Mapping[Id, int], ids: Sequence[Id]) -> Ints:
    """The row of each id, or -1 if it is unknown."""
    row_of = {given: rows.get(id_key(given), -1) for given in set(ids)}
    for given, row in row_of.items():
        if row < 0 and isinstance(given, str):  # The id may be a file's stem, such as "000012".
            row_of[given] = rows.get(id_key(given[:-1].lstrip("0") + given[-1:]), -1)
    return np.fromiter(map(row_of.__getitem__, ids), "i", len(ids))
