"""Boxes: R-CNN's offsets from reference boxes, overlaps, and choosing among them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_LOG_SCALE = math.log(1000 / 16)
_RANKED_AT_ONCE = 1 << 20
Weights = tuple[float, float]  # For the centre, and for the size.


class PaddedBoxes(NamedTuple):
    xyxy: Tensor  # [images, boxes, 4], with zeros after each image's last box.
    counts: tuple[int, ...]  # On the host, so that planning the work needs no wait.


def encode(boxes: Tensor, references: Tensor, weights: Weights) -> Tensor:
    (centre, size), (reference_centre, reference_size) = _centred(boxes), _centred(references)
    shift = weights[0] * (centre - reference_centre) / reference_size
    return torch.cat([shift, weights[1] * torch.log(size / reference_size)], dim=-1)


def decode(deltas: Tensor, references: Tensor, weights: Weights) -> Tensor:
    reference_centre, reference_size = _centred(references)
    centre = deltas[..., :2] / weights[0] * reference_size + reference_centre
    scale = (deltas[..., 2:] / weights[1]).clamp(max=_MAX_LOG_SCALE).exp()
    half = 0.5 * (scale * reference_size)
    return torch.cat([centre - half, centre + half], dim=-1)


def area(xyxy: Tensor) -> Tensor:
    return _area(xyxy[..., 2:] - xyxy[..., :2])


def has_size(xyxy: Tensor, smallest: float) -> Tensor:
    return (xyxy[..., 2:] - xyxy[..., :2] >= smallest).all(dim=-1)


def clip(xyxy: Tensor, limits: Tensor) -> Tensor:
    return torch.minimum(xyxy.clamp(min=0), limits)


def unit_box(device: torch.device) -> Tensor:
    """(0, 0, 1, 1), for padding that must have an area. Made on the device, with no copy."""
    return torch.arange(0, 2, 0.5, device=device).floor()


def take_rows(table: Tensor, rows: Tensor) -> Tensor:
    """From [images, n, width], each image's `rows`."""
    return table.gather(1, rows[..., None].expand(-1, -1, table.shape[2]))


def paired_overlaps(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """IoU and generalised IoU, of corner boxes that broadcast against each other."""
    inner = torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])
    outer = torch.maximum(a[..., 2:], b[..., 2:]) - torch.minimum(a[..., :2], b[..., :2])
    shared, hull = _area(inner.clamp(min=0)), _area(outer).clamp(min=1e-20)
    union = (area(a) + area(b) - shared).clamp(min=1e-20)
    iou = shared / union
    return iou, iou - (hull - union) / hull


def best(scores: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The top `most` along the last axis, or all if it is shorter. An export's sizes stay open."""
    if torch.compiler.is_exporting() or not scores.is_cpu or scores.shape[-1] <= _RANKED_AT_ONCE:
        return scores.topk(torch.sym_min(most, scores.shape[-1]))
    # A CPU ranks a row in a copy of four times its size, so a long one goes in pieces.
    pieces = [best(piece, most) for piece in scores.split(_RANKED_AT_ONCE, dim=-1)]
    places = torch.cat([at + n * _RANKED_AT_ONCE for n, (_, at) in enumerate(pieces)], dim=-1)
    top, rows = torch.cat([top for top, _ in pieces], dim=-1).topk(min(most, places.shape[-1]))
    return top, places.gather(-1, rows)


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def _centred(xyxy: Tensor) -> tuple[Tensor, Tensor]:
    size = xyxy[..., 2:] - xyxy[..., :2]
    return xyxy[..., :2] + 0.5 * size, size
