"""DETR's one-to-one matching, and the losses on its pairs.

Each image is matched alone, and overlaps in the loss are of paired boxes only. Boxes here are
(centre x, centre y, width, height), as shares of the input.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_convert

from steadydet.models import host
from steadydet.models.boxes import paired_overlaps
from steadydet.models.detector import Target
from steadydet.models.matching import BACKGROUND, IGNORED, ignore_crowds
from steadydet.models.spec import ModelSpec

_PAIRS_AT_ONCE = 1 << 16
_UNUSABLE_COST = 1e9  # In place of NaN, so that the loss reports it and not the matcher.


class Guesses(NamedTuple):
    logits: Tensor  # [layers, images, queries, classes]
    boxes: Tensor  # [layers, images, queries, 4]


class Truth(NamedTuple):
    boxes: Tensor
    labels: Tensor
    ignored_xyxy: Tensor

    @classmethod
    def of(cls, target: Target, height: int, width: int) -> "Truth":
        sides = host.send([width, height] * 2, target.xyxy.device)
        boxes = box_convert(target.xyxy / sides, "xyxy", "cxcywh")
        return cls(boxes, target.labels, target.ignored_xyxy / sides)


class Pairs(NamedTuple):
    """Which guess answers for which object."""

    where: tuple[Tensor, Tensor, Tensor]  # Layer, image and query.
    boxes: Tensor
    labels: Tensor

    @classmethod
    def of(cls, rows: np.ndarray, truths: Sequence[Truth]) -> "Pairs":
        """Each row is a layer, an image, a query, and an object of that image."""
        boxes, labels = (torch.cat([truth[n] for truth in truths]) for n in (0, 1))
        starts = np.cumsum([0, *(len(truth.labels) for truth in truths)])
        columns = np.stack([*rows.T[:3], rows[:, 3] + starts[rows[:, 1]]])
        layer, image, query, row = host.send(columns, boxes.device)
        return cls((layer, image, query), boxes[row], labels[row])


@torch.no_grad()
def match(guesses: Guesses, truths: Sequence[Truth], spec: ModelSpec) -> Pairs:
    layers, _, queries, _ = guesses.boxes.shape
    pieces = []
    for image, truth in enumerate(truths):
        together = max(_PAIRS_AT_ONCE // max(queries * len(truth.labels), 1), 1)
        firsts = range(0, layers if len(truth.labels) else 0, together)
        pieces += [(image, slice(first, first + together)) for first in firsts]
    tables = host.fetch(
        _costs(guesses.logits[own, image], guesses.boxes[own, image], truths[image], spec)
        for image, own in pieces
    )
    rows = [np.zeros((0, 4), np.int64)]
    for (image, own), table in zip(pieces, tables, strict=True):
        for layer, costs in enumerate(table, own.start):
            query, row = linear_sum_assignment(costs)
            rows.append(np.stack(np.broadcast_arrays(layer, image, query, row), axis=1))
    return Pairs.of(np.concatenate(rows), truths)


def box_losses(guesses: Guesses, pairs: Pairs, spec: ModelSpec) -> tuple[Tensor, Tensor]:
    """The weighted L1 and GIoU losses, each summed for each layer."""
    boxes, layers = guesses.boxes[pairs.where], len(guesses.boxes)
    by_layer = functional.one_hot(pairs.where[0], layers).float()
    distance, giou = (boxes - pairs.boxes).abs().sum(dim=1), _overlaps(boxes, pairs.boxes)[1]
    return spec.box_weight * distance @ by_layer, spec.giou_weight * (1 - giou) @ by_layer


def varifocal_loss(guesses: Guesses, pairs: Pairs, spec: ModelSpec) -> Tensor:
    """RT-DETR's, for each query: its object's score should equal its box's IoU."""
    logits, cells = guesses.logits, (*pairs.where, pairs.labels)
    with torch.no_grad():
        quality = _overlaps(guesses.boxes[pairs.where], pairs.boxes)[0]
        wanted = torch.zeros_like(logits).index_put_(cells, quality)
        weight = (spec.focal_alpha * logits.sigmoid() ** spec.focal_gamma).index_put_(
            cells, quality
        )
    losses = functional.binary_cross_entropy_with_logits(logits, wanted, weight, reduction="none")
    return spec.class_weight * losses.sum(dim=-1)


def softmax_loss(guesses: Guesses, pairs: Pairs, spec: ModelSpec) -> Tensor:
    """DETR's, for each query. Its last class is "no object"."""
    logits, nothing = guesses.logits, len(spec.classes)
    labels = pairs.labels.new_full(logits.shape[:-1], nothing).index_put_(pairs.where, pairs.labels)
    losses = -logits.log_softmax(dim=-1).gather(-1, labels[..., None])[..., 0]
    return spec.class_weight * torch.where(
        labels == nothing, spec.background_weight * losses, losses
    )


@torch.no_grad()
def counted(guesses: Guesses, pairs: Pairs, truths: Sequence[Truth]) -> Tensor:
    """False for the queries that have no object and lie in a crowd."""
    state = pairs.labels.new_full(guesses.boxes.shape[:-1], BACKGROUND)
    state.index_put_(pairs.where, pairs.labels)
    for image, truth in enumerate(truths):
        if len(truth.ignored_xyxy):
            own, xyxy = state[:, image], corners(guesses.boxes[:, image]).flatten(0, 1)
            own.copy_(ignore_crowds(own.flatten().clone(), xyxy, truth.ignored_xyxy).view_as(own))
    return state != IGNORED


def corners(boxes: Tensor) -> Tensor:
    centre, half = boxes[..., :2], boxes[..., 2:] / 2
    return torch.cat([centre - half, centre + half], dim=-1)


def _costs(logits: Tensor, boxes: Tensor, truth: Truth, spec: ModelSpec) -> Tensor:
    """[layers, queries, objects], made a part of the objects at a time."""
    if spec.parsed_name.is_rtdetr:
        chance, alpha, gamma = logits.sigmoid(), spec.cost_alpha, spec.cost_gamma
        if_wrong = (1 - alpha) * chance**gamma * (1 - chance + 1e-8).log()
        by_class = if_wrong - alpha * (1 - chance) ** gamma * (chance + 1e-8).log()
    else:
        by_class = -logits.softmax(dim=-1)
    costs = boxes.new_empty((*boxes.shape[:2], len(truth.labels)))
    boxes, together = boxes[..., None, :], max(_PAIRS_AT_ONCE // boxes.shape[1], 1)
    for first in range(0, len(truth.labels), together):
        own = slice(first, first + together)
        part = spec.class_cost * by_class[..., truth.labels[own]]
        part += spec.box_cost * (boxes - truth.boxes[own]).abs().sum(dim=-1)
        part -= spec.giou_cost * _overlaps(boxes, truth.boxes[own])[1]
        costs[..., own] = part.nan_to_num_(*[_UNUSABLE_COST] * 3)
    return costs


def _overlaps(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    return paired_overlaps(corners(ours), corners(theirs))
