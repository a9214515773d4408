"""The region proposal network: torchvision's head and anchors, with our matching and sampling."""

from contextlib import nullcontext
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
        self._spec = spec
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
        # With one plain convolution, an anchor's outputs depend on nine cells alone. The losses
        # then redo those of their few anchors, and no gradient passes over the whole maps.
        self._is_local = hidden == width and not (name.single_map or name.v2)
        self.frugal = False

    def forward(self, images: Tensor, features: list[Tensor]) -> list[AnchorScores]:
        is_redone = self._is_local and torch.is_grad_enabled()
        with torch.no_grad() if is_redone else nullcontext():
            logits, deltas = recomputed(self.head, features, when=self.frugal)
        anchors = grid_anchors(self.anchor_generator, images, logits)
        level_sizes = [level[0].numel() for level in logits]
        return [
            AnchorScores(anchors, image_logits[:, 0], image_deltas, level_sizes)
            for image_logits, image_deltas in zip(_rows(logits, 1), _rows(deltas, 4), strict=True)
        ]

    def losses(
        self,
        features: list[Tensor],
        scores: list[AnchorScores],
        targets: list[Target],
        keys: list[Tensor],
    ) -> dict[str, Tensor]:
        """Summed over the images. `keys` has a random number for each anchor of each."""
        anchors = scores[0].anchors
        samples = [_sample(anchors, *own, self._spec) for own in zip(targets, keys, strict=True)]
        rows, matches, goals = map(torch.stack, zip(*samples, strict=True))
        if self._is_local:
            logits, deltas = self._outputs_at(features, rows)
        else:
            logits = torch.stack([s.logits[own] for s, own in zip(scores, rows, strict=True)])
            deltas = torch.stack([s.deltas[own] for s, own in zip(scores, rows, strict=True)])
        positive, counted = matches >= 0, matches != matching.IGNORED
        objectness = functional.binary_cross_entropy_with_logits(
            logits, positive.float(), reduction="none"
        )
        location = functional.smooth_l1_loss(deltas, goals, beta=1 / 9, reduction="none")
        totals = counted.sum(dim=1, keepdim=True).clamp(min=1)
        return {
            "rpn_class": (objectness * counted / totals).sum(),
            "rpn_box": (location.sum(dim=2) * positive / totals).sum(),
        }

    def _outputs_at(self, features: list[Tensor], rows: Tensor) -> tuple[Tensor, Tensor]:
        """What the head gives for the anchors in `rows`, which is [images, count]."""
        head, shapes = self.head, self.head.cls_logits.out_channels
        with torch.autocast(rows.device.type, enabled=False):
            hidden = _applied(head.conv[0][0], _patches(features, rows // shapes).float()).relu()
            logits = _applied(head.cls_logits, hidden)[..., None]
            deltas = _applied(head.bbox_pred, hidden).unflatten(2, (shapes, 4))
        shape = (rows % shapes)[:, :, None, None]
        own_deltas = deltas.gather(2, shape.expand(-1, -1, 1, 4))[:, :, 0]
        return logits.gather(2, shape)[:, :, 0, 0], own_deltas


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


def _sample(anchors: Tensor, target: Target, keys: Tensor, spec: ModelSpec) -> tuple[Tensor, ...]:
    """The rows of the anchors to learn from, their matches, and the deltas to aim at."""
    matches = matching.match(target.xyxy, anchors, _POSITIVE_IOU, _NEGATIVE_IOU, keep_best=True)
    matches = matching.ignore_crowds(matches, anchors, target.ignored_xyxy)
    positives = max(int(spec.rpn_samples * spec.rpn_positive_share), 1)
    rows, matches = matching.sample(matches, keys, spec.rpn_samples, positives)
    chosen = anchors[rows]
    return rows, matches, boxes.encode(matched_boxes(target, matches, chosen), chosen, _WEIGHTS)


def matched_boxes(target: Target, matches: Tensor, candidates: Tensor) -> Tensor:
    """Each positive's object; the others get themselves, which keeps their targets finite."""
    if not len(target.xyxy):
        return candidates
    return torch.where(matches[:, None] >= 0, target.xyxy[matches.clamp(min=0)], candidates)


def _patches(features: list[Tensor], cells: Tensor) -> Tensor:
    """[images, count, 9 * channels]: what lies around each cell, numbered through all levels."""
    tables, around = [features[0].new_zeros((1, features[0].shape[1]))], []  # Row 0 is padding.
    for level in features:
        first = sum(map(len, tables))
        tables.append(level.permute(0, 2, 3, 1).flatten(0, 2))
        grid = torch.arange(first, first + len(tables[-1]), device=cells.device)
        grid = functional.pad(grid.view(len(level), *level.shape[2:]), (1, 1, 1, 1))
        around.append(grid.unfold(1, 3, 1).unfold(2, 3, 1).reshape(len(level), -1, 9))
    rows = torch.cat(around, dim=1).gather(1, cells[:, :, None].expand(-1, -1, 9))
    return torch.cat(tables).index_select(0, rows.flatten()).view(*cells.shape, -1)


def _applied(layer: nn.Conv2d, patches: Tensor) -> Tensor:
    return functional.linear(patches, layer.weight.permute(0, 2, 3, 1).flatten(1), layer.bias)


def _rows(levels: list[Tensor], width: int) -> Tensor:
    """[images, anchors, width] in float32, from maps of [images, ratios * width, y, x]."""
    flat = [level.permute(0, 2, 3, 1).reshape(len(level), -1, width) for level in levels]
    return torch.cat(flat, dim=1).float()
