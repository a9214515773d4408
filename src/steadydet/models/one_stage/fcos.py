"""FCOS: each point of a map gives its distance to four edges. The state dict is torchvision's."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.fcos import FCOSClassificationHead, FCOSRegressionHead

from steadydet.models import boxes, matching
from steadydet.models.norms import group_norm
from steadydet.models.one_stage import base
from steadydet.models.one_stage.base import RARE, Assigned, Candidates, FinalConv, Level
from steadydet.models.spec import ModelSpec

_CENTRE_RADIUS = 1.5  # These three are in strides.
_NEAREST, _FARTHEST = 4, 8


class Fcos(base.PyramidDetector):
    offset_width = 5

    def __init__(self, spec: ModelSpec, backbone_weights: Path | None = None) -> None:
        # An anchor here is a cell of its map.
        cells = spec.changed(
            anchor_size=1 << spec.levels[0], anchor_scales=(1,), anchor_ratios=(1,)
        )
        super().__init__(spec, backbone_weights, cells)
        width, convs = spec.channels, spec.one_stage.head_convs
        scores = FCOSClassificationHead(width, 1, len(spec.classes), convs, norm_layer=group_norm)
        offsets = FCOSRegressionHead(width, 1, convs, group_norm)
        scores.cls_logits = FinalConv.replacing(scores.cls_logits, RARE)
        # Distances go through a ReLU, so they must start above zero.
        offsets.bbox_reg = FinalConv.replacing(offsets.bbox_reg, 2.0)
        offsets.bbox_ctrness = FinalConv.replacing(offsets.bbox_ctrness, 0.0)
        self.head: Any = nn.ModuleDict({"classification_head": scores, "regression_head": offsets})
        self.eval()

    def outputs_of(self, level: Tensor) -> tuple[Tensor, Tensor]:
        scores, offsets = self.head.classification_head, self.head.regression_head
        hidden = offsets.conv(level)
        distances, centre_ness = offsets.bbox_reg(hidden).relu(), offsets.bbox_ctrness(hidden)
        return scores.cls_logits(scores.conv(level)), torch.cat([distances, centre_ness], dim=1)

    def match(self, objects: boxes.PaddedBoxes, anchors: Tensor, levels: list[Level]) -> Tensor:
        """A point takes the smallest object that it is near the centre of, if its level suits."""
        (x, y), strides = _centres(anchors).T.contiguous(), anchors[:, 2] - anchors[:, 0]
        nearest, farthest = _NEAREST * strides, _FARTHEST * strides
        nearest[: len(levels[0].anchors)] = 0
        farthest[-len(levels[-1].anchors) :] = math.inf
        smallest = x.new_full((len(objects.counts), len(x)), math.inf)
        matches = torch.full_like(smallest, matching.BACKGROUND, dtype=torch.int64)
        for images, first_row, xyxy in matching.chunks(objects, anchors):
            left, top, right, bottom = xyxy.movedim(-1, 0)[..., None]
            across, down = (x - (left + right) / 2).abs_(), (y - (top + bottom) / 2).abs_()
            half_width, half_height = (right - left) / 2, (bottom - top) / 2
            suits = (across < half_width) & (down < half_height)
            suits &= torch.maximum(across, down) < _CENTRE_RADIUS * strides
            reach = torch.maximum(across.add_(half_width), down.add_(half_height))
            suits &= (reach > nearest) & (reach < farthest)
            areas, rows = torch.where(suits, boxes.area(xyxy)[..., None], math.inf).min(dim=1)
            matches[images] = torch.where(
                areas < smallest[images], rows + first_row, matches[images]
            )
            smallest[images].clamp_(max=areas)
        return matches

    def decode(self, offsets: Tensor, anchors: Tensor) -> Tensor:
        centres, strides = _centres(anchors), anchors[:, 2:] - anchors[:, :2]
        before, after = offsets[:, :2] * strides, offsets[:, 2:4] * strides
        return torch.cat([centres - before, centres + after], dim=1)

    def loss_terms(self, levels: list[Level], assigned: Assigned) -> dict[str, Tensor]:
        box = self.giou_errors(assigned)
        centres, objects = _centres(assigned.anchors), assigned.objects
        before, after = centres - objects[:, :2], objects[:, 2:] - centres
        goals = (torch.minimum(before, after) / torch.maximum(before, after)).prod(dim=1)
        centre = functional.binary_cross_entropy_with_logits(
            assigned.offsets[:, 4], goals.clamp(min=0).sqrt(), reduction="none"
        )
        terms = {"box": assigned.total(box), "centre": assigned.total(centre)}
        return {"class": self.focal_loss(levels, assigned), **terms}

    def candidates(self, levels: list[Level], most: int) -> Candidates:
        chances = (
            (level.logits.sigmoid() * level.offsets[..., 4:].sigmoid()).sqrt_() for level in levels
        )
        return base.best_of_each_level(chances, most)


def _centres(xyxy: Tensor) -> Tensor:
    return (xyxy[:, :2] + xyxy[:, 2:]) / 2
