"""A mask in the forms that other formats hold: one ring, or a bitmap the size of its box."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from steadydet.core.geometry.instances import Floats, Ints
from steadydet.core.geometry.masks import Mask, Polygons, Rle

_EDGE_TOLERANCE = 1.0  # Points this far outside the image are simply moved onto its edge.
_POINTS_COMPARED = 64
_STRIP_COLUMNS = 128
_FEW_POINTS = 8  # A ring with no more is never simplified.


def one_ring(mask: Mask, width: int, height: int, tolerance: float = 0) -> Floats | None:
    """Points inside the image whose even-odd fill is the mask. None if it has no pixels.

    An outline that must be traced may stray by `tolerance` pixels, and then has fewer points.
    """
    size = np.array([width, height])
    if isinstance(mask, Polygons):
        ring = _bridged([np.reshape(part, (-1, 2)) for part in mask.rings])
        # Where parts overlap, their joined ring would leave a hole.
        if np.abs(ring - ring.clip(0, size)).max() <= _EDGE_TOLERANCE and (
            len(mask.rings) == 1
            or Polygons([ring.ravel()]).to_rle(height, width) == mask.to_rle(height, width)
        ):
            return ring.clip(0, size)
    rings = trace(mask.to_rle(height, width))
    if tolerance:
        rings = [_simplified(ring, tolerance) for ring in rings]
    return _bridged(rings) if rings else None


def lone_polygon(mask: Mask, width: int, height: int) -> Floats | None:
    """The points of a mask that is a single polygon, for tools that also hold bitmaps."""
    is_lone = isinstance(mask, Polygons) and len(mask.rings) == 1
    return one_ring(mask, width, height) if is_lone else None


def boxed_bitmap(mask: Mask, width: int, height: int) -> tuple[NDArray[np.bool_], int, int]:
    """The mask's pixels inside its extent, and the left and top of that extent."""
    rle = mask.to_rle(height, width)
    left, top, columns, rows = map(int, rle.xywh())
    bitmap = np.empty((rows, columns), bool)
    for first in range(0, columns, _STRIP_COLUMNS):  # Sampling takes 24 bytes for each pixel.
        end = min(first + _STRIP_COLUMNS, columns)
        strip = (left + first, top, left + end, top + rows)
        bitmap[:, first:end] = rle.sample(strip, rows, end - first)
    return bitmap, left, top


def trace(mask: Rle) -> list[Floats]:
    """The rings along the pixels' edges, those of holes too."""
    columns, rows = _level_edges(mask)
    # An edge's two ends are numbered 2n and 2n + 1. Down each line between two columns, the
    # outline joins the first end to the second, the third to the fourth, and so on.
    ends = np.column_stack([(columns[:, None] + (0, 1)).ravel(), rows.repeat(2)])
    order = np.lexsort((ends[:, 1], ends[:, 0]))
    partners = np.empty_like(order)
    partners[order] = order.reshape(-1, 2)[:, ::-1].ravel()
    joined, seen, rings = partners.tolist(), bytearray(len(columns)), []
    for end in range(0, len(ends), 2):
        path = []
        while not seen[end >> 1]:
            seen[end >> 1] = True
            path += [end, end ^ 1]
            end = joined[end ^ 1]
        if path:
            points = ends[path]
            turns = (np.roll(points, 1, 0) != np.roll(points, -1, 0)).all(axis=1)
            rings.append(points[turns].astype(np.float64))
    return rings


def _simplified(ring: Floats, tolerance: float) -> Floats:
    """Douglas and Peucker's method, between the outermost points, so that the extent stays."""
    if len(ring) <= _FEW_POINTS:
        return ring
    kept = np.zeros(len(ring), bool)
    kept[ring.argmin(axis=0)] = kept[ring.argmax(axis=0)] = True
    anchors = np.flatnonzero(kept).tolist()
    stretches = list(zip(anchors, [*anchors[1:], anchors[0] + len(ring)], strict=True))
    while stretches:
        first, last = stretches.pop()
        points = ring.take(np.arange(first, last + 1), axis=0, mode="wrap")
        offsets, chord = points - points[0], points[-1] - points[0]
        along = (offsets @ chord / max(chord @ chord, 1)).clip(0, 1)
        gaps = np.linalg.norm(offsets - along[:, None] * chord, axis=1)
        if gaps.max() > tolerance:
            farthest = first + int(gaps.argmax())
            kept[farthest % len(ring)] = True
            stretches += [(first, farthest), (farthest, last)]
    return ring[kept] if kept.sum() > 3 else ring  # A thin ring would collapse into a line.


def _level_edges(mask: Rle) -> tuple[Ints, Ints]:
    """The column and row of each pixel's top or bottom edge that has the mask on one side."""
    changes = mask.runs().cumsum()
    starts, stops = changes[: len(changes) // 2 * 2].reshape(-1, 2).T
    # A run that goes on into the next column ends at the bottom and starts again at the top.
    lines = np.arange(mask.width + 1) * mask.height
    inside = np.searchsorted(changes, lines, side="right") & 1 == 1
    before = np.searchsorted(changes, lines, side="left") & 1 == 1
    tops, bottoms = np.flatnonzero(inside[:-1]), np.flatnonzero(before[1:])
    places, counts = np.unique(np.concatenate([starts, stops]), return_counts=True)
    columns, rows = np.divmod(places[(counts & 1 == 1) & (places % mask.height > 0)], mask.height)
    return (
        np.concatenate([columns, tops, bottoms]),
        np.concatenate([rows, np.zeros_like(tops), np.full_like(bottoms, mask.height)]),
    )


def _bridged(rings: Sequence[Floats]) -> Floats:
    """Joins rings into one, by lines that are walked both ways and so enclose nothing."""
    if len(rings) == 1:
        return rings[0]
    out, back, entry = [], [], 0
    for ring, following in zip(rings, [*rings[1:], None], strict=True):
        ring = np.roll(ring, -entry, axis=0)
        leave, entry = (0, 0) if following is None else _near_points(ring, following)
        out.append(ring[: leave + 1])
        back += [ring[:1], ring[leave:]]
    return np.concatenate([*out, *back[::-1]])


def _near_points(ours: Floats, theirs: Floats) -> tuple[int, int]:
    steps = [len(ring) // _POINTS_COMPARED + 1 for ring in (ours, theirs)]
    gaps = np.abs(ours[:: steps[0], None] - theirs[:: steps[1]]).sum(axis=2)
    row, column = divmod(int(gaps.argmin()), gaps.shape[1])
    return row * steps[0], column * steps[1]
