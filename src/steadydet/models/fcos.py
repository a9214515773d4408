"""FCOS: each point of a map gives its distance to four edges. The state dict is torchvision's."""

import math
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.fcos import FCOSClassificationHead, FCOSRegressionHead
from torchvision.ops import box_area

from steadydet.models import boxes, matching
from steadydet.models.anchors import anchor_generator, grid_anchors
from steadydet.models.backbone import PyramidBackbone
from steadydet.models.detector import Images, Target
from steadydet.models.norms import group_norm
from steadydet.models.one_stage import RARE, Candidates, FinalConv, Level, OneStage, best_of
from steadydet.models.recompute import recomputed
from steadydet.models.spec import ModelSpec

_CENTRE_RADIUS = 1.5  # These three are in strides.
_NEAREST, _FARTHEST = 4, 8


class Fcos(OneStage):
    class_layers = ("head.classification_head.cls_logits.",)

    def __init__(self, spec: ModelSpec, backbone_weights: Path | None = None) -> None:
        super().__init__(spec)
        self.backbone = PyramidBackbone(spec, backbone_weights)
        # An anchor here is a cell of its map.
        cells = spec.changed(
            anchor_size=1 << spec.levels[0], anchor_scales=(1,), anchor_ratios=(1,)
        )
        self.anchor_generator = anchor_generator(cells, spec.levels[1] - spec.levels[0] + 1)
        width, convs = spec.channels, spec.head_convs
        scores = FCOSClassificationHead(width, 1, len(spec.classes), convs, norm_layer=group_norm)
        offsets = FCOSRegressionHead(width, 1, convs, group_norm)
        scores.cls_logits = FinalConv.replacing(scores.cls_logits, RARE)
        # Distances pass a ReLU, behind which they must not start.
        offsets.bbox_reg = FinalConv.replacing(offsets.bbox_reg, 2.0)
        offsets.bbox_ctrness = FinalConv.replacing(offsets.bbox_ctrness, 0.0)
        self.head = nn.ModuleDict({"classification_head": scores, "regression_head": offsets})
        self.eval()

    def levels(self, images: Images) -> list[Level]:
        def outputs_of(level: Tensor) -> tuple[Tensor, Tensor]:
            offsets = torch.cat(self.head["regression_head"]([level]), dim=2)
            return self.head["classification_head"]([level]), offsets

        pixels = self.normalised(images)
        maps = self.backbone(pixels)
        sizes = [math.prod(level.shape[-2:]) for level in maps]
        cells = grid_anchors(self.anchor_generator, pixels, maps).split(sizes)
        return [
            Level(own, *recomputed(outputs_of, level, when=self.frugal))
            for own, level in zip(cells, maps, strict=True)
        ]

    def match(self, objects: Tensor, anchors: Tensor, levels: list[Level]) -> Tensor:
        """A point takes the smallest object that it is near the centre of, if its level suits."""
        (x, y), strides = _centres(anchors).T.contiguous(), anchors[:, 2] - anchors[:, 0]
        nearest, farthest = _NEAREST * strides, _FARTHEST * strides
        nearest[: len(levels[0].anchors)] = 0
        farthest[-len(levels[-1].anchors) :] = math.inf
        smallest = torch.full_like(x, math.inf)
        matches = torch.full_like(x, matching.BACKGROUND, dtype=torch.int64)
        for start, chunk in matching.chunks(objects, anchors):
            left, top, right, bottom = chunk.T[:, :, None]
            across, down = (x - (left + right) / 2).abs_(), (y - (top + bottom) / 2).abs_()
            half_width, half_height = (right - left) / 2, (bottom - top) / 2
            suits = (across < half_width) & (down < half_height)
            suits &= torch.maximum(across, down) < _CENTRE_RADIUS * strides
            reach = torch.maximum(across.add_(half_width), down.add_(half_height))
            suits &= (reach > nearest) & (reach < farthest)
            areas, rows = torch.where(suits, box_area(chunk)[:, None], math.inf).min(dim=0)
            matches = torch.where(areas < smallest, rows + start, matches)
            smallest = torch.minimum(areas, smallest)
        return matches

    def losses(self, images: Images, targets: list[Target]) -> dict[str, Tensor]:
        levels = self.levels(images)
        own = self.assign(levels, targets)
        box = 1 - boxes.paired_overlaps(_decode(own.offsets, own.anchors), own.objects)[1]
        centres = _centres(own.anchors)
        before, after = centres - own.objects[:, :2], own.objects[:, 2:] - centres
        goals = (torch.minimum(before, after) / torch.maximum(before, after)).prod(dim=1)
        centre = functional.binary_cross_entropy_with_logits(
            own.offsets[:, 4], goals.clamp(min=0).sqrt(), reduction="none"
        )
        terms = {"box": box, "centre": centre}
        terms = {name: (errors * own.own_weights).sum() for name, errors in terms.items()}
        return self.weighted({"class": self.focal_loss(levels, own), **terms})

    def candidates(self, levels: list[Level], image: int, least: float, most: int) -> Candidates:
        parts = []
        for level in levels:
            offsets = level.offsets[image]
            chances = (level.logits[image].sigmoid() * offsets[:, 4:].sigmoid()).sqrt_()
            scores, rows, labels = best_of(chances, least, most)
            parts.append((_decode(offsets[rows], level.anchors[rows]), scores, labels))
        return Candidates(*map(torch.cat, zip(*parts, strict=True)))


def _centres(xyxy: Tensor) -> Tensor:
    return (xyxy[:, :2] + xyxy[:, 2:]) / 2


def _decode(offsets: Tensor, cells: Tensor) -> Tensor:
    centres, strides = _centres(cells), cells[:, 2:] - cells[:, :2]
    return torch.cat([centres - offsets[:, :2] * strides, centres + offsets[:, 2:4] * strides], 1)
