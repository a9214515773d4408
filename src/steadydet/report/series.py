"""Figures of any number of steps, in a fixed number of bins that widen as the run goes on."""

from collections.abc import Mapping

import numpy as np

from steadydet.core.geometry.instances import Floats

_BINS, _WAITING_STEPS, _MOST_NAMES = 512, 2048, 40


class Series:
    def __init__(self) -> None:
        self.width = 1  # Steps in a bin.
        self._first: int | None = None
        self._waiting: list[tuple[int, Mapping[str, float]]] = []
        self._bins: dict[str, Floats] = {}  # Rows: count, sum of steps, sum, highest.

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        self._waiting.append((step, figures))
        if len(self._waiting) >= _WAITING_STEPS:
            self._settle()

    def names(self) -> list[str]:
        self._settle()
        return list(self._bins)

    def means(self, name: str) -> tuple[Floats, Floats]:
        """Each filled bin's middle step, and its mean."""
        count, steps, total, _ = self._filled(name)
        return steps / count, total / count

    def peaks(self, name: str) -> tuple[Floats, Floats]:
        count, steps, _, highest = self._filled(name)
        return steps / count, highest

    def _filled(self, name: str) -> Floats:
        self._settle()
        bins = self._bins.get(name, np.zeros((4, 0)))
        return bins[:, bins[0] > 0]

    def _settle(self) -> None:
        if not self._waiting:
            return
        numbers, rows = zip(*self._waiting, strict=True)
        self._waiting, steps = [], np.array(numbers, np.int64)
        self._first = int(steps[0]) if self._first is None else self._first
        while (steps.max() - self._first) // self.width >= _BINS:
            self._widen()
        places = (steps - self._first).clip(0) // self.width
        for name in dict.fromkeys(
            name for names in dict.fromkeys(map(tuple, rows)) for name in names
        ):
            if name not in self._bins and len(self._bins) >= _MOST_NAMES:
                continue
            bins = self._bins.setdefault(name, np.zeros((4, _BINS)))
            values = np.array([row.get(name) for row in rows], np.float64)
            known = np.isfinite(values)
            for row, weights in enumerate((None, steps[known], values[known])):
                bins[row] += np.bincount(places[known], weights, _BINS)
            np.maximum.at(bins[3], places[known], values[known])

    def _widen(self) -> None:
        self.width *= 2
        for bins in self._bins.values():
            pairs = bins.reshape(4, -1, 2)
            halved = np.vstack([pairs[:3].sum(axis=2), pairs[3:].max(axis=2)])
            bins[:] = np.pad(halved, ((0, 0), (0, _BINS // 2)))
