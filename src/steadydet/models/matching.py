"""Assign anchors or proposals to objects, and sample them, with no objects x anchors matrix."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torchvision.ops import box_area

BACKGROUND, IGNORED = -1, -2
_PAIRS_AT_ONCE = {"cpu": 1 << 19}  # Small enough to stay in the cache.
_PAIRS_ON_ACCELERATORS = 1 << 22
_INSIDE_CROWD = 0.5


def match(
    objects: Tensor, candidates: Tensor, high: float, low: float, *, keep_best: bool
) -> Tensor:
    """For each candidate its object's row, BACKGROUND or IGNORED, as torchvision's Matcher.

    With `keep_best`, each object's closest candidates are positive whatever their IoU. Unlike
    in torchvision, an object that overlaps nothing makes nothing positive.
    """
    best_iou = candidates.new_zeros(len(candidates))
    best_row = torch.zeros_like(best_iou, dtype=torch.int64)
    closest = torch.zeros_like(best_iou, dtype=torch.bool)
    areas = box_area(candidates)
    for start, chunk, overlap in _overlaps(objects, candidates):
        iou = overlap.div_((box_area(chunk)[:, None] + areas).sub_(overlap))
        chunk_iou, chunk_row = iou.max(dim=0)
        better = chunk_iou > best_iou
        best_iou = torch.where(better, chunk_iou, best_iou)
        best_row = torch.where(better, chunk_row + start, best_row)
        if keep_best:
            top = iou.amax(dim=1, keepdim=True)
            closest |= (iou == top.masked_fill(top == 0, -1)).any(dim=0)
    negative = torch.where(best_iou < low, BACKGROUND, IGNORED)
    return torch.where((best_iou >= high) | closest, best_row, negative)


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


def _overlaps(boxes: Tensor, candidates: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Chunks of `boxes`: the first row, the boxes, and their intersections with all candidates."""
    if not len(boxes):
        return
    x0, y0, x1, y1 = candidates.T.contiguous()
    pairs = _PAIRS_AT_ONCE.get(candidates.device.type, _PAIRS_ON_ACCELERATORS)
    step = max(pairs // max(len(candidates), 1), 1)
    for start in range(0, len(boxes), step):
        chunk = boxes[start : start + step]
        left, top, right, bottom = chunk.T[:, :, None]
        width = torch.minimum(x1, right).sub_(torch.maximum(x0, left)).clamp_(min=0)
        height = torch.minimum(y1, bottom).sub_(torch.maximum(y0, top)).clamp_(min=0)
        yield start, chunk, width.mul_(height)
