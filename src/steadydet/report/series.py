"""Figures for any number of steps, kept in a fixed number of bins that widen as the run grows."""

from collections.abc import Mapping

import numpy as np

from steadydet.core.geometry.instances import Floats

_BINS, _WAITING_STEPS, _MOST_NAMES = 512, 2048, 40


class Series:
    def __init__(self) -> None:
        self.width = 1  # The number of steps in a bin.
        self._first: int | None = None
        # Steps are binned in batches, which is much faster than one at a time.
        self._waiting: list[tuple[int, Mapping[str, float]]] = []
        # For each figure, four rows: the count, the sum of steps, the sum and the highest value.
        self._bins: dict[str, Floats] = {}

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        self._waiting.append((step, figures))
        if len(self._waiting) >= _WAITING_STEPS:
            self._bin_waiting_steps()

    def names(self) -> list[str]:
        self._bin_waiting_steps()
        return list(self._bins)

    def means(self, name: str) -> tuple[Floats, Floats]:
        """The mean step and the mean value of each bin that has values."""
        count, steps, total, _ = self._filled(name)
        return steps / count, total / count

    def peaks(self, name: str) -> tuple[Floats, Floats]:
        count, steps, _, highest = self._filled(name)
        return steps / count, highest

    def _filled(self, name: str) -> Floats:
        self._bin_waiting_steps()
        bins = self._bins.get(name, np.zeros((4, 0)))
        return bins[:, bins[0] > 0]

    def _bin_waiting_steps(self) -> None:
        if not self._waiting:
            return
        numbers, rows = zip(*self._waiting, strict=True)
        self._waiting, steps = [], np.array(numbers, np.int64)
        self._first = int(steps[0]) if self._first is None else self._first
        while (steps.max() - self._first) // self.width >= _BINS:
            self._widen()
        bin_numbers = (steps - self._first).clip(0) // self.width
        distinct_keys = dict.fromkeys(map(tuple, rows))
        for name in dict.fromkeys(name for keys in distinct_keys for name in keys):
            if name not in self._bins and len(self._bins) >= _MOST_NAMES:
                continue
            bins = self._bins.setdefault(name, np.zeros((4, _BINS)))
            values = np.array([row.get(name) for row in rows], np.float64)
            finite = np.isfinite(values)
            for row, weights in enumerate((None, steps[finite], values[finite])):
                bins[row] += np.bincount(bin_numbers[finite], weights, _BINS)
            np.maximum.at(bins[3], bin_numbers[finite], values[finite])

    def _widen(self) -> None:
        self.width *= 2
        for bins in self._bins.values():
            pairs = bins.reshape(4, -1, 2)
            halved = np.vstack([pairs[:3].sum(axis=2), pairs[3:].max(axis=2)])
            bins[:] = np.pad(halved, ((0, 0), (0, _BINS // 2)))
