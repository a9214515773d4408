"""Assign a micro-batch's anchors or proposals to its objects, with no objects x anchors matrix.

Candidates are [images, count, 4], or [count, 4] where all images share them.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from steadydet.models.boxes import PaddedBoxes, area, take_rows
from steadydet.models.scratch import items_at_once

BACKGROUND, IGNORED = -1, -2
_BYTES_PER_PAIR = 16
_GROUP_OBJECTS = 16
_INSIDE_CROWD = 0.5


class Chunk(NamedTuple):
    images: slice
    first_row: int
    xyxy: Tensor  # [those images, objects, 4]


class _Best(NamedTuple):
    """For each candidate: its best IoU, that object, and whether it is some object's closest."""

    iou: Tensor
    row: Tensor
    wanted: Tensor

    @classmethod
    def of_nothing(cls, images: int, candidates: Tensor) -> "_Best":
        iou = candidates.new_zeros((images, candidates.shape[-2]))
        return cls(iou, iou.long(), iou.bool())


def match(
    objects: PaddedBoxes, candidates: Tensor, high: float, low: float, *, keep_best: bool
) -> Tensor:
    """For each candidate its object's row, BACKGROUND or IGNORED, as torchvision's Matcher.

    With `keep_best`, each object's closest candidates are positive whatever their IoU. Unlike
    in torchvision, an object that overlaps nothing makes nothing positive.
    """
    # Skipping distant pairs saves a CPU most of its work. A GPU would wait to learn which they are.
    skips_distant = candidates.is_cpu and max(objects.counts) > _objects_at_once(1, candidates)
    best = (_closest_nearby if skips_distant else _closest)(objects, candidates, keep_best)
    negative = torch.where(best.iou < low, BACKGROUND, IGNORED)
    return torch.where((best.iou >= high) | best.wanted, best.row, negative)


def force_matches(matches: Tensor, objects: PaddedBoxes, candidates: Tensor) -> Tensor:
    """TensorFlow's rule: each object takes its first closest candidate, even from another.

    Of objects that want the same one, the first gets it. One that overlaps nothing takes none.
    """
    count, rows = matches.shape[1], objects.xyxy.shape[1]
    wanted = matches.new_full((len(matches), rows), count)  # That column is thrown away.
    areas = area(candidates).expand_as(matches)
    for (images, first_row, xyxy), overlap in _overlaps(objects, candidates):
        iou = overlap.div_((area(xyxy)[:, :, None] + areas[images, None]).sub_(overlap))
        best, place = iou.max(dim=2)
        wanted[images, first_row : first_row + xyxy.shape[1]] = place.where(best > 0, count)
    numbers = torch.arange(rows, device=matches.device).expand_as(wanted)
    owners = matches.new_full((len(matches), count + 1), rows)
    owners = owners.scatter_reduce_(1, wanted, numbers, "amin")[:, :count]
    return torch.where(owners < rows, owners, matches)


def ignore_crowds(matches: Tensor, candidates: Tensor, crowds: PaddedBoxes) -> Tensor:
    """Marks background candidates that lie mostly inside a crowd as IGNORED."""
    if not any(crowds.counts):
        return matches
    least, inside = _INSIDE_CROWD * area(candidates), torch.zeros_like(matches, dtype=torch.bool)
    for (images, _, _), overlap in _overlaps(crowds, candidates):
        inside[images].logical_or_(overlap.amax(dim=1) > least.expand_as(matches)[images])
    return matches.masked_fill(inside & (matches == BACKGROUND), IGNORED)


def of_matches(column: Tensor, matches: Tensor) -> Tensor:
    """Gives each candidate the value of its matched object. Negatives get an arbitrary value."""
    return column.gather(1, matches.clamp(min=0))


def matched_boxes(objects: PaddedBoxes, matches: Tensor, candidates: Tensor) -> Tensor:
    """Each positive's matched box. Other candidates get their own box, so targets stay finite."""
    matched = take_rows(objects.xyxy, matches.clamp(min=0))
    return torch.where(matches[..., None] >= 0, matched, candidates)


def chunks(boxes: PaddedBoxes, candidates: Tensor) -> Iterator[Chunk]:
    """As many boxes of each image as may meet all its candidates at once.

    Images at either end that have run out of boxes are left out. So if the images are in order
    of their counts, a crowded one adds no work for the others.
    """
    step = _objects_at_once(len(boxes.counts), candidates)
    for first in range(0, max(boxes.counts), step):
        remaining = [image for image, count in enumerate(boxes.counts) if count > first]
        images = slice(remaining[0], remaining[-1] + 1)
        yield Chunk(images, first, boxes.xyxy[images, first : first + step])


def _objects_at_once(images: int, candidates: Tensor) -> int:
    return items_at_once(images * candidates.shape[-2] * _BYTES_PER_PAIR, images, candidates)


def _closest(objects: PaddedBoxes, candidates: Tensor, keep_best: bool) -> _Best:
    """Of objects with equal IoU, the first wins. The padding has no area, so it never does."""
    best = _Best.of_nothing(len(objects.counts), candidates)
    areas = area(candidates).expand_as(best.iou)
    for (images, first_row, xyxy), overlap in _overlaps(objects, candidates):
        iou = overlap.div_((area(xyxy)[:, :, None] + areas[images, None]).sub_(overlap))
        chunk_iou, chunk_row = iou.max(dim=1)
        best_iou, best_row = best.iou[images], best.row[images]
        better = chunk_iou > best_iou
        torch.where(better, chunk_iou, best_iou, out=best_iou)
        torch.where(better, chunk_row + first_row, best_row, out=best_row)
        if keep_best:
            top = iou.amax(dim=2, keepdim=True)
            best.wanted[images].logical_or_((iou == top.masked_fill(top == 0, -1)).any(dim=1))
    return best


def _overlaps(boxes: PaddedBoxes, candidates: Tensor) -> Iterator[tuple[Chunk, Tensor]]:
    """Chunks of `boxes`, each with its intersections: [images, boxes, candidates]."""
    edges = candidates.movedim(-1, 0).contiguous().view(4, -1, 1, candidates.shape[-2])
    for chunk in chunks(boxes, candidates):
        x0, y0, x1, y1 = edges.expand(-1, len(boxes.counts), -1, -1)[:, chunk.images]
        left, top, right, bottom = chunk.xyxy.movedim(-1, 0)[..., None]
        width = torch.minimum(x1, right).sub_(torch.maximum(x0, left)).clamp_(min=0)
        yield (
            chunk,
            width.mul_(torch.minimum(y1, bottom).sub_(torch.maximum(y0, top)).clamp_(min=0)),
        )


def _closest_nearby(objects: PaddedBoxes, candidates: Tensor, keep_best: bool) -> _Best:
    """`_closest`, an image at a time and without the pairs that lie far apart."""
    best = _Best.of_nothing(len(objects.counts), candidates)
    for image, count in enumerate(objects.counts):
        xyxy = objects.xyxy[image, :count]
        image_candidates = candidates if candidates.ndim == 2 else candidates[image]
        best_iou, best_row, wanted = (column[image] for column in best)
        for rows, near in _neighbourhoods(xyxy, image_candidates) if count else ():
            group = PaddedBoxes(xyxy[None, rows], (len(rows),))
            found = _closest(group, image_candidates[near], keep_best)
            iou, row = best_iou[near], best_row[near]
            found_iou, found_row = found.iou[0], rows[found.row[0]]
            better = (found_iou > iou) | ((found_iou == iou) & (found_row < row))
            best_iou[near] = torch.where(better, found_iou, iou)
            best_row[near] = torch.where(better, found_row, row)
            wanted[near] |= found.wanted[0]
    return best


def _neighbourhoods(objects: Tensor, candidates: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Groups of objects that lie close together, and the only candidates that they can overlap."""
    x0, y0, x1, y1 = candidates.T.contiguous()
    groups_across = math.ceil(math.sqrt(len(objects) / _GROUP_OBJECTS))
    for band in objects[:, 1].argsort().split(groups_across * _GROUP_OBJECTS):
        for group in band[objects[band, 0].argsort()].split(_GROUP_OBJECTS):
            (left, top), (right, bottom) = objects[group, :2].amin(0), objects[group, 2:].amax(0)
            near = ((x1 > left) & (x0 < right) & (y1 > top) & (y0 < bottom)).nonzero()[:, 0]
            if len(near):
                yield group.sort().values, near
