"""RetinaNet, which TensorFlow calls SSD with an FPN. The state dict is torchvision's."""

import copy
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torchvision.models.detection.retinanet import RetinaNetHead

from steadydet.models import boxes, matching
from steadydet.models.backbone import separable
from steadydet.models.norms import group_norm
from steadydet.models.one_stage import base
from steadydet.models.one_stage.base import RARE, Assigned, Candidates, FinalConv, Level
from steadydet.models.spec import ModelSpec


class RetinaNet(base.PyramidDetector):
    def __init__(self, spec: ModelSpec, backbone_weights: Path | None = None) -> None:
        super().__init__(spec, backbone_weights, spec)
        name, width = spec.parsed_name, spec.channels
        norm = group_norm if name.v2 or spec.head_norm == "group" else None
        self.head = RetinaNetHead(width, self.anchors.per_cell, len(spec.classes), norm)
        scores, offsets = self.head.classification_head, self.head.regression_head
        for branch in (scores, offsets):
            branch.conv = _tower(branch.conv[0], spec)
        kernel = 1 if name.variant == "lite" else 3
        scores.cls_logits = FinalConv.replacing(scores.cls_logits, RARE, kernel)
        offsets.bbox_reg = FinalConv.replacing(offsets.bbox_reg, 0.0, kernel)
        self.eval()

    def outputs_of(self, level: Tensor) -> tuple[Tensor, Tensor]:
        scores, offsets = self.head.classification_head, self.head.regression_head
        return scores.cls_logits(scores.conv(level)), offsets.bbox_reg(offsets.conv(level))

    def match(self, objects: boxes.PaddedBoxes, anchors: Tensor, levels: list[Level]) -> Tensor:
        high, low = self.spec.one_stage.positive_iou, self.spec.one_stage.negative_iou
        return matching.match(objects, anchors, high, min(low, high), keep_best=True)

    def loss_terms(self, levels: list[Level], assigned: Assigned) -> dict[str, Tensor]:
        if self.spec.one_stage.box_loss == "giou":
            errors = self.giou_errors(assigned)
        else:
            goals = boxes.encode(assigned.objects, assigned.anchors, self.box_weights)
            errors = (assigned.offsets - goals).abs().sum(dim=1)
        return {"class": self.focal_loss(levels, assigned), "box": assigned.total(errors)}

    def candidates(self, levels: list[Level], most: int) -> Candidates:
        return base.best_of_each_level((level.logits.sigmoid() for level in levels), most)


def _tower(block: nn.Sequential, spec: ModelSpec) -> nn.Sequential:
    """The head's stack of convolutions. torchvision's is fixed at four full ones."""
    blocks: list[Any] = [copy.deepcopy(block) for _ in range(spec.one_stage.head_convs)]
    for layers in blocks:
        nn.init.normal_(layers[0].weight, std=0.01)
        if spec.parsed_name.variant == "lite":
            layers[0] = separable(layers[0])
    return nn.Sequential(*blocks)
