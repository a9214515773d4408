"""Read a split's labels once, to measure its objects and to find faults in its masks."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from steadydet.core.geometry.instances import Floats, Objects, to_xyxy
from steadydet.core.geometry.masks import Polygons, Rle
from steadydet.core.geometry.resize import Resize
from steadydet.core.problems import Problems
from steadydet.core.reporter import Reporter
from steadydet.data.dataset import Split

SIZE_BANDS = {"tiny": 8, "small": 32, "medium": 96}  # Upper ends, in pixels. The rest are large.
_LONGEST = 1 << 15
_EDGE_TOLERANCE = 2.0
_LEAST_OVERLAP = 0.5


class ObjectSizes:
    """A histogram of the square roots of boxes' areas, in whole pixels of the resized image."""

    def __init__(self) -> None:
        self._counts = np.zeros(_LONGEST + 1, np.int64)
        self.unknown = 0  # Objects in images of unknown size.

    def add(self, extents: Floats) -> None:
        sides = np.sqrt(extents[extents.min(axis=1) > 0]).prod(axis=1)
        np.add.at(self._counts, (sides + 1e-6).clip(max=_LONGEST).astype(np.int64), 1)

    def summary(self) -> dict[str, int | None]:
        bands = np.add.reduceat(self._counts, [0, *SIZE_BANDS.values()]).tolist()
        below = self._counts.cumsum()
        median = int(below.searchsorted(below[-1] / 2)) if below[-1] else None
        counts = dict(zip([*SIZE_BANDS, "large"], bands, strict=True))
        return counts | {"unknown": self.unknown, "median": median}


def survey_labels(
    split: Split, resize: Resize, sizes: ObjectSizes, problems: Problems, reporter: Reporter
) -> None:
    store = split.store
    for image in range(len(store)):
        reporter.progress(
            f"Reading the labels of image {image + 1:,} of {len(store):,} of {split.source}"
        )
        objects = store.objects(image, masks=store.mask_count > 0)
        size = store.declared_size(image) or split.size(image)
        extents = objects.xywh[~objects.crowd, 2:]
        with np.errstate(all="ignore"):
            if size[0]:
                sizes.add(extents * np.divide(resize.fitted(*size), size))
            else:
                sizes.unknown += len(extents)
            faults = list(_mask_faults(objects)) if store.mask_count else []
        for row, kind in faults:
            problems.add(kind, store.object_place(image, row))


def _mask_faults(objects: Objects) -> Iterator[tuple[int, str]]:
    extents = np.full((len(objects), 4), np.nan)
    for row, mask in enumerate(objects.masks):
        if isinstance(mask, Rle) and mask.area():
            extents[row] = to_xyxy(np.array([mask.xywh()]))
        elif isinstance(mask, Rle):
            yield row, "masks with no pixels are kept, empty"
    rings = [
        (row, ring)
        for row, mask in enumerate(objects.masks)
        if isinstance(mask, Polygons)
        for ring in mask.rings
    ]
    if rings:
        owners = np.array([row for row, _ in rings])
        bounds = np.array([0, *accumulate(len(ring) // 2 for _, ring in rings)])
        points, firsts = np.concatenate([ring for _, ring in rings]).reshape(-1, 2), bounds[:-1]
        np.fmin.at(extents[:, :2], owners, np.minimum.reduceat(points, firsts))
        np.fmax.at(extents[:, 2:], owners, np.maximum.reduceat(points, firsts))
        xs, ys = (points - points[firsts].repeat(np.diff(bounds), axis=0)).T
        areas = np.add.reduceat(xs * np.roll(ys, -1) - ys * np.roll(xs, -1), firsts)
        for row in np.unique(owners[np.abs(areas) < 1e-12]).tolist():
            yield row, "broken polygons, flat or crossed so that they have no area, are kept"
    boxes = to_xyxy(objects.xywh)
    shared = np.minimum(boxes, extents)[:, 2:] - np.maximum(boxes, extents)[:, :2]
    hull = np.maximum(boxes, extents)[:, 2:] - np.minimum(boxes, extents)[:, :2]
    apart = shared.clip(0).prod(axis=1) < _LEAST_OVERLAP * hull.prod(axis=1)
    apart &= (np.abs(boxes - extents).max(axis=1) > _EDGE_TOLERANCE) & ~objects.crowd
    for row in np.flatnonzero(apart & (objects.xywh[:, 2:].min(axis=1) > 0)).tolist():
        yield row, "masks that do not match their box are cut to it in training"
