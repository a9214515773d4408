"""What the second stage learns from: a sample of each image's regions, and their masks."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from steadydet.core.sizes import round_up
from steadydet.models import boxes, host, matching
from steadydet.models.batch import BatchTargets
from steadydet.models.rcnn import sampling
from steadydet.models.rcnn.proposals import Proposals
from steadydet.models.spec import ModelSpec

MASK_MULTIPLE = 8  # Mask counts are padded to this, so that they make few shapes.
_POSITIVE_IOU = 0.5
_MASKS_WORTH_PADDING = 32  # For an image. Most images fill so few places anyway.


class Regions(NamedTuple):
    """Each is [images, spec.rcnn.rois, ...], positives first and in random order."""

    xyxy: Tensor
    matches: Tensor
    objects: Tensor  # Each region's target box.
    slots: Tensor  # Its label plus one, or 0 for the background and for padding.


class MaskGoals(NamedTuple):
    """One row for each region that trains a mask. Padding has no weight."""

    xyxy: Tensor
    images: Tensor
    slots: Tensor
    goals: Tensor
    weights: Tensor


def sample_regions(
    proposals: Proposals, anchor_count: int, targets: BatchTargets, spec: ModelSpec
) -> Regions:
    """The candidates are the proposals and, except in TensorFlow, the objects themselves."""
    objects, device = targets.objects, proposals.xyxy.device
    present = torch.cat([proposals.present, targets.present & (spec.tensorflow is None)], dim=1)
    candidates = torch.cat([proposals.xyxy, objects.xyxy], dim=1)
    candidates = torch.where(present[..., None], candidates, boxes.unit_box(device))
    matches = matching.match(objects, candidates, _POSITIVE_IOU, _POSITIVE_IOU, keep_best=False)
    matches = matching.ignore_crowds(matches, candidates, targets.crowds)
    matches = torch.where(present, matches, matching.IGNORED)
    # A proposal's key follows its anchor, so rounding that reorders proposals changes nothing.
    # The counters start after those that the proposal network's sampling used.
    object_rows = torch.arange(anchor_count, anchor_count + objects.xyxy.shape[1], device=device)
    counters = torch.cat([proposals.anchor_rows, object_rows.expand_as(targets.labels)], dim=1)
    keys = sampling.random_keys(targets.seeds, counters + anchor_count)
    rows, matches = sampling.sample(matches, keys, spec.rcnn.rois, spec.rcnn.most_positives)
    if missing := spec.rcnn.rois - rows.shape[1]:
        rows = functional.pad(rows, (0, missing))
        matches = functional.pad(matches, (0, missing), value=matching.IGNORED)
    xyxy = boxes.take_rows(candidates, rows)
    slots = torch.where(matches >= 0, matching.of_matches(targets.labels, matches) + 1, 0)
    return Regions(xyxy, matches, matching.matched_boxes(objects, matches, xyxy), slots)


class MaskExamples:
    """Chooses each image's first regions whose objects have masks.

    The mask head is the costliest part of a step. Where it has many places, it runs on those
    that are filled, and so the host must learn their count.
    """

    def __init__(self, regions: Regions, targets: BatchTargets, spec: ModelSpec) -> None:
        self._regions, self._masks, self._size = regions, targets.masks, spec.mask_size
        self._on_corners = spec.tensorflow is not None
        self._mask_rows = matching.of_matches(targets.mask_rows, regions.matches)
        has_mask = (regions.matches >= 0) & (self._mask_rows >= 0)
        self._chosen = has_mask & (has_mask.cumsum(dim=1) <= spec.rcnn.mask_rois)
        most = min(spec.rcnn.mask_rois, spec.rcnn.most_positives)
        self._places = most * sum(count > 0 for count in targets.objects.counts)
        is_counted = has_mask.is_cpu or most > _MASKS_WORTH_PADDING
        self._count = host.PendingCount(self._chosen.sum()) if is_counted else None

    def collect(self) -> MaskGoals:
        regions, chosen, count = self._regions, self._chosen, self._places
        if self._count:
            multiple = 1 if chosen.is_cpu else MASK_MULTIPLE * len(chosen)
            count = min(round_up(self._count.read(), multiple), count)
        rows = chosen.flatten().int().argsort(descending=True, stable=True)[:count]
        weights = chosen / chosen.sum(dim=1, keepdim=True).clamp(min=1)
        xyxy, objects, slots, mask_rows, weights = (
            column.flatten(0, 1)[rows]
            for column in (regions.xyxy, regions.objects, regions.slots, self._mask_rows, weights)
        )
        goals = mask_targets(self._masks[mask_rows], objects, xyxy, self._size, self._on_corners)
        return MaskGoals(xyxy, rows // chosen.shape[1], slots, goals, weights)


def mask_targets(
    grids: Tensor, objects: Tensor, regions: Tensor, size: int, on_corners: bool = False
) -> Tensor:
    """Resample each mask from a grid over its object's box to one over its region.

    With `on_corners`, the outermost values lie on the region's edges, as in TensorFlow.
    """
    if not len(grids):
        return regions.new_zeros((0, size, size))
    steps = torch.arange(size, device=regions.device)
    steps = steps / (size - 1) if on_corners else (steps + 0.5) / size
    centres = regions[:, :2, None] + steps * (regions[:, 2:] - regions[:, :2])[:, :, None]
    within = (centres - objects[:, :2, None]) / (objects[:, 2:] - objects[:, :2])[:, :, None]
    xs, ys = (2 * within - 1).unbind(dim=1)
    points = torch.stack(torch.broadcast_tensors(xs[:, None, :], ys[:, :, None]), dim=3)
    return functional.grid_sample(grids[:, None].float(), points, align_corners=False)[:, 0]


def pad_boxes(xyxy: Tensor, count: int) -> Tensor:
    return torch.cat([xyxy, boxes.unit_box(xyxy.device).expand(count - xyxy.shape[0], 4)])
