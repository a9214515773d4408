"""Cut an image into overlapping tiles, and join their detections into one set of objects.

Two detections from two tiles are one object if they agree on the strip that both tiles show.
Where one tile shows the whole object, its detection stands. Otherwise the pieces are stitched.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadydet.core.geometry.instances import Flags, Floats, Ints
from steadydet.core.geometry.paste import THRESHOLD, SoftDetections

OVERLAP = 0.25  # The least overlap of two tiles, as a share of a tile's side.
_EDGE = 0.03  # A box within this share of a tile's side from a seam may continue beyond it.
_SAME_BOX, _SAME_MASK = 0.5, 0.3  # The IoUs above which two detections are one object.
_SAME_PIECE = 0.1  # The IoU for cut boxes is low: a slanted object's pieces barely overlap.
_WEAKEST_PIECE = 0.3  # A piece under this share of the best piece's score is left out.
_INSIDE = 0.7  # A cut piece with this share of its box inside a better object is dropped.
_COMPARED_CELLS = 24
_MOST_CELLS = 512  # Along each side of a stitched mask.


class _View(NamedTuple):
    """The detections of one tile or of the overview, in the whole image's pixels."""

    window: Floats
    xyxy: Floats
    labels: Ints
    scores: Floats
    grids: NDArray[np.float16] | None
    cut: Flags  # The boxes that reach a seam between tiles.


class _Piece(NamedTuple):
    view: _View
    row: int

    @property
    def box(self) -> Floats:
        return self.view.xyxy[self.row]

    @property
    def score(self) -> float:
        return float(self.view.scores[self.row])

    @property
    def grid(self) -> NDArray[np.float16]:
        assert self.view.grids is not None
        return self.view.grids[self.row]

    def probabilities(self, box: Floats, cells: int) -> Floats:
        """This piece's soft mask, resampled on a grid over another box."""
        grid = self.grid.astype(np.float64)
        across, down = (_stretch(self.box[n::2], len(grid), box[n::2], cells) for n in (0, 1))
        return down @ grid @ across.T


class Tiling:
    """Call `add` for each of `windows`, in order. Objects under `min_score` are dropped."""

    def __init__(self, size: tuple[int, int], tile: int, min_score: float = 0.0) -> None:
        self._size, self._tile, self._min_score = size, tile, min_score
        self._edge = max(_EDGE * tile, 1.0)
        self._spans = columns, rows = [_spans(length, tile) for length in size]
        self.windows = [(x0, y0, x1, y1) for (y0, y1), (x0, x1) in product(rows, columns)]
        self._views: list[_View] = []
        self._overview: _View | None = None
        self._pasting = True, False  # The detections' `whole_pixels` and `on_corners`.

    def add(self, detections: SoftDetections) -> None:
        """`detections` are in the tile's pixels."""
        window = np.array(self.windows[len(self._views)], np.float64)
        xyxy = detections.xyxy.astype(np.float64) + np.tile(window[:2], 2)
        cut = self._passes_seams(xyxy, window)
        # A cut piece that lies well inside a neighbouring tile is dropped: that tile sees more.
        sliver = np.zeros(len(xyxy), bool)
        for axis, index in enumerate(divmod(len(self._views), len(self._spans[0]))[::-1]):
            spans, clear = self._spans[axis], 3 * self._edge
            if index:
                sliver |= cut[:, axis] & (xyxy[:, axis + 2] < spans[index - 1][1] - clear)
            if index + 1 < len(spans):
                sliver |= cut[:, axis + 2] & (xyxy[:, axis] > spans[index + 1][0] + clear)
        is_cut = np.asarray(cut.any(axis=1))
        self._views.append(self._view(window, detections, xyxy, is_cut, ~sliver))

    def add_overview(self, detections: SoftDetections) -> None:
        """Add detections made on the whole image. Only objects too large for a tile are kept."""
        xyxy, window = detections.xyxy.astype(np.float64), np.array([0.0, 0.0, *self._size])
        large = (xyxy[:, 2:] - xyxy[:, :2]).max(axis=1) > self._tile * (1 - OVERLAP)
        self._overview = self._view(window, detections, xyxy, np.zeros(len(xyxy), bool), large)

    def merged(self) -> SoftDetections:
        """The image's objects, highest score first."""
        views = self._views + ([self._overview] if self._overview else [])
        objects = [self._as_one_object(pieces) for pieces in self._groups(views)]
        objects = sorted((o for o in objects if o.score >= self._min_score), key=lambda o: -o.score)
        objects = self._without_repeats(objects)
        grids = None
        if views[0].grids is not None:
            grids = np.fromiter((o.grid for o in objects), object, len(objects))
        return SoftDetections(
            self._size,
            np.array([o.box for o in objects], np.float32).reshape(-1, 4),
            np.array([view.labels[row] for view, row in objects], np.int64),
            np.array([o.score for o in objects], np.float64),
            grids,
            *self._pasting,
        )

    def _view(
        self, window: Floats, detections: SoftDetections, xyxy: Floats, cut: Flags, kept: Flags
    ) -> _View:
        self._pasting = detections.whole_pixels, detections.on_corners
        kept = kept & (detections.scores >= _WEAKEST_PIECE * self._min_score)
        grids = None if detections.grids is None else detections.grids[kept].astype(np.float16)
        labels, scores = detections.labels[kept], detections.scores[kept]
        return _View(window, xyxy[kept], labels, scores, grids, cut[kept])

    def _passes_seams(self, xyxy: Floats, window: Floats) -> Flags:
        """Whether each side of each box reaches a seam. The image's border is not a seam."""
        is_seam = window != (0, 0, *self._size)
        return is_seam & ((xyxy - window) * (1, 1, -1, -1) < self._edge)

    def _groups(self, views: list[_View]) -> Iterator[list[_Piece]]:
        """Group pieces by object, most confident pairs first. A group has one piece per view."""
        windows = np.array([view.window for view in views])
        filled = np.array([len(view.scores) > 0 for view in views])
        pairs = []
        for a in np.flatnonzero(filled).tolist():
            shared = _intersection(windows[a + 1 :], windows[a])
            for b in (a + 1 + np.flatnonzero((_area(shared) > 0) & filled[a + 1 :])).tolist():
                for agreement, i, j in _agreeing_pairs(views[a], views[b], shared[b - a - 1]):
                    confidence = agreement * views[a].scores[i] * views[b].scores[j]
                    pairs.append((-confidence, (a, i), (b, j)))
        joined: dict[tuple[int, int], dict[int, int]] = {}  # A group maps its views to their rows.
        for _, *ends in sorted(pairs):
            one, other = (joined.setdefault(end, {end[0]: end[1]}) for end in ends)
            if one.keys().isdisjoint(other):
                one.update(other)
                joined.update(dict.fromkeys(other.items(), one))
        for index, view in enumerate(views):
            for row in range(len(view.scores)):
                group = joined.get((index, row), {index: row})
                if index == min(group):
                    yield [_Piece(views[member], group[member]) for member in sorted(group)]

    def _as_one_object(self, pieces: list[_Piece]) -> _Piece:
        best = max(pieces, key=lambda piece: piece.score)
        pieces = [piece for piece in pieces if piece.score >= _WEAKEST_PIECE * best.score]
        tiled = [piece for piece in pieces if piece.view is not self._overview]
        if len(pieces) == 1:
            return best
        boxes = np.array([piece.box for piece in tiled])
        box = np.hstack([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])
        if whole := [p for p in tiled if not self._passes_seams(box, p.view.window).any()]:
            return max(whole, key=lambda piece: piece.score)
        if best.view is self._overview:
            return best
        grids = best.view.grids
        if grids is not None:
            growth = (box[2:] - box[:2]) / (boxes[:, 2:] - boxes[:, :2]).max(axis=0).clip(1)
            cells = min(math.ceil(2 * len(best.grid) * max(growth.max(), 1)), _MOST_CELLS)
            probabilities = reduce(np.maximum, (piece.probabilities(box, cells) for piece in tiled))
            grids = probabilities[None].astype(np.float16)
        labels, scores = best.view.labels[[best.row]], best.view.scores[[best.row]]
        stitched = _View(box, box[None], labels, scores, grids, np.zeros(1, bool))
        return _Piece(stitched, 0)

    def _without_repeats(self, objects: list[_Piece]) -> list[_Piece]:
        """Drop each object that repeats a better one from another view, or is a piece of it."""
        kept: list[_Piece] = []
        spacing = max(self._tile / 4, max(self._size) / 64)
        nearby: dict[tuple[int, int, int], list[_Piece]] = defaultdict(list)
        for piece in objects:
            (view, row), box = piece, piece.box
            x0, y0, x1, y1 = (box // spacing).astype(int).tolist()
            cells = list(product([int(view.labels[row])], range(x0, x1 + 1), range(y0, y1 + 1)))
            middle = (cells[0][0], (x0 + x1) // 2, (y0 + y1) // 2)
            if rivals := [other.box for other in nearby[middle] if other.view is not view]:
                others = np.array(rivals)
                common = _area(_intersection(others, box))
                repeats = common > _SAME_BOX * (_area(others) + _area(box) - common)
                if repeats.any() or (view.cut[row] and common.max() > _INSIDE * _area(box)):
                    continue
            kept.append(piece)
            for cell in cells:
                nearby[cell].append(piece)
        return kept


def _spans(length: int, tile: int) -> list[tuple[int, int]]:
    """The tiles' starts and ends along one axis, evenly spread so that all have the same size."""
    if length <= tile:
        return [(0, length)]
    gaps = math.ceil((length - tile) / math.floor(tile * (1 - OVERLAP)))
    starts = (gap * (length - tile) // gaps for gap in range(gaps + 1))
    return [(start, start + tile) for start in starts]


def _agreeing_pairs(a: _View, b: _View, shared: Floats) -> Iterator[tuple[float, int, int]]:
    """The IoU and the two rows of each pair of detections that agree inside the box `shared`."""
    a_boxes, b_boxes = _intersection(a.xyxy, shared), _intersection(b.xyxy, shared)
    rows, columns = np.flatnonzero(_area(a_boxes)), np.flatnonzero(_area(b_boxes))
    for i in rows.tolist():
        same_class = columns[b.labels[columns] == a.labels[i]]
        common = _area(_intersection(b_boxes[same_class], a_boxes[i]))
        ious = common / (_area(b_boxes[same_class]) + _area(a_boxes[i]) - common)
        for j, iou in zip(same_class[ious > 0].tolist(), ious[ious > 0].tolist(), strict=True):
            are_pieces = a.cut[i] and b.cut[j]
            if iou > _SAME_BOX or (are_pieces and a.grids is None and iou > _SAME_PIECE):
                yield iou, i, j
            elif (a.cut[i] or b.cut[j]) and a.grids is not None:
                around = np.hstack(
                    [np.minimum(a_boxes[i], b_boxes[j])[:2], np.maximum(a_boxes[i], b_boxes[j])[2:]]
                )
                one, other = (
                    piece.probabilities(around, _COMPARED_CELLS) > THRESHOLD
                    for piece in (_Piece(a, i), _Piece(b, j))
                )
                overlap = (one & other).sum() / max((one | other).sum(), 1)
                if overlap > (_SAME_MASK if are_pieces else _SAME_BOX):
                    yield overlap, i, j


def _stretch(source: Floats, cells: int, target: Floats, count: int) -> Floats:
    """[count, cells] weights that read one span's grid at the cell centres of another span."""
    centres = target[0] + (np.arange(count) + 0.5) * (target[1] - target[0]) / count
    places = (centres - source[0]) / max(source[1] - source[0], 1e-6) * cells - 0.5
    return np.maximum(1 - np.abs(places[:, None] - np.arange(cells)), 0)


def _intersection(xyxy: Floats, window: Floats) -> Floats:
    return xyxy.clip(np.tile(window[:2], 2), np.tile(window[2:], 2))


def _area(xyxy: Floats) -> Floats:
    return (xyxy[..., 2] - xyxy[..., 0]) * (xyxy[..., 3] - xyxy[..., 1])
