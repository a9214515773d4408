"""From the scores of a micro-batch's anchors to the boxes that the second stage looks at."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steadydet.models import boxes
from steadydet.models.rcnn.rpn import BOX_WEIGHTS, AnchorScores
from steadydet.models.spec import ModelSpec
from steadydet.models.suppression import suppress, survivors

_SINGLE_MAP_CANDIDATES = 6000  # Before NMS, where one map stands for all sizes.


class Proposals(NamedTuple):
    """Each field is [images, count, ...], best first."""

    xyxy: Tensor
    anchor_rows: Tensor
    present: Tensor  # False for the padding, where NMS left too few.


@torch.no_grad()
def propose(
    scores: AnchorScores, limits: Tensor, count: int, spec: ModelSpec, *, exact: bool
) -> Proposals:
    """The best `count` boxes of each image, after NMS within each level.

    `limits` is `Images.limits`, and `exact` is explained in `suppression.survivors`.
    """
    level_rows, first_row = [], 0
    candidates = max(count, _SINGLE_MAP_CANDIDATES * spec.parsed_name.single_map)
    for size in scores.level_sizes:  # `split` would export as a sequence, which runtimes mishandle.
        logits = scores.logits.narrow(1, first_row, size)
        level_rows.append(boxes.best(logits, candidates)[1] + first_row)
        first_row = first_row + size
    rows = torch.cat(level_rows, dim=1)
    network, logits = spec.tensorflow, scores.logits.gather(1, rows)
    weights = network.box_weights if network else BOX_WEIGHTS
    xyxy = boxes.decode(boxes.take_rows(scores.deltas, rows), scores.anchors[rows], weights)
    if clips_first := not network or network.clips_before_nms:
        xyxy = boxes.clip(xyxy, limits[:, None])
    # A NaN fails both tests, and an anchor with a logit of -inf is ruled out.
    usable, chances = boxes.has_size(xyxy, 1e-3) & (logits > -torch.inf), logits.sigmoid()
    if xyxy.is_cpu:  # torchvision's NMS compares far fewer pairs.
        chances = _suppressed_by_image(
            xyxy, chances, usable, level_rows, spec.rcnn.rpn_nms_iou, count
        )
    else:
        lengths = [level.shape[1] for level in level_rows]
        lists = _by_level(xyxy, lengths), _by_level(usable, lengths)
        kept = survivors(*lists, spec.rcnn.rpn_nms_iou, exact=exact)
        kept = torch.cat([kept[:, level, :length] for level, length in enumerate(lengths)], dim=1)
        chances = torch.where(kept, chances, -1)
    chances, places = boxes.best(chances, count)
    xyxy, present = boxes.take_rows(xyxy, places), chances >= 0
    if not clips_first:
        xyxy = boxes.clip(xyxy, limits[:, None])
        present = present & boxes.has_size(xyxy, 1e-3)
    return Proposals(xyxy, rows.gather(1, places), present)


def _by_level(column: Tensor, lengths: list[int]) -> Tensor:
    """From [images, all candidates, ...] to [images, levels, candidates, ...], padded."""
    levels = column.transpose(0, 1).split(lengths)
    return pad_sequence(list(levels), batch_first=True).movedim(2, 0).contiguous()


def _suppressed_by_image(
    xyxy: Tensor, chances: Tensor, usable: Tensor, level_rows: list[Tensor], iou: float, most: int
) -> Tensor:
    """`chances`, with -1 for the boxes that are not kept."""
    levels = torch.cat([torch.full_like(rows[0], level) for level, rows in enumerate(level_rows)])
    images, places = usable.nonzero().unbind(dim=1)
    columns = images, xyxy[images, places], chances[images, places], levels[places]
    kept = suppress(*columns, xyxy.shape[0], iou, most)
    images, places = images[kept], places[kept]
    return torch.full_like(chances, -1).index_put((images, places), chances[images, places])
