"""SSD and SSDLite. With torchvision's own two bodies, the state dict is torchvision's."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.ssd import SSDHead
from torchvision.models.detection.ssdlite import SSDLiteHead

from steadydet.models import boxes, matching
from steadydet.models.anchors import VGG_STRIDES, default_box_shapes, default_boxes
from steadydet.models.detector import Images, Target
from steadydet.models.norms import norm_layer
from steadydet.models.one_stage import RARE, Candidates, FinalConv, Level, OneStage
from steadydet.models.recompute import recomputed
from steadydet.models.spec import ModelSpec
from steadydet.models.ssd_backbone import ShrinkingMaps, StockMaps

_WEIGHTS = (10.0, 5.0)
_NEGATIVES_PER_POSITIVE = 3


class Ssd(OneStage):
    has_background = True

    def __init__(self, spec: ModelSpec, backbone_weights: Path | None = None) -> None:
        super().__init__(spec)
        maps = StockMaps(spec) if spec.stock_body else ShrinkingMaps(spec, backbone_weights)
        self.backbone, self._shapes = maps, default_box_shapes(spec)
        shape = maps.channels, list(map(len, self._shapes)), len(spec.classes) + 1
        lite = spec.parsed_name.family == "ssdlite"
        norm = norm_layer(spec.head_norm, spec.norm_eps)
        self.head = SSDLiteHead(*shape, norm) if lite else SSDHead(*shape)
        for branch in (self.head.classification_head, self.head.regression_head):
            for number, block in enumerate(branch.module_list):
                final = FinalConv.replacing(block[-1] if lite else block, 0.0)
                if branch is self.head.classification_head:
                    assert final.bias is not None
                    final.bias.data[:: shape[2]] = -RARE  # The background.
                branch.module_list[number] = nn.Sequential(block[0], final) if lite else final
        self.class_layers = tuple(
            f"head.classification_head.module_list.{number}.{'1.' * lite}"
            for number in range(len(self._shapes))
        )
        self.eval()

    def levels(self, images: Images) -> list[Level]:
        """All the maps as one level."""
        pixels = self.normalised(images)
        maps = self.backbone(pixels)
        outputs = recomputed(self.head, maps, when=self.frugal)
        strides = VGG_STRIDES if self.spec.stock_body == "vgg" else [None] * len(maps)
        anchors = [
            default_boxes(shapes, level, pixels, stride)
            for shapes, level, stride in zip(self._shapes, maps, strides, strict=True)
        ]
        return [Level(torch.cat(anchors), outputs["cls_logits"], outputs["bbox_regression"])]

    def match(self, objects: Tensor, anchors: Tensor, levels: list[Level]) -> Tensor:
        iou = self.spec.positive_iou
        return matching.match(objects, anchors, iou, iou, keep_best=True)

    def losses(self, images: Images, targets: list[Target]) -> dict[str, Tensor]:
        (level,) = levels = self.levels(images)
        own = self.assign(levels, targets)
        goals = boxes.encode(own.objects, own.anchors, _WEIGHTS)
        box = functional.smooth_l1_loss(own.offsets, goals, reduction="none").sum(dim=1)
        slots = (own.labels + 1).clamp(min=0)
        errors = functional.cross_entropy(
            level.logits.float().flatten(0, 1), slots.flatten(), reduction="none"
        ).view_as(slots)
        # Of the background only the hardest counts. An image with no objects gives some too.
        positive, background = own.labels >= 0, own.labels == matching.BACKGROUND
        hardest = (errors * background).sort(dim=1, descending=True, stable=True).values
        wanted = _NEGATIVES_PER_POSITIVE * positive.sum(dim=1, keepdim=True).clamp(min=1)
        mined = torch.arange(slots.shape[1], device=slots.device) < wanted
        total = ((errors * positive + hardest * mined).sum(dim=1) * own.weights).sum()
        return self.weighted({"class": total, "box": (box * own.own_weights).sum()})

    def candidates(self, levels: list[Level], image: int, least: float, most: int) -> Candidates:
        (level,) = levels
        chances = level.logits[image].softmax(dim=1)[:, 1:].T
        scores, rows = boxes.best(chances, most)
        labels, places = (scores > least).nonzero().unbind(dim=1)
        rows = rows[labels, places]
        xyxy = boxes.decode(level.offsets[image, rows], level.anchors[rows], _WEIGHTS)
        return Candidates(xyxy, scores[labels, places], labels)
