"""A mask as one ring, which is all that YOLO holds. Nothing here makes a bitmap."""

from collections.abc import Sequence

import numpy as np

from steadydet.core.geometry.instances import Floats, Ints
from steadydet.core.geometry.masks import Mask, Polygons, Rle

_EDGE_TOLERANCE = 1.0  # Points this far outside the image are simply moved onto its edge.
_POINTS_COMPARED = 64


def one_ring(mask: Mask, width: int, height: int) -> Floats | None:
    """Points inside the image whose even-odd fill is the mask. None if it has no pixels."""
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
    return _bridged(rings) if rings else None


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
