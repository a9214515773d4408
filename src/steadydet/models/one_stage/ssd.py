"""SSD and SSDLite. With torchvision's own two bodies, the state dict is torchvision's."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.ssd import SSDHead
from torchvision.models.detection.ssdlite import SSDLiteHead

from steadydet.models import boxes, matching
from steadydet.models.anchors import VGG_STRIDES, Sides, default_box_shapes, default_boxes
from steadydet.models.detector import SOFTMAX_LAG, Features
from steadydet.models.norms import norm_layer
from steadydet.models.one_stage import base
from steadydet.models.one_stage.base import RARE, Assigned, Candidates, FinalConv, Level
from steadydet.models.one_stage.ssd_backbone import ShrinkingMaps, StockMaps
from steadydet.models.recompute import recomputed
from steadydet.models.spec import ModelSpec

_NEGATIVES_PER_POSITIVE = 3


class Ssd(base.OneStage):
    has_background = True
    competing_layers: Mapping[str, float] = {"classification_head.": SOFTMAX_LAG}
    box_weights = (10.0, 5.0)
    halves: Tensor  # Half of each default box's sides, as shares of the input.

    def __init__(self, spec: ModelSpec, backbone_weights: Path | None = None) -> None:
        super().__init__(spec)
        maps = (
            StockMaps(spec) if spec.one_stage.stock_body else ShrinkingMaps(spec, backbone_weights)
        )
        self.backbone, self._shapes = maps, default_box_shapes(spec)
        halves = (
            torch.tensor([shape for shapes in self._shapes for shape in shapes]).clamp(max=1) / 2
        )
        self.register_buffer("halves", halves, persistent=False)
        shape = maps.channels, list(map(len, self._shapes)), len(spec.classes) + 1
        lite = spec.parsed_name.family.name == "ssdlite"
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

    def features(self, pixels: Tensor) -> Features:
        def outputs_of(maps: list[Tensor]) -> Features:
            return base.by_cell(
                block(level)
                for branch in (self.head.classification_head, self.head.regression_head)
                for block, level in zip(branch.module_list, maps, strict=True)
            )

        return recomputed(outputs_of, self.backbone(pixels), when=self.frugal)

    def anchors_of(self, canvas: Sides, maps: list[Sides]) -> list[Tensor]:
        strides = VGG_STRIDES if self.spec.one_stage.stock_body == "vgg" else [None] * len(maps)
        halves = self.halves.split(list(map(len, self._shapes)))
        return [
            default_boxes(map_halves, canvas, cells, stride)
            for map_halves, cells, stride in zip(halves, maps, strides, strict=True)
        ]

    def match(self, objects: boxes.PaddedBoxes, anchors: Tensor, levels: list[Level]) -> Tensor:
        iou = self.spec.one_stage.positive_iou
        return matching.match(objects, anchors, iou, iou, keep_best=True)

    def loss_terms(self, levels: list[Level], assigned: Assigned) -> dict[str, Tensor]:
        goals = boxes.encode(assigned.objects, assigned.anchors, self.box_weights)
        box = functional.smooth_l1_loss(assigned.offsets, goals, reduction="none").sum(dim=1)
        slots = (assigned.labels + 1).clamp(min=0)
        errors = functional.cross_entropy(
            _all_logits(levels).float().flatten(0, 1), slots.flatten(), reduction="none"
        ).view_as(slots)
        # Of the background only the hardest counts. An image with no objects gives some too.
        positive, background = assigned.labels >= 0, assigned.labels == matching.BACKGROUND
        hardest = (errors * background).sort(dim=1, descending=True, stable=True).values
        wanted = _NEGATIVES_PER_POSITIVE * positive.sum(dim=1, keepdim=True).clamp(min=1)
        mined = torch.arange(slots.shape[1], device=slots.device) < wanted
        total = ((errors * positive + hardest * mined).sum(dim=1) * assigned.weights).sum()
        return {"class": total, "box": assigned.total(box)}

    def candidates(self, levels: list[Level], most: int) -> Candidates:
        scores, rows = boxes.best(_all_logits(levels).softmax(dim=2)[..., 1:].mT, most)
        labels = torch.arange(rows.shape[1], device=rows.device)[:, None].expand_as(rows)
        return Candidates(scores.flatten(1), rows.flatten(1), labels.flatten(1))


def _all_logits(levels: list[Level]) -> Tensor:
    return torch.cat([level.logits for level in levels], dim=1)
