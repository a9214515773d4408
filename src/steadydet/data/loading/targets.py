"""A sample's labels, and how they follow its pixels through a warp, a paste and a rotation."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadydet.core.geometry.instances import Flags, Floats, Objects, to_xyxy
from steadydet.core.geometry.masks import Mask
from steadydet.data.box_check import MIN_VISIBLE_SHARE
from steadydet.data.pixels.warp import Warp

MASK_GRID = 56  # Twice the mask head's 28, so that a loose proposal still gets a sharp target.
MIN_SIDE = 0.01  # In output pixels; a thinner box has no finite regression target.
_STEPS = (np.arange(MASK_GRID) + 0.5) / MASK_GRID
_CELLS = np.stack(np.meshgrid(_STEPS, _STEPS), axis=-1)  # Each cell's x and y, as shares of a box.
_WHOLE_BOX = np.ones((MASK_GRID, MASK_GRID), bool)
_ELLIPSE = np.square(_CELLS - 0.5).sum(axis=-1) <= 0.25


class Targets(NamedTuple):
    """A sample's labels, in the sample's pixels. Each mask is a grid laid over its box."""

    xyxy: NDArray[np.float32]
    labels: NDArray[np.int64]
    masks: NDArray[np.bool_]  # [objects, grid, grid]; the grid is 0 when masks are not asked for.
    has_mask: NDArray[np.bool_]
    ignored_xyxy: NDArray[np.float32]  # Crowds, and objects that the crop mostly removed.

    def shape(self, row: int, otherwise: Flags = _WHOLE_BOX) -> Flags:
        """The object's mask, or `otherwise` if it has none."""
        return self.masks[row] if self.has_mask[row] and self.masks[row].any() else otherwise

    def ignoring(self, hidden: Flags) -> "Targets":
        """The `hidden` objects become regions that are neither object nor background."""
        ignored = np.concatenate([self.ignored_xyxy, self.xyxy[hidden]])
        kept = ~hidden
        return Targets(
            self.xyxy[kept], self.labels[kept], self.masks[kept], self.has_mask[kept], ignored
        )


def joined(parts: Iterable[Targets]) -> Targets:
    return Targets(*map(np.concatenate, zip(*parts, strict=True)))


def occluded(targets: Targets, covered: Flags) -> Targets:
    """What is left to see beside the `covered` pixels. `targets` is changed in place."""
    hidden, last = np.zeros(len(targets.xyxy), bool), np.subtract(covered.shape[::-1], 1)
    for row, box in enumerate(targets.xyxy):
        xs, ys = np.minimum(box[:2] + _STEPS[:, None] * (box[2:] - box[:2]), last).astype(int).T
        shape = targets.shape(row)
        visible = shape & ~covered[ys[:, None], xs]
        hidden[row] = visible.sum() < MIN_VISIBLE_SHARE * shape.sum()
        if not hidden[row] and visible.sum() < shape.sum():
            tight = _around(visible, box)
            if shape is not _WHOLE_BOX:
                targets.masks[row] = _cells_at(visible, box, _centres(tight))
            targets.xyxy[row] = tight
    return targets.ignoring(hidden)


def rotated(targets: Targets, degrees: float, size: tuple[int, int]) -> Targets:
    """Turn anticlockwise about the sample's centre. `targets` is changed in place.

    An object with no mask is taken for an ellipse, since its box's corners would inflate it.
    """
    cos, sin = (part(math.radians(degrees)) for part in (math.cos, math.sin))
    turn, middle = np.array([[cos, -sin], [sin, cos]]), np.divide(size, 2)
    hidden, limits = np.zeros(len(targets.xyxy), bool), np.tile(size, 2)
    for row, box in enumerate(targets.xyxy.astype(np.float64)):
        shape = targets.shape(row, _ELLIPSE)
        points = (_centres(box)[shape] - middle) @ turn + middle
        inside = ((points > 0) & (points < size)).all(axis=1)
        hidden[row] = inside.mean() < MIN_VISIBLE_SHARE
        points = points if hidden[row] else points[inside]
        half_cell = (box[2:] - box[:2]) / (2 * MASK_GRID) @ np.abs(turn)
        turned = np.concatenate([points.min(axis=0) - half_cell, points.max(axis=0) + half_cell])
        targets.xyxy[row] = turned = turned.clip(0, limits)
        if shape is not _ELLIPSE:
            sources = (_centres(turned) - middle) @ turn.T + middle
            targets.masks[row] = _cells_at(shape, box, sources)
    corners = (targets.ignored_xyxy[:, [[0, 1], [0, 3], [2, 1], [2, 3]]] - middle) @ turn + middle
    hulls = np.hstack([corners.min(axis=1), corners.max(axis=1)]).clip(0, limits)
    return targets._replace(ignored_xyxy=hulls.astype(np.float32)).ignoring(hidden)


def warp_objects(objects: Objects, warp: Warp, grid: int, corner: tuple[int, int]) -> Targets:
    whole = to_xyxy(objects.xywh)
    boxes = warp.clip(whole)
    masks = np.zeros((len(objects), grid, grid), bool)
    present = _has_size(boxes, warp)
    cropped = (np.abs(boxes - whole).max(axis=1) > 1).tolist()
    for row in np.flatnonzero(present & ~objects.crowd).tolist():
        if (mask := objects.masks[row]) is not None:
            boxes[row], masks[row] = _mask_in_box(mask, boxes[row], grid, tighten=cropped[row])
    present &= _has_size(boxes, warp)
    hidden = _area(boxes) < MIN_VISIBLE_SHARE * _area(whole)
    if warp.by_centre:
        centres = (whole[:, :2] + whole[:, 2:]) / 2
        centred = ((warp.window[:2] < centres) & (centres < warp.window[2:])).all(axis=1)
        present &= centred | objects.crowd
        hidden[:] = False
    ignored = present & (objects.crowd | hidden)
    kept = present & ~ignored
    moved = (warp.boxes(boxes) + np.tile(corner, 2)).astype(np.float32)
    masks = masks.transpose(0, 2, 1) if warp.transposed else masks
    flipped = masks[kept, :: -1 if warp.flip_y else 1, :: -1 if warp.flip_x else 1]
    has_mask = np.array([mask is not None for mask in objects.masks], bool)
    return Targets(
        moved[kept], objects.labels[kept], flipped.copy(), has_mask[kept], moved[ignored]
    )


def _mask_in_box(
    mask: Mask, box: Floats, grid: int, *, tighten: bool
) -> tuple[Floats, NDArray[np.bool_]]:
    cells = mask.sample(tuple(box.tolist()), grid, grid)
    if not tighten:
        return box, cells
    # After a crop the shape may fill only a corner of its clipped box, so shrink the box to it.
    if not cells.any():
        return np.zeros(4), cells
    return _mask_in_box(mask, _around(cells, box), grid, tighten=False)


def _around(cells: Flags, box: Floats) -> Floats:
    """The smallest box around the set `cells` of a grid over `box`."""
    rows, columns = np.flatnonzero(cells.any(axis=1)), np.flatnonzero(cells.any(axis=0))
    edges = np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1]) / len(cells)
    return np.tile(box[:2], 2) + edges * np.tile(box[2:] - box[:2], 2)


def _centres(box: Floats) -> Floats:
    return box[:2] + _CELLS * (box[2:] - box[:2])


def _cells_at(cells: Flags, box: Floats, points: Floats) -> Flags:
    """A grid over `box`, read at `points`. It is False outside the box."""
    places = np.floor((points - box[:2]) / (box[2:] - box[:2]) * len(cells)).astype(int)
    inside = places.clip(0, len(cells) - 1)
    return cells[inside[..., 1], inside[..., 0]] & (inside == places).all(axis=-1)


def _has_size(xyxy: Floats, warp: Warp) -> NDArray[np.bool_]:
    return ((xyxy[:, 2:] - xyxy[:, :2]) * warp.scale).min(axis=1) > MIN_SIDE


def _area(xyxy: Floats) -> Floats:
    return (xyxy[:, 2:] - xyxy[:, :2]).prod(axis=1)
