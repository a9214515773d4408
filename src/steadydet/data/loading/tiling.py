"""Where `train --tile` cuts its tiles, and how many objects one can hold."""

import numpy as np
from numpy.random import Generator

from steadydet.core.geometry.instances import Floats, to_xyxy
from steadydet.core.geometry.tiles import OVERLAP
from steadydet.data.dataset import Split

TILES_PER_VISIT = 4  # Consecutive tiles of one image, which is decoded once for them all.
_OVERVIEW_CHANCE = 0.1
_CELLS_PER_TILE, _MOST_CELLS = 8, 512  # Along a side, when counting a tile's objects.
Pair = tuple[int, int]


def draw_tile(
    size: Pair, tile: int, xyxy: Floats, weights: Floats, background: float, rng: Generator
) -> tuple[Pair, Pair]:
    """A tile's corner and size. `weights` are the objects' relative chances to be in it."""
    if _needs_overview(xyxy[weights > 0], tile) and rng.random() < _OVERVIEW_CHANCE:
        return (0, 0), size
    sides = np.minimum(size, tile)
    lowest, highest = np.zeros(2), size - sides
    if weights.any() and rng.random() >= background:
        box = xyxy[rng.choice(len(xyxy), p=weights / weights.sum())]
        # Between these corners the tile holds the whole object, or lies inside a larger one.
        lowest, highest = np.sort([box[:2], box[2:] - sides], axis=0).clip(0, highest)
    x, y = rng.uniform(lowest, highest).round().astype(int).tolist()
    return (x, y), (int(sides[0]), int(sides[1]))


def most_in_a_tile(split: Split, tile: int | None) -> int:
    """A close upper bound on the objects that a tile touches. With no tile, an image's most."""
    counts, most = split.object_counts(), 0
    if not tile:
        return int(counts.max())
    for row in np.argsort(-counts):
        if counts[row] <= most:
            break
        image = int(split.images[row])
        objects, size = split.store.objects(image, masks=False), split.size(image)
        most = max(most, _densest(xyxy := to_xyxy(objects.xywh), size, tile))
        if _needs_overview(xyxy[~objects.crowd], tile):
            is_shown = objects.xywh[:, 2:].max(axis=1) >= smallest_in_overview(size)
            most = max(most, int(is_shown.sum()))
    return most


def smallest_in_overview(size: Pair) -> float:
    """In a view of the whole image, shorter objects are a few pixels long, and are ignored."""
    return max(size) / 64


def _needs_overview(xyxy: Floats, tile: int) -> bool:
    """Prediction also looks at the whole image, for objects that nearly fill a tile."""
    return bool((xyxy[:, 2:] - xyxy[:, :2] > (1 - OVERLAP) * tile).any())


def _densest(xyxy: Floats, size: Pair, tile: int) -> int:
    """Each object adds 1 to the rectangle of corners from which a tile touches it."""
    cell = max(tile / _CELLS_PER_TILE, max(size) / _MOST_CELLS)
    corners = (xyxy - (tile, tile, 0, 0)).clip(0, np.tile(size, 2))
    x0, y0, x1, y1 = ((corners // cell).astype(int) + np.array([0, 0, 1, 1])).T
    changes = np.zeros((y1.max() + 1, x1.max() + 1), np.int64)
    for ys, xs, change in ((y0, x0, 1), (y0, x1, -1), (y1, x0, -1), (y1, x1, 1)):
        np.add.at(changes, (ys, xs), change)
    return int(changes.cumsum(axis=0).cumsum(axis=1).max())
