"""DETR's one-to-one matching, and the losses on its pairs.

Each image is matched alone, and overlaps in the loss are of paired boxes only. Boxes here are
(centre x, centre y, width, height), as shares of the input.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_convert

from steadydet.models import host
from steadydet.models.batch import BatchTargets
from steadydet.models.boxes import PaddedBoxes, paired_overlaps
from steadydet.models.matching import BACKGROUND, IGNORED, ignore_crowds
from steadydet.models.recompute import recomputed
from steadydet.models.scratch import items_at_once
from steadydet.models.spec import ModelSpec

_BYTES_PER_COST, _BYTES_TO_MAKE_A_COST = 4, 128
_BYTES_PER_LOGIT = 32
_LOWEST_WANTED = 0.01
_UNUSABLE_COST = 1e9  # In place of NaN, so that the loss reports it and not the matcher.


class Guesses(NamedTuple):
    logits: Tensor  # [layers, images, queries, classes]
    boxes: Tensor  # [layers, images, queries, 4]


class Truth(NamedTuple):
    boxes: Tensor  # [images, objects, 4], padded.
    labels: Tensor
    counts: tuple[int, ...]
    crowds: PaddedBoxes  # These are corners.

    @classmethod
    def of(cls, targets: BatchTargets, frames: Tensor) -> "Truth":
        objects, crowds = targets.objects, targets.crowds
        boxes = box_convert(objects.xyxy / frames[:, None], "xyxy", "cxcywh")
        crowds = crowds._replace(xyxy=crowds.xyxy / frames[:, None])
        return cls(boxes, targets.labels, objects.counts, crowds)


class _Problem(NamedTuple):
    """One layer's queries, to be matched with one image's objects."""

    layer: int
    image: int
    objects: int


class Pairs(NamedTuple):
    """The pairs of a query and the object that it is matched with."""

    where: tuple[Tensor, Tensor, Tensor]  # Layer, image and query.
    boxes: Tensor
    labels: Tensor

    @classmethod
    def of(cls, rows: np.ndarray, truth: Truth) -> "Pairs":
        """`rows` are as `matches` gives them."""
        layer, image, query, row = host.send(rows, truth.boxes.device)
        return cls((layer, image, query), truth.boxes[image, row], truth.labels[image, row])


def match(guesses: Guesses, truth: Truth, spec: ModelSpec) -> Pairs:
    return Pairs.of(matches(guesses, truth, spec), truth)


@torch.no_grad()
def matches(
    guesses: Guesses, truth: Truth, spec: ModelSpec, more_costs: Tensor | None = None
) -> np.ndarray:
    """Four rows: layers, images, queries, and objects of those images.

    `more_costs` is [layers, images, objects, queries]. The costs come to the host in one copy,
    unless they are too many for the scratch memory.
    """
    logits, (layers, images, queries, _) = guesses.logits, guesses.boxes.shape
    chances = logits.softmax(dim=-1) if _has_background(spec) else logits.sigmoid()
    rows_in_a_copy = items_at_once(queries * _BYTES_PER_COST, images, logits)
    rows_at_once = items_at_once(queries * _BYTES_TO_MAKE_A_COST, images, logits)
    rows = [np.zeros((4, 0), np.int64)]
    for problems in _grouped_problems(layers, truth.counts, rows_in_a_copy):
        layer, image, objects = np.array(problems, np.int64).T
        starts = objects.cumsum() - objects
        places = np.stack([layer, image, -starts]).repeat(objects, axis=1)
        places[2] += np.arange(objects.sum())
        sent = host.send(places, logits.device)
        pieces = sent.split(rows_at_once, dim=1)
        table = torch.cat([_costs(chances, guesses.boxes, truth, piece, spec) for piece in pieces])
        if more_costs is not None:
            table += more_costs[tuple(sent)].nan_to_num_(*[_UNUSABLE_COST] * 3)
        for problem, costs in zip(problems, np.split(table.cpu().numpy(), starts[1:]), strict=True):
            query, row = linear_sum_assignment(costs.T)
            rows.append(np.stack(np.broadcast_arrays(problem.layer, problem.image, query, row)))
    return np.concatenate(rows, axis=1)


def box_losses(guesses: Guesses, pairs: Pairs, spec: ModelSpec) -> tuple[Tensor, Tensor]:
    """The weighted L1 and GIoU losses, each summed for each layer."""
    boxes, layers = guesses.boxes[pairs.where], len(guesses.boxes)
    by_layer = (pairs.where[0][:, None] == torch.arange(layers, device=boxes.device)).float()
    distance, giou = (boxes - pairs.boxes).abs().sum(dim=1), _overlaps(boxes, pairs.boxes)[1]
    return spec.box_weight * distance @ by_layer, spec.detr.giou_weight * (1 - giou) @ by_layer


def varifocal_loss(guesses: Guesses, pairs: Pairs, spec: ModelSpec) -> Tensor:
    """RT-DETR's class loss for each query: its object's score should equal its box's IoU."""
    logits, cells = guesses.logits, (*pairs.where, pairs.labels)
    with torch.no_grad():
        quality = _overlaps(guesses.boxes[pairs.where], pairs.boxes)[0]
        wanted = torch.zeros_like(logits).index_put_(cells, quality)
        weight = (spec.detr.focal_alpha * logits.sigmoid() ** spec.detr.focal_gamma).index_put_(
            cells, quality
        )
    losses = functional.binary_cross_entropy_with_logits(logits, wanted, weight, reduction="none")
    return spec.class_weight * losses.sum(dim=-1)


def iou_aware_loss(guesses: Guesses, pairs: Pairs, spec: ModelSpec) -> Tensor:
    """RF-DETR's class loss for each query: its object's score should near its box's IoU."""

    def as_background(logits: Tensor) -> Tensor:
        return logits.sigmoid().square() * functional.softplus(logits)

    matched, alpha = guesses.logits[(*pairs.where, pairs.labels)], spec.detr.focal_alpha
    with torch.no_grad():
        quality = _overlaps(guesses.boxes[pairs.where], pairs.boxes)[0]
        wanted = (matched.sigmoid() ** alpha * quality ** (1 - alpha)).clamp(min=_LOWEST_WANTED)
    as_object = functional.binary_cross_entropy_with_logits(matched, wanted, reduction="none")
    logits = guesses.logits
    at_once = items_at_once(_BYTES_PER_LOGIT * logits[0].numel(), logits.shape[1], logits)
    sums = [
        recomputed(lambda layers: as_background(layers).sum(dim=-1), part, when=True)
        for part in logits.split(at_once)
    ]
    changes = logits.new_zeros(logits.shape[:-1])
    changes.index_put_(pairs.where, as_object - as_background(matched))
    return spec.class_weight * (torch.cat(sums) + changes)


def softmax_loss(guesses: Guesses, pairs: Pairs, spec: ModelSpec) -> Tensor:
    """DETR's class loss for each query. The last class is "no object"."""
    logits, nothing = guesses.logits, len(spec.classes)
    labels = pairs.labels.new_full(logits.shape[:-1], nothing).index_put_(pairs.where, pairs.labels)
    losses = -logits.log_softmax(dim=-1).gather(-1, labels[..., None])[..., 0]
    return spec.class_weight * torch.where(
        labels == nothing, spec.detr.background_weight * losses, losses
    )


@torch.no_grad()
def counted(guesses: Guesses, pairs: Pairs, truth: Truth) -> Tensor:
    """False for the queries that have no object and lie in a crowd."""
    layers, images, queries, _ = guesses.boxes.shape
    state = pairs.labels.new_full((images, layers, queries), BACKGROUND)
    state.transpose(0, 1).index_put_(pairs.where, pairs.labels)
    xyxy = corners(guesses.boxes.transpose(0, 1)).flatten(1, 2)
    state = ignore_crowds(state.flatten(1), xyxy, truth.crowds).view_as(state)
    return state.transpose(0, 1) != IGNORED


def corners(boxes: Tensor) -> Tensor:
    centre, half = boxes[..., :2], boxes[..., 2:] / 2
    return torch.cat([centre - half, centre + half], dim=-1)


def _has_background(spec: ModelSpec) -> bool:
    """DETR scores by softmax, with a slot for "no object". The others score each class alone."""
    return spec.parsed_name.accepts("background_weight")


def _grouped_problems(
    layers: int, counts: tuple[int, ...], most_objects: int
) -> Iterator[list[_Problem]]:
    group: list[_Problem] = []
    objects = 0
    for image, count in enumerate(counts):
        for layer in range(layers if count else 0):
            if group and objects + count > most_objects:
                yield group
                group, objects = [], 0
            group.append(_Problem(layer, image, count))
            objects += count
    if group:
        yield group


def _costs(chances: Tensor, boxes: Tensor, truth: Truth, places: Tensor, spec: ModelSpec) -> Tensor:
    """[places, queries]. A place is a layer, an image and one of its objects."""
    layer, image, row = places
    chance = chances[layer, image, :, truth.labels[image, row]]
    if not _has_background(spec):
        alpha, gamma = spec.detr.cost_alpha, spec.detr.cost_gamma
        if_wrong = (1 - alpha) * chance**gamma * (1 - chance + 1e-8).log()
        costs = if_wrong - alpha * (1 - chance) ** gamma * (chance + 1e-8).log()
    else:
        costs = -chance
    guessed, wanted = boxes[layer, image], truth.boxes[image, row, None]
    costs *= spec.detr.class_cost
    costs += spec.detr.box_cost * (guessed - wanted).abs().sum(dim=-1)
    costs -= spec.detr.giou_cost * _overlaps(guessed, wanted)[1]
    return costs.nan_to_num_(*[_UNUSABLE_COST] * 3)


def _overlaps(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    return paired_overlaps(corners(ours), corners(theirs))
