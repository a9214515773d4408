"""The match results of scored images, kept in 27 bytes per detection and 7 per object."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from steadydet.core.classes import MAX_CLASSES, Id, id_order
from steadydet.core.errors import InputError
from steadydet.core.geometry.instances import Flags, Floats, Ints
from steadydet.core.sorting import best_first, distinct, stable_order
from steadydet.metrics.matching import ALL_AREAS, match_coco, match_voc, ranges_excluding
from steadydet.metrics.overlap import Shapes, close_pairs, take

_OWNER = [("image", "<u4"), ("label", "<u2")]
_OBJECT = np.dtype([*_OWNER, ("ignored", "u1")])
_DETECTION = np.dtype(
    [("score", "<f8"), *_OWNER, ("rank", "<u2"), ("outside", "u1"), ("lanes", "u1", (2, 5))]
)
_WAITING_BYTES = 1 << 20  # Matching many images in one go spreads numpy's overhead.
_ROW_BYTES = 56


class Truth(NamedTuple):
    shapes: Shapes
    labels: Ints
    areas: Floats
    crowd: Flags
    difficult: Flags


class Predicted(NamedTuple):
    shapes: Shapes
    labels: Ints
    areas: Floats
    scores: Floats


class Ranked(NamedTuple):
    """One class's detections, best first, and its objects. Images are numbered in id order."""

    images: Ints
    ranks: NDArray[np.uint16]  # Each detection's rank by score within its image.
    outside: NDArray[np.uint8]  # The area ranges that the detection is not in.
    scores: Floats
    lanes: NDArray[np.uint8]  # [detections, hit or matched, 40 bits]
    object_images: Ints
    object_ignored: NDArray[np.uint8]  # The area ranges in which the object does not count.

    def capped(self, cap: int) -> Ranked:
        kept = self.ranks < cap
        return self._replace(**{name: getattr(self, name)[kept] for name in self._fields[:5]})


class Tally:
    """The matches of either boxes or masks. The order in which images come does not matter."""

    def __init__(self, protocol: str, max_dets: int) -> None:
        self.protocol, self.max_dets = protocol, max_dets
        self.images: dict[Id, int] = {}  # Maps an image's id to its number in the records.
        self._labels: dict[int, int] = {}
        self._detections, self._objects = bytearray(), bytearray()
        self._waiting: list[tuple[Truth, Predicted]] = []
        self._waiting_bytes = 0

    def add(self, image_id: Id, truth: Truth, predicted: Predicted) -> None:
        """The arrays are kept for a while, so they must not be changed afterwards."""
        assert image_id not in self.images
        self.images[image_id] = len(self.images)
        self._waiting.append((truth, predicted))
        for shapes in (truth.shapes, predicted.shapes):
            self._waiting_bytes += _ROW_BYTES * (len(shapes) + 1)
            if not isinstance(shapes, np.ndarray):
                self._waiting_bytes += sum([len(mask.counts) for mask in shapes])
        if self._waiting_bytes > _WAITING_BYTES:
            self._match_waiting()

    def merge(self, other: Tally) -> None:
        """An image that is in both tallies keeps the result of this one."""
        self._match_waiting()
        other._match_waiting()
        known = len(self.images)
        images = np.array([self.images.setdefault(i, len(self.images)) for i in other.images], int)
        labels = self._slots(other._labels)
        for buffer, other_buffer, kind in (
            (self._detections, other._detections, _DETECTION),
            (self._objects, other._objects, _OBJECT),
        ):
            records = np.frombuffer(other_buffer, kind)
            records = records[images[records["image"]] >= known]
            records["image"], records["label"] = images[records["image"]], labels[records["label"]]
            buffer += records.tobytes()

    def labels(self) -> list[int]:
        self._match_waiting()
        return sorted(self._labels)

    def by_class(self, labels: Iterable[int]) -> Iterator[Ranked]:
        self._match_waiting()
        # Equal scores are ordered by image id, and then as they were given.
        places = np.argsort([self.images[image] for image in id_order(self.images)])
        detection_labels = np.frombuffer(self._detections, _DETECTION)["label"].copy()
        object_labels = np.frombuffer(self._objects, _OBJECT)["label"].copy()
        for label in labels:
            slot = self._labels.get(label, MAX_CLASSES)
            objects = np.frombuffer(self._objects, _OBJECT).compress(object_labels == slot)
            rows = np.frombuffer(self._detections, _DETECTION).compress(detection_labels == slot)
            by_image = stable_order(places[rows["image"]])
            rows = rows.take(by_image[best_first(rows["score"][by_image])])
            columns = rows["rank"], rows["outside"], rows["score"], rows["lanes"]
            yield Ranked(
                places[rows["image"]], *columns, places[objects["image"]], objects["ignored"]
            )

    def __getstate__(self) -> dict[str, Any]:
        self._match_waiting()
        return vars(self)

    def _slots(self, labels: Iterable[int]) -> Ints:
        slots = [self._labels.setdefault(label, len(self._labels)) for label in labels]
        if len(self._labels) > MAX_CLASSES:
            raise InputError(f"There are over {MAX_CLASSES:,} classes, which is the limit.")
        return np.array(slots, np.int64)

    def _match_waiting(self) -> None:
        if not self._waiting:
            return
        truths, predictions = zip(*self._waiting, strict=True)
        first_image = len(self.images) - len(truths)
        (truth, truth_groups), (predicted, groups) = self._joined(truths), self._joined(predictions)
        rows = best_first(predicted.scores)
        rows = rows[stable_order(groups[rows])]
        groups = groups[rows]
        ranks = _ranks(groups)
        if self.protocol == "coco" and ranks.max(initial=0) >= self.max_dets:
            rows, groups, ranks = (c[ranks < self.max_dets] for c in (rows, groups, ranks))
        detections = _records(_DETECTION, groups, first_image)
        objects = _records(_OBJECT, truth_groups, first_image)
        shapes = take(predicted.shapes, rows), groups, truth.shapes, truth_groups
        if self.protocol == "coco":
            ignored = np.where(truth.crowd, np.uint8(ALL_AREAS), ranges_excluding(truth.areas))
            matches = match_coco(close_pairs(*shapes, truth.crowd), len(rows), ignored, truth.crowd)
            detections["outside"] = ranges_excluding(predicted.areas[rows])
            detections["rank"] = ranks
        else:
            ignored = truth.crowd | truth.difficult
            matches = match_voc(close_pairs(*shapes, np.zeros_like(ignored)), len(rows), ignored)
        matched = np.flatnonzero(matches.matched)
        lanes = np.stack([matches.hit[matched], matches.matched[matched]], axis=1).astype("<i8")
        detections["lanes"][matched] = lanes.view(np.uint8).reshape(-1, 2, 8)[..., :5]
        detections["score"], objects["ignored"] = predicted.scores[rows], ignored
        self._detections += detections.tobytes()
        self._objects += objects.tobytes()
        self._waiting, self._waiting_bytes = [], 0

    def _joined(self, parts: Sequence[_Part]) -> tuple[_Part, Ints]:
        """The images' rows end to end, and each row's group: its image, then its class."""
        shapes, *columns = zip(*parts, strict=True)
        boxes = isinstance(shapes[0], np.ndarray)
        joined = np.concatenate(shapes) if boxes else [mask for masks in shapes for mask in masks]
        all_rows = type(parts[0])(joined, *map(np.concatenate, columns))
        labels, places = distinct(all_rows.labels)
        slots = self._slots(labels)[places]
        return all_rows, np.repeat(np.arange(len(parts)) << 16, list(map(len, shapes))) | slots


_Part = TypeVar("_Part", Truth, Predicted)


def _ranks(groups: Ints) -> Ints:
    rows = np.arange(len(groups))
    return rows - np.maximum.accumulate(rows * (np.diff(groups, prepend=-1) != 0))


def _records(kind: np.dtype[Any], groups: Ints, first_image: int) -> NDArray[Any]:
    records = np.zeros(len(groups), kind)
    records["image"], records["label"] = (groups >> 16) + first_image, groups & 0xFFFF
    return records
