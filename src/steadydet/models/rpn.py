"""The region proposal network: torchvision's head and anchors, with our matching and sampling."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import clip_boxes_to_image, nms

from steadydet.models import boxes, matching
from steadydet.models.detector import Target
from steadydet.models.recompute import recomputed
from steadydet.models.spec import ModelSpec

_RATIOS = (0.5, 1.0, 2.0)
_LEVELS = 5
_WEIGHTS = (1.0, 1.0)
_SAMPLES = 256
_POSITIVE_IOU, _NEGATIVE_IOU, _NMS_IOU = 0.7, 0.3, 0.7


class AnchorScores(NamedTuple):
    """One image's anchors over all levels."""

    anchors: Tensor
    logits: Tensor
    deltas: Tensor
    level_sizes: list[int]


class ProposalNetwork(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        sizes = tuple((spec.anchor_size << level,) for level in range(_LEVELS))
        self.anchor_generator = AnchorGenerator(sizes, (_RATIOS,) * _LEVELS)
        self.head = RPNHead(spec.channels, len(_RATIOS), conv_depth=1 + spec.parsed_name.v2)
        self.frugal = False

    def forward(self, images: Tensor, features: list[Tensor]) -> list[AnchorScores]:
        logits, deltas = recomputed(self.head, features, when=self.frugal)
        # The generator copies the maps' dtype, and anchors need float32.
        grids = [images.new_empty((0, *level.shape[-2:]), dtype=torch.float32) for level in logits]
        (anchors,) = self.anchor_generator(ImageList(images, [images.shape[-2:]]), grids)
        level_sizes = [level[0].numel() for level in logits]
        return [
            AnchorScores(anchors, image_logits[:, 0], image_deltas, level_sizes)
            for image_logits, image_deltas in zip(_rows(logits, 1), _rows(deltas, 4), strict=True)
        ]


@torch.no_grad()
def propose(scores: AnchorScores, size: tuple[int, int], count: int) -> tuple[Tensor, Tensor]:
    """The best `count` boxes after NMS within each level, and the anchors that they came from."""
    kept_boxes, kept_rows, first_row = [], [], 0
    for logits in scores.logits.split(scores.level_sizes):
        top, rows = logits.topk(min(count, len(logits)))
        rows, first_row = rows + first_row, first_row + len(logits)
        xyxy = boxes.decode(scores.deltas[rows], scores.anchors[rows], _WEIGHTS)
        xyxy = clip_boxes_to_image(xyxy, size)
        usable = boxes.has_size(xyxy, 1e-3).nonzero()[:, 0]
        kept = usable[nms(xyxy[usable], top[usable].sigmoid(), _NMS_IOU)]
        kept_boxes.append(xyxy[kept])
        kept_rows.append(rows[kept])
    rows = torch.cat(kept_rows)
    best = scores.logits[rows].sigmoid().sort(descending=True, stable=True).indices[:count]
    return torch.cat(kept_boxes)[best], rows[best]


def proposal_losses(scores: AnchorScores, target: Target, keys: Tensor) -> dict[str, Tensor]:
    matches = matching.match(
        target.xyxy, scores.anchors, _POSITIVE_IOU, _NEGATIVE_IOU, keep_best=True
    )
    matches = matching.ignore_crowds(matches, scores.anchors, target.ignored_xyxy)
    rows, matches = matching.sample(matches, keys, _SAMPLES, _SAMPLES // 2)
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
