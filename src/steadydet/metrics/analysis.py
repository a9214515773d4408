"""A diagnosis that also keeps each image's counts and likely label errors, for `eval --out`."""

import heapq
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from steadydet.data.store import Store
from steadydet.metrics.diagnosis import THRESHOLDS, Diagnosis, Example
from steadydet.metrics.label_errors import Suspect, suspects_of

_MOST_SUSPECTS, _SHOWN_SUSPECTS = 10_000, 8
_ROW = np.dtype(
    [
        ("image", "<i8"),
        ("objects", "<i4"),
        ("doubt", "<f8"),
        ("hits", "<i4", len(THRESHOLDS)),
        ("detections", "<i4", len(THRESHOLDS)),
    ]
)


class ImageCounts(NamedTuple):
    image: int
    objects: int
    hits: int
    misses: int
    false_alarms: int
    label_doubt: float


class Analysis(Diagnosis):
    """The best threshold is known only at the end, so `spool` holds the counts at every one."""

    def __init__(self, store: Store, spool: IO[bytes]) -> None:
        super().__init__(len(store.classes))
        self._store, self._spool = store, spool
        self._suspect_heap: list[tuple[float, int, Suspect]] = []  # With each image negated.
        self.suspect_count = 0
        self.most_doubted: list[tuple[Suspect, Example]] = []  # One for each of a few images.

    def add(self, example: Example) -> None:
        super().add(example)
        suspects = suspects_of(self._store.objects(example.image, masks=False), example.detections)
        self.suspect_count += len(suspects)
        for suspect in suspects:
            heapq.heappush(self._suspect_heap, (suspect.doubt, -example.image, suspect))
            if len(self._suspect_heap) > _MOST_SUSPECTS:
                heapq.heappop(self._suspect_heap)
        if suspects:
            self.most_doubted.append((suspects[0], example))
            self.most_doubted.sort(key=lambda pair: (-pair[0].doubt, pair[1].image))
            del self.most_doubted[_SHOWN_SUSPECTS:]
        judged, doubt = example.judged, suspects[0].doubt if suspects else 0
        reaching = [
            len(scores) - np.sort(scores).searchsorted(THRESHOLDS)
            for scores in (judged.correct_scores, judged.scores)
        ]
        row = example.image, len(judged.object_labels), doubt, *reaching
        self._spool.write(np.array(row, _ROW).tobytes())

    def suspects(self) -> list[tuple[int, Suspect]]:
        """The worst suspects, worst first, each after its image."""
        return [(-image, suspect) for _, image, suspect in sorted(self._suspect_heap, reverse=True)]

    def image_counts(self, threshold: float) -> Iterator[ImageCounts]:
        column = THRESHOLDS.searchsorted(threshold)
        self._spool.seek(0)
        while stored := self._spool.read(_ROW.itemsize):
            image, objects, doubt, hits, detections = np.frombuffer(stored, _ROW)[0].item()
            found, shown = int(hits[column]), int(detections[column])
            yield ImageCounts(image, objects, found, objects - found, shown - found, doubt)
