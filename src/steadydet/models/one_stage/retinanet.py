"""RetinaNet, which TensorFlow calls SSD with an FPN. The state dict is torchvision's."""

import copy
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torchvision.models.detection.retinanet import RetinaNetHead

from steadydet.models import boxes, matching
from steadydet.models.anchors import GridAnchors, Sides
from steadydet.models.backbone import PyramidBackbone, separable
from steadydet.models.batch import BatchTargets, Images
from steadydet.models.detector import Features
from steadydet.models.norms import group_norm
from steadydet.models.one_stage.base import (
    RARE,
    Candidates,
    FinalConv,
    Level,
    OneStage,
    best_of_each_level,
    by_cell,
)
from steadydet.models.recompute import recomputed
from steadydet.models.spec import ModelSpec

_WEIGHTS = (1.0, 1.0)


class RetinaNet(OneStage):
    class_layers = ("head.classification_head.cls_logits.",)

    def __init__(self, spec: ModelSpec, backbone_weights: Path | None = None) -> None:
        super().__init__(spec)
        name, width = spec.parsed_name, spec.channels
        self.backbone = PyramidBackbone(spec, backbone_weights)
        self.anchors = GridAnchors(spec, spec.levels[1] - spec.levels[0] + 1)
        norm = group_norm if name.v2 or spec.head_norm == "group" else None
        self.head = RetinaNetHead(width, self.anchors.per_cell, len(spec.classes), norm)
        scores, offsets = self.head.classification_head, self.head.regression_head
        for branch in (scores, offsets):
            branch.conv = _tower(branch.conv[0], spec)
        kernel = 1 if name.variant == "lite" else 3
        scores.cls_logits = FinalConv.replacing(scores.cls_logits, RARE, kernel)
        offsets.bbox_reg = FinalConv.replacing(offsets.bbox_reg, 0.0, kernel)
        self.eval()

    def features(self, pixels: Tensor) -> Features:
        scores, offsets = self.head.classification_head, self.head.regression_head

        def outputs_of(level: Tensor) -> tuple[Tensor, Tensor]:
            return scores.cls_logits(scores.conv(level)), offsets.bbox_reg(offsets.conv(level))

        outputs = [
            recomputed(outputs_of, level, when=self.frugal) for level in self.backbone(pixels)
        ]
        return by_cell(output for kind in zip(*outputs, strict=True) for output in kind)

    def anchors_of(self, canvas: Sides, maps: list[Sides]) -> list[Tensor]:
        return self.anchors(canvas, maps)

    def match(self, objects: boxes.PaddedBoxes, anchors: Tensor, levels: list[Level]) -> Tensor:
        high, low = self.spec.positive_iou, min(self.spec.negative_iou, self.spec.positive_iou)
        return matching.match(objects, anchors, high, low, keep_best=True)

    def decode(self, offsets: Tensor, anchors: Tensor) -> Tensor:
        return boxes.decode(offsets, anchors, _WEIGHTS)

    def losses_from(
        self, features: Features, images: Images, targets: BatchTargets
    ) -> dict[str, Tensor]:
        levels = self.levels(features, images)
        assigned = self.assign(levels, targets)
        anchors, offsets, objects = assigned.anchors, assigned.offsets, assigned.objects
        if self.spec.box_loss == "giou":
            errors = 1 - boxes.paired_overlaps(self.decode(offsets, anchors), objects)[1]
        else:
            errors = (offsets - boxes.encode(objects, anchors, _WEIGHTS)).abs().sum(dim=1)
        box = (errors * assigned.positive_weights).sum()
        return self.weighted({"class": self.focal_loss(levels, assigned), "box": box})

    def candidates(self, levels: list[Level], most: int) -> Candidates:
        return best_of_each_level((level.logits.sigmoid() for level in levels), most)


def _tower(block: nn.Sequential, spec: ModelSpec) -> nn.Sequential:
    """torchvision's is always four full convolutions."""
    blocks: list[Any] = [copy.deepcopy(block) for _ in range(spec.head_convs)]
    for own in blocks:
        nn.init.normal_(own[0].weight, std=0.01)
        if spec.parsed_name.variant == "lite":
            own[0] = separable(own[0])
    return nn.Sequential(*blocks)
