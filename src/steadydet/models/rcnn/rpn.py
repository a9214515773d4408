"""The region proposal network: torchvision's head and anchors, with our matching and sampling."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import Conv2dNormActivation

from steadydet.models import boxes, matching
from steadydet.models.anchors import GridAnchors, Sides
from steadydet.models.batch import BatchTargets
from steadydet.models.norms import group_norm
from steadydet.models.rcnn import sampling
from steadydet.models.recompute import recomputed
from steadydet.models.spec import ModelSpec

_LEVELS = 5
BOX_WEIGHTS = (1.0, 1.0)
IOU_LIMITS = (0.7, 0.3)  # For a positive anchor, and for a negative one.


class AnchorScores(NamedTuple):
    """A micro-batch's anchors over all levels."""

    anchors: Tensor  # [anchors, 4]
    logits: Tensor  # [images, anchors]
    deltas: Tensor  # [images, anchors, 4]
    level_sizes: list[int]


class ProposalNetwork(nn.Module):
    def __init__(self, spec: ModelSpec, width: int) -> None:
        super().__init__()
        self._spec = spec
        name, hidden = spec.parsed_name, spec.rcnn.rpn_channels or width
        self.anchors = GridAnchors(spec, 1 if name.single_map else _LEVELS)
        self.head = RPNHead(hidden, self.anchors.per_cell, conv_depth=1 + name.v2)
        # In both cases the input is a raw backbone map, whose scale no norm has fixed.
        if hidden != width or name.single_map:
            self.head.conv[0] = Conv2dNormActivation(
                width, hidden, norm_layer=group_norm, dilation=1 + (name.variant == "atrous")
            )
        # With one plain convolution, an anchor's outputs depend on nine cells alone. The losses
        # then redo those of their few anchors, and no gradient passes over the whole maps.
        self._is_local = hidden == width and not (name.single_map or name.v2)
        self.frugal = False

    def forward(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The logits and deltas of `AnchorScores`."""
        is_redone = self._is_local and torch.is_grad_enabled()
        with torch.no_grad() if is_redone else nullcontext():
            logits, deltas = recomputed(self.head, maps, when=self.frugal)
        return by_anchor(logits, 1)[..., 0], by_anchor(deltas, 4)

    def scores(
        self, canvas: Sides, maps: list[Tensor], logits: Tensor, deltas: Tensor
    ) -> AnchorScores:
        levels = self.anchors(canvas, [level.shape[2:] for level in maps])
        return AnchorScores(torch.cat(levels), logits, deltas, [level.shape[0] for level in levels])

    def losses(
        self, maps: list[Tensor], scores: AnchorScores, targets: BatchTargets
    ) -> dict[str, Tensor]:
        """Summed over the images."""
        anchors = scores.anchors
        matches = matching.match(targets.objects, anchors, *IOU_LIMITS, keep_best=True)
        rows, matches, goals = sample_anchors(anchors, matches, targets, self._spec, BOX_WEIGHTS)
        if self._is_local:
            logits, deltas = self._outputs_at(maps, rows)
        else:
            logits, deltas = scores.logits.gather(1, rows), boxes.take_rows(scores.deltas, rows)
        return proposal_losses(logits, deltas, matches, goals, 1 / 9)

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


def proposal_losses(
    logits: Tensor, deltas: Tensor, matches: Tensor, goals: Tensor, huber_delta: float
) -> dict[str, Tensor]:
    """For the sampled anchors, summed over the images."""
    positive, counted = matches >= 0, matches != matching.IGNORED
    objectness = functional.binary_cross_entropy_with_logits(
        logits, positive.float(), reduction="none"
    )
    location = functional.smooth_l1_loss(deltas, goals, beta=huber_delta, reduction="none")
    totals = counted.sum(dim=1, keepdim=True).clamp(min=1)
    return {
        "rpn_class": (objectness * counted / totals).sum(),
        "rpn_box": (location.sum(dim=2) * positive / totals).sum(),
    }


def sample_anchors(
    anchors: Tensor, matches: Tensor, targets: BatchTargets, spec: ModelSpec, weights: boxes.Weights
) -> tuple[Tensor, ...]:
    """The rows of the anchors to learn from, their matches, and the deltas to aim at."""
    matches = matching.ignore_crowds(matches, anchors, targets.crowds)
    keys = sampling.random_keys(targets.seeds, torch.arange(len(anchors), device=anchors.device))
    positives = max(int(spec.rcnn.rpn_samples * spec.rcnn.rpn_positive_share), 1)
    rows, matches = sampling.sample(matches, keys, spec.rcnn.rpn_samples, positives)
    chosen = anchors[rows]
    objects = matching.matched_boxes(targets.objects, matches, chosen)
    return rows, matches, boxes.encode(objects, chosen, weights)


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


def by_anchor(levels: list[Tensor], width: int) -> Tensor:
    """[images, anchors, width] in float32, from maps of [images, ratios * width, y, x]."""
    flat = [level.permute(0, 2, 3, 1).reshape(level.shape[0], -1, width) for level in levels]
    return torch.cat(flat, dim=1).float()
