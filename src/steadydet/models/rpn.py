"""The region proposal network: torchvision's head and anchors, with our matching and sampling."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import Conv2dNormActivation, clip_boxes_to_image

from steadydet.models import boxes, matching
from steadydet.models.anchors import anchor_generator, grid_anchors
from steadydet.models.detector import Target
from steadydet.models.norms import group_norm
from steadydet.models.recompute import recomputed
from steadydet.models.spec import ModelSpec

_LEVELS = 5
_WEIGHTS = (1.0, 1.0)
_POSITIVE_IOU, _NEGATIVE_IOU = 0.7, 0.3
_SINGLE_MAP_CANDIDATES = 6000  # Before NMS, where one map stands for all sizes.


class AnchorScores(NamedTuple):
    """One image's anchors over all levels."""

    anchors: Tensor
    logits: Tensor
    deltas: Tensor
    level_sizes: list[int]


class ProposalNetwork(nn.Module):
    def __init__(self, spec: ModelSpec, width: int) -> None:
        super().__init__()
        name, hidden = spec.parsed_name, spec.rpn_channels or width
        self.anchor_generator = anchor_generator(spec, 1 if name.single_map else _LEVELS)
        anchors = self.anchor_generator.num_anchors_per_location()[0]
        self.head = RPNHead(hidden, anchors, conv_depth=1 + name.v2)
        if (
            hidden != width or name.single_map
        ):  # A backbone's own map, which no norm has brought to a known scale.
            self.head.conv[0] = Conv2dNormActivation(
                width, hidden, norm_layer=group_norm, dilation=1 + (name.variant == "atrous")
            )
        self.frugal = False

    def forward(self, images: Tensor, features: list[Tensor]) -> list[AnchorScores]:
        logits, deltas = recomputed(self.head, features, when=self.frugal)
        anchors = grid_anchors(self.anchor_generator, images, logits)
        level_sizes = [level[0].numel() for level in logits]
        return [
            AnchorScores(anchors, image_logits[:, 0], image_deltas, level_sizes)
            for image_logits, image_deltas in zip(_rows(logits, 1), _rows(deltas, 4), strict=True)
        ]


@torch.no_grad()
def propose(
    scores: AnchorScores, size: tuple[int, int], count: int, spec: ModelSpec
) -> tuple[Tensor, Tensor]:
    """The best `count` boxes after NMS within each level, and the anchors that they came from."""
    parts, first_row = [], 0
    candidates = max(count, _SINGLE_MAP_CANDIDATES * spec.parsed_name.single_map)
    for level, logits in enumerate(scores.logits.split(scores.level_sizes)):
        rows = boxes.best(logits, candidates)[1]
        parts.append((rows + first_row, torch.full_like(rows, level)))
        first_row = first_row + logits.shape[0]
    rows, levels = map(torch.cat, zip(*parts, strict=True))
    xyxy = boxes.decode(scores.deltas[rows], scores.anchors[rows], _WEIGHTS)
    xyxy = clip_boxes_to_image(xyxy, size)
    # A box with no area becomes a worse copy of the best one, which NMS drops. Picking out the
    # others would wait for the GPU.
    usable = boxes.has_size(xyxy, 1e-3)
    chances = torch.where(usable, scores.logits[rows].sigmoid(), -1)
    top = chances.argmax(dim=0, keepdim=True)
    unit = (torch.arange(4, device=xyxy.device) // 2).float()  # For when none is even finite.
    xyxy = torch.where(usable[:, None], xyxy, torch.where(usable[top, None], xyxy[top], unit))
    levels = torch.where(usable, levels, levels[top])
    kept = boxes.suppress(xyxy, chances, levels, spec.rpn_nms_iou, count)
    return xyxy[kept], rows[kept]


def proposal_losses(
    scores: AnchorScores, target: Target, keys: Tensor, spec: ModelSpec
) -> dict[str, Tensor]:
    matches = matching.match(
        target.xyxy, scores.anchors, _POSITIVE_IOU, _NEGATIVE_IOU, keep_best=True
    )
    matches = matching.ignore_crowds(matches, scores.anchors, target.ignored_xyxy)
    positives = max(int(spec.rpn_samples * spec.rpn_positive_share), 1)
    rows, matches = matching.sample(matches, keys, spec.rpn_samples, positives)
    positive, counted = matches >= 0, matches != matching.IGNORED
    anchors = scores.anchors[rows]
    goals = boxes.encode(matched_boxes(target, matches, anchors), anchors, _WEIGHTS)
    objectness = functional.binary_cross_entropy_with_logits(
        scores.logits[rows], positive.float(), reduction="none"
    )
    location = functional.smooth_l1_loss(scores.deltas[rows], goals, beta=1 / 9, reduction="none")
    total = counted.sum().clamp(min=1)
    return {
        "rpn_class": (objectness * counted).sum() / total,
        "rpn_box": (location.sum(dim=1) * positive).sum() / total,
    }


def matched_boxes(target: Target, matches: Tensor, candidates: Tensor) -> Tensor:
    """Each positive's object; the others get themselves, which keeps their targets finite."""
    if not len(target.xyxy):
        return candidates
    return torch.where(matches[:, None] >= 0, target.xyxy[matches.clamp(min=0)], candidates)


def _rows(levels: list[Tensor], width: int) -> Tensor:
    """[images, anchors, width] in float32, from maps of [images, ratios * width, y, x]."""
    flat = [level.permute(0, 2, 3, 1).reshape(len(level), -1, width) for level in levels]
    return torch.cat(flat, dim=1).float()
