"""Assign anchors or proposals to objects, and sample them, with no objects x anchors matrix."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_area

BACKGROUND, IGNORED = -1, -2
_PAIRS_AT_ONCE = {"cpu": 1 << 19}  # Small enough to stay in the cache.
_PAIRS_ON_ACCELERATORS = 1 << 22
_PLAIN_PASSES_ON_ACCELERATORS = 32  # Finding the candidates near a group waits for the device.
_GROUP_OBJECTS = 16
_INSIDE_CROWD = 0.5


class _Best(NamedTuple):
    """For each candidate: its best IoU, that object, and whether it is some object's closest."""

    iou: Tensor
    row: Tensor
    wanted: Tensor

    @classmethod
    def of_nothing(cls, candidates: Tensor) -> "_Best":
        iou = candidates.new_zeros(len(candidates))
        return cls(iou, iou.long(), iou.bool())


def match(
    objects: Tensor, candidates: Tensor, high: float, low: float, *, keep_best: bool
) -> Tensor:
    """For each candidate its object's row, BACKGROUND or IGNORED, as torchvision's Matcher.

    With `keep_best`, each object's closest candidates are positive whatever their IoU. Unlike
    in torchvision, an object that overlaps nothing makes nothing positive.
    """
    passes = len(objects) * len(candidates) / _pairs_at_once(candidates)
    is_sparse = passes > (1 if candidates.is_cpu else _PLAIN_PASSES_ON_ACCELERATORS)
    best = (_closest_nearby if is_sparse else _closest)(objects, candidates, keep_best)
    negative = torch.where(best.iou < low, BACKGROUND, IGNORED)
    return torch.where((best.iou >= high) | best.wanted, best.row, negative)


def ignore_crowds(matches: Tensor, candidates: Tensor, crowds: Tensor) -> Tensor:
    """What lies mostly inside a crowd is not known to be background."""
    for _, _, overlap in _overlaps(crowds, candidates):
        inside = overlap.amax(dim=0) > _INSIDE_CROWD * box_area(candidates)
        matches = matches.masked_fill(inside & (matches == BACKGROUND), IGNORED)
    return matches


def sample(matches: Tensor, keys: Tensor, count: int, positives: int) -> tuple[Tensor, Tensor]:
    """Up to `count` rows, positives first and at most `positives` of them, and their matches.

    The highest random `keys` win. The shapes never depend on the data: where candidates run out,
    the rest are IGNORED.
    """
    count = min(count, len(matches))
    positive_keys = torch.where(matches >= 0, keys, -1)
    chosen_keys, chosen = positive_keys.topk(min(positives, count))
    priority = torch.where(matches == BACKGROUND, keys, -1)
    priority[chosen] = torch.where(chosen_keys >= 0, chosen_keys + 2, priority[chosen])
    top, rows = priority.topk(count)
    return rows, torch.where(top >= 0, matches[rows], IGNORED)


def _closest_nearby(objects: Tensor, candidates: Tensor, keep_best: bool) -> _Best:
    """`_closest`, without the pairs that lie far apart."""
    best = _Best.of_nothing(candidates)
    for rows, near in _neighbourhoods(objects, candidates):
        found = _closest(objects[rows], candidates[near], keep_best)
        iou, row, found_row = best.iou[near], best.row[near], rows[found.row]
        better = (found.iou > iou) | ((found.iou == iou) & (found_row < row))
        best.iou[near] = torch.where(better, found.iou, iou)
        best.row[near] = torch.where(better, found_row, row)
        best.wanted[near] |= found.wanted
    return best


def _neighbourhoods(objects: Tensor, candidates: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Groups of objects that lie close together, and the only candidates that they can overlap."""
    x0, y0, x1, y1 = candidates.T.contiguous()
    groups_across = math.ceil(math.sqrt(len(objects) / _GROUP_OBJECTS))
    for band in objects[:, 1].argsort().split(groups_across * _GROUP_OBJECTS):
        for group in band[objects[band, 0].argsort()].split(_GROUP_OBJECTS):
            (left, top), (right, bottom) = objects[group, :2].amin(0), objects[group, 2:].amax(0)
            near = (x1 > left) & (x0 < right) & (y1 > top) & (y0 < bottom)
            yield group.sort().values, near.nonzero()[:, 0]


def _closest(objects: Tensor, candidates: Tensor, keep_best: bool) -> _Best:
    """Of objects with equal IoU, the first wins."""
    best_iou, best_row, wanted = _Best.of_nothing(candidates)
    areas = box_area(candidates)
    for start, chunk, overlap in _overlaps(objects, candidates):
        iou = overlap.div_((box_area(chunk)[:, None] + areas).sub_(overlap))
        chunk_iou, chunk_row = iou.max(dim=0)
        better = chunk_iou > best_iou
        best_iou = torch.where(better, chunk_iou, best_iou)
        best_row = torch.where(better, chunk_row + start, best_row)
        if keep_best:
            top = iou.amax(dim=1, keepdim=True)
            wanted |= (iou == top.masked_fill(top == 0, -1)).any(dim=0)
    return _Best(best_iou, best_row, wanted)


def chunks(boxes: Tensor, candidates: Tensor) -> Iterator[tuple[int, Tensor]]:
    """As many boxes as may meet all the candidates at once, with the first one's row."""
    step = max(_pairs_at_once(candidates) // len(candidates), 1)
    return ((start, boxes[start : start + step]) for start in range(0, len(boxes), step))


def _pairs_at_once(candidates: Tensor) -> int:
    return _PAIRS_AT_ONCE.get(candidates.device.type, _PAIRS_ON_ACCELERATORS)


def _overlaps(boxes: Tensor, candidates: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Chunks of `boxes`: the first row, the boxes, and their intersections with all candidates."""
    if not (len(boxes) and len(candidates)):
        return
    x0, y0, x1, y1 = candidates.T.contiguous()
    for start, chunk in chunks(boxes, candidates):
        left, top, right, bottom = chunk.T[:, :, None]
        width = torch.minimum(x1, right).sub_(torch.maximum(x0, left)).clamp_(min=0)
        height = torch.minimum(y1, bottom).sub_(torch.maximum(y0, top)).clamp_(min=0)
        yield start, chunk, width.mul_(height)
