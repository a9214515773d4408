"""RetinaNet, which TensorFlow calls SSD with an FPN. The state dict is torchvision's."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.retinanet import RetinaNetHead

from steadydet.models import boxes, matching
from steadydet.models.anchors import anchor_generator, grid_anchors
from steadydet.models.backbone import PyramidBackbone, separable
from steadydet.models.detector import Images, Target
from steadydet.models.norms import group_norm
from steadydet.models.one_stage import RARE, Candidates, FinalConv, Level, OneStage, best_of
from steadydet.models.recompute import recomputed
from steadydet.models.spec import ModelSpec

_WEIGHTS = (1.0, 1.0)


class RetinaNet(OneStage):
    class_layers = ("head.classification_head.cls_logits.",)

    def __init__(self, spec: ModelSpec, backbone_weights: Path | None = None) -> None:
        super().__init__(spec)
        name, width = spec.parsed_name, spec.channels
        self.backbone = PyramidBackbone(spec, backbone_weights)
        self.anchor_generator = anchor_generator(spec, spec.levels[1] - spec.levels[0] + 1)
        norm = group_norm if name.v2 or spec.head_norm == "group" else None
        anchors = self.anchor_generator.num_anchors_per_location()[0]
        self.head = RetinaNetHead(width, anchors, len(spec.classes), norm)
        scores, offsets = self.head.classification_head, self.head.regression_head
        for branch in (scores, offsets):
            branch.conv = _tower(branch.conv[0], spec)
        kernel = 1 if name.variant == "lite" else 3
        scores.cls_logits = FinalConv.replacing(scores.cls_logits, RARE, kernel)
        offsets.bbox_reg = FinalConv.replacing(offsets.bbox_reg, 0.0, kernel)
        self.eval()

    def levels(self, images: Images) -> list[Level]:
        pixels = self.normalised(images)
        maps = self.backbone(pixels)
        outputs = [recomputed(self.head, [level], when=self.frugal) for level in maps]
        sizes = [output["cls_logits"].shape[1] for output in outputs]
        anchors = grid_anchors(self.anchor_generator, pixels, maps).split(sizes)
        return [
            Level(own, output["cls_logits"], output["bbox_regression"])
            for own, output in zip(anchors, outputs, strict=True)
        ]

    def match(self, objects: Tensor, anchors: Tensor, levels: list[Level]) -> Tensor:
        high, low = self.spec.positive_iou, min(self.spec.negative_iou, self.spec.positive_iou)
        return matching.match(objects, anchors, high, low, keep_best=True)

    def losses(self, images: Images, targets: list[Target]) -> dict[str, Tensor]:
        levels = self.levels(images)
        own = self.assign(levels, targets)
        if self.spec.box_loss == "giou":
            found = boxes.decode(own.offsets, own.anchors, _WEIGHTS)
            errors = 1 - boxes.paired_overlaps(found, own.objects)[1]
        else:
            errors = (own.offsets - boxes.encode(own.objects, own.anchors, _WEIGHTS)).abs().sum(1)
        box = (errors * own.own_weights).sum()
        return self.weighted({"class": self.focal_loss(levels, own), "box": box})

    def candidates(self, levels: list[Level], image: int, least: float, most: int) -> Candidates:
        parts = []
        for level in levels:
            scores, rows, labels = best_of(level.logits[image].sigmoid(), least, most)
            xyxy = boxes.decode(level.offsets[image, rows], level.anchors[rows], _WEIGHTS)
            parts.append((xyxy, scores, labels))
        return Candidates(*map(torch.cat, zip(*parts, strict=True)))


def _tower(block: nn.Sequential, spec: ModelSpec) -> nn.Sequential:
    """torchvision's is always four full convolutions."""
    blocks: list[Any] = [copy.deepcopy(block) for _ in range(spec.head_convs)]
    for own in blocks:
        nn.init.normal_(own[0].weight, std=0.01)
        if spec.parsed_name.variant == "lite":
            own[0] = separable(own[0])
    return nn.Sequential(*blocks)
