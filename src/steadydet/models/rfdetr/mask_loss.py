"""RF-DETR-Seg's matching and mask losses, which look at a few hundred points of each mask."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from steadydet.models import host
from steadydet.models.batch import BatchTargets
from steadydet.models.detr import loss as set_loss
from steadydet.models.detr.loss import Guesses, Truth
from steadydet.models.rcnn.sampling import random_keys
from steadydet.models.recompute import recomputed
from steadydet.models.rfdetr.mask_head import MaskHead, Vectors, at_points, sampled
from steadydet.models.scratch import items_at_once
from steadydet.models.spec import ModelSpec

_CELLS_PER_POINT = 16
_CANDIDATES_PER_POINT, _UNSURE_SHARE = 3, 0.75
_BYTES_PER_POINT = 48  # The peak while one point is drawn or looked up.
_COORDINATE_BITS = 15  # A random key holds an x and a y.


def random_points(seeds: Tensor, first: int, count: int) -> Tensor:
    """[images, count, 2]: a stretch of each image's own endless list of random points."""
    keys = random_keys(seeds, torch.arange(first, first + count, device=seeds.device))
    x, y = keys >> _COORDINATE_BITS, keys & (1 << _COORDINATE_BITS) - 1
    return (torch.stack([x, y], dim=-1) + 0.5) / (1 << _COORDINATE_BITS)


@dataclass(frozen=True)
class Masks:
    """A micro-batch's masks in every stage, not yet multiplied out."""

    head: MaskHead
    maps: list[Tensor]
    states: list[Tensor]
    truth: Truth
    targets: BatchTargets
    spec: ModelSpec

    @torch.no_grad()
    def matches(self, guesses: Guesses) -> np.ndarray:
        """Like `set_loss.matches`, with the masks' costs added."""
        groups, (images, queries, _) = self.spec.detr.groups, self.states[0].shape
        stage_bytes = 4 * images * queries * max(self.truth.counts)
        at_once, found = items_at_once(stage_bytes, images, guesses.boxes), []
        for first in range(0, len(self.maps), at_once):
            stages = range(len(self.maps))[first : first + at_once]
            costs = torch.cat([self._costs(stage) for stage in stages])
            some = Guesses(*(part[first * groups : stages.stop * groups] for part in guesses))
            found.append(set_loss.matches(some, self.truth, self.spec, costs))
            found[-1][0] += first * groups
        return np.concatenate(found, axis=1)

    def losses(self, matches: np.ndarray) -> Tensor:
        """The weighted cross-entropy and Dice losses: [2, stages]."""
        slots = host.send(self._slots(matches), self.maps[0].device)
        return torch.stack([self._stage_losses(n, *slot) for n, slot in enumerate(slots)], dim=1)

    def _slots(self, matches: np.ndarray) -> np.ndarray:
        """[stages, (query, object), images, slots]. An unused slot has the object -1."""
        groups, (images, queries, _) = self.spec.detr.groups, self.states[0].shape
        per_group = queries // groups
        width = max(min(max(self.truth.counts), per_group), 1)
        layer, image, query, row = matches
        # An image's slots do not depend on the other images, so neither do its random points.
        problem = layer * images + image
        order = np.argsort(problem, kind="stable")
        rank = np.empty_like(order)
        rank[order] = np.arange(len(order)) - np.searchsorted(problem[order], problem[order])
        slots = np.zeros((len(self.maps), 2, images, width * groups), np.int64)
        slots[:, 1] = -1
        stage, group = np.divmod(layer, groups)
        slots[stage, 0, image, rank * groups + group] = group * per_group + query
        slots[stage, 1, image, rank * groups + group] = row
        return slots

    def _costs(self, stage: int) -> Tensor:
        """[groups, images, objects, queries], from points that all of an image's masks share."""
        head, stage_map = self.spec.detr, self.maps[stage]
        images, count = len(stage_map), self._point_count()
        points = random_points(self.targets.seeds, stage * count, count)
        logits = self.head.vectors(self.states[stage]).logits(sampled(stage_map.float(), points))
        chances, if_empty = logits.sigmoid(), functional.softplus(logits).mean(dim=-1)[:, None]
        objects = torch.arange(max(*self.truth.counts, 1), device=logits.device).expand(images, -1)
        item_bytes = images * (count * _BYTES_PER_POINT + 16 * logits.shape[1])
        parts = []
        for rows in objects.split(items_at_once(item_bytes, images, logits), dim=1):
            inside, has_mask = self._truth_at(rows, points[:, None])
            sizes = inside.sum(dim=-1, keepdim=True) + chances.sum(dim=-1)[:, None]
            entropy = if_empty - inside @ logits.mT / count
            dice = 1 - (2 * inside @ chances.mT + 1) / (sizes + 1)
            costs = head.mask_weight * entropy + head.dice_weight * dice
            parts.append(costs * has_mask[..., None])
        return torch.cat(parts, dim=1).unflatten(2, (head.groups, -1)).permute(2, 0, 1, 3)

    def _stage_losses(self, stage: int, queries: Tensor, rows: Tensor) -> Tensor:
        stage_map, count = self.maps[stage], self._point_count()
        vectors = self.head.vectors(self.states[stage].take_along_dim(queries[..., None], dim=1))
        images, _, height, width = stage_map.shape
        unsure, candidates = int(_UNSURE_SHARE * count), _CANDIDATES_PER_POINT * count
        drawn = candidates + count - unsure
        first = len(self.maps) * count + stage * self.states[0].shape[1] * drawn
        at_once = items_at_once(
            images * (4 * height * width + drawn * _BYTES_PER_POINT // 2), images, stage_map
        )
        chosen = []
        with torch.no_grad():
            for start in range(0, rows.shape[1], at_once):
                logits = vectors.part(slice(start, start + at_once)).logits(stage_map)
                slots = logits.shape[1]
                points = random_points(self.targets.seeds, first + start * drawn, slots * drawn)
                tried, rest = points.view(images, slots, -1, 2).split(candidates, dim=2)
                least_sure = at_points(logits, tried).abs().topk(unsure, largest=False).indices
                chosen.append(torch.cat([tried.take_along_dim(least_sure[..., None], 2), rest], 2))
        points, total = torch.cat(chosen, dim=1), []
        # Each chunk's backward pass makes a gradient of the whole map, so these chunks are larger.
        for start in range(0, rows.shape[1], 4 * at_once):
            chunk = slice(start, start + 4 * at_once)
            sums = partial(self._loss_sums, rows[:, chunk], points[:, chunk])
            total.append(recomputed(sums, stage_map, *vectors.part(chunk), when=True))
        return torch.stack(total).sum(dim=0)

    def _loss_sums(self, rows: Tensor, points: Tensor, stage_map: Tensor, *parts: Tensor) -> Tensor:
        inside, has_mask = self._truth_at(rows, points)
        logits = at_points(Vectors(*parts).logits(stage_map), points)
        chances, head = logits.sigmoid(), self.spec.detr
        entropy = functional.binary_cross_entropy_with_logits(logits, inside, reduction="none")
        dice = 1 - (2 * (chances * inside).sum(dim=-1) + 1) / ((chances + inside).sum(dim=-1) + 1)
        terms = torch.stack([head.mask_weight * entropy.mean(dim=-1), head.dice_weight * dice])
        return (terms * has_mask).sum(dim=(1, 2))

    def _truth_at(self, rows: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """1 for the points inside the objects in `rows`, and whether those objects have masks."""
        grids, objects = self.targets.masks, rows.clamp(min=0)
        side, grid_rows = grids.shape[1], self.targets.mask_rows.gather(1, objects)
        centres, sides = self.truth.boxes.take_along_dim(objects[..., None], dim=1).chunk(2, dim=-1)
        shares = (points - centres[:, :, None]) / sides[:, :, None].clamp(min=1e-9) + 0.5
        in_box = ((shares >= 0) & (shares < 1)).all(dim=-1)
        x, y = (shares * side).clamp(0, side - 1).long().unbind(dim=-1)
        inside = grids[grid_rows.clamp(min=0)[..., None], y, x] & in_box
        return inside.float(), (rows >= 0) & (grid_rows >= 0)

    def _point_count(self) -> int:
        _, _, height, width = self.maps[0].shape
        return max(height, height * width // _CELLS_PER_POINT)
