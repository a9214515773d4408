"""Which images an epoch shows, how often, and in what order."""

import math

import numpy as np
from numpy.random import Generator

from steadydet.core.geometry.instances import Floats, Ints
from steadydet.data.dataset import Split
from steadydet.data.loading.tiling import TILES_PER_VISIT

_MOST_REPEATS = 10  # More would teach a rare class's few images by heart.


class Epochs:
    """Each epoch shows every image. Its last batch is filled up with repeats."""

    def __init__(
        self, split: Split, batch: int, *, tile: int | None = None, balance: bool = False
    ) -> None:
        self.split, self.tile, self.balance, self._batch = split, tile, balance, batch
        self.class_repeats = np.ones(len(split.store.classes))
        self._visits = np.ones(len(split))  # For each image. A fraction is a chance.
        self._tiles_per_visit = np.ones(len(split), np.int64)
        if tile:  # Enough tiles to cover an image, or else one for each of its few objects.
            covering = np.ceil(split.frames[split.images, :2] / tile).prod(axis=1)
            tiles = np.minimum(covering, split.object_counts() + 1)
            self._visits = np.ceil(tiles / TILES_PER_VISIT)
            self._tiles_per_visit = np.minimum(covering, TILES_PER_VISIT).astype(np.int64)
        if balance:
            self.class_repeats = _class_repeats(split)
            self._visits *= [
                self.class_repeats[_classes_in(split, image)].max(initial=1)
                for image in split.images
            ]
        self._length = math.ceil(self._visits.sum() - 1e-6)
        self.steps = math.ceil(self._visits @ self._tiles_per_visit / batch - 1e-6)

    def order(self, rng: Generator) -> Ints:
        """[steps, batch]"""
        rows, shape = np.arange(len(self.split)), (self.steps, self._batch)
        if self.tile or self.balance:  # Evenly spaced draws round each image's visits up or down.
            ends = self._visits.cumsum()
            draws = (np.arange(self._length) + rng.random()) * ends[-1] / self._length
            rows = ends[:-1].searchsorted(draws, side="right")
        rows = rng.permutation(rows)
        images = np.resize(
            self.split.images[rows.repeat(self._tiles_per_visit[rows])], math.prod(shape)
        )
        if self.tile:  # An image's tiles must stay together.
            return images.reshape(shape)
        # Portrait and landscape images go in separate batches, so that they need little padding.
        portrait = self.split.frames[images, 1] > self.split.frames[images, 0]
        return rng.permutation(images[np.argsort(portrait, kind="stable")].reshape(shape))


def _class_repeats(split: Split) -> Floats:
    """LVIS's repeat factors, with the commonest class's frequency as their threshold."""
    images_with = np.zeros(len(split.store.classes))
    for image in split.images:
        images_with[_classes_in(split, image)] += 1
    repeats = np.sqrt(images_with.max(initial=0) / images_with.clip(1)).clip(1, _MOST_REPEATS)
    return np.where(images_with > 0, repeats, 1)


def _classes_in(split: Split, image: int) -> Ints:
    objects = split.store.objects(image, masks=False)
    return objects.labels[~objects.crowd]
