"""Non-maximum suppression (NMS): image by image, or of many lists at once."""

import itertools

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from steadydet.models.boxes import area
from steadydet.models.scratch import items_at_once

_BYTES_PER_PAIR = 16
_ROUNDS = 11  # Odd, so that an unsettled box is kept; see `_settled`.


def suppress(
    images: Tensor,
    xyxy: Tensor,
    scores: Tensor,
    labels: Tensor,
    image_count: int,
    iou: float,
    most: int,
) -> Tensor:
    """The rows of each image's best `most` boxes that NMS leaves, within each label.

    `images` gives each row's image, and never falls.
    """
    if torch.compiler.is_exporting():  # See `exporting.operators`.
        is_in_image = images == torch.arange(image_count)[:, None]
        return torch.ops.steadydet.suppress(xyxy, scores.where(is_in_image, -1), labels, iou, most)
    rows = torch.arange(len(images), device=images.device)
    parts = by_image(images, image_count, rows, xyxy, scores, labels)
    return torch.cat([rows[batched_nms(*columns, iou)[:most]] for rows, *columns in parts])


def by_image(images: Tensor, image_count: int, *columns: Tensor) -> list[tuple[Tensor, ...]]:
    if image_count == 1:  # Reading the lengths would wait for the device.
        return [columns]
    numbers = torch.arange(image_count, device=images.device)
    lengths = (images == numbers[:, None]).sum(dim=1).tolist()
    return list(zip(*(column.split(lengths) for column in columns), strict=True))


def survivors(xyxy: Tensor, usable: Tensor, iou: float, *, exact: bool) -> Tensor:
    """Which boxes NMS leaves in each list. `xyxy` is [images, lists, boxes, 4], best first.

    torchvision's kernel takes one list and waits for the GPU. This takes all of them, a block of
    boxes at a time: it settles the block, whose survivors then remove later boxes.
    Only `exact` waits for the device; see `_settled`.
    """
    lists, count = usable.flatten(0, 1).shape
    low, high = xyxy.flatten(0, 1).movedim(-1, 0).contiguous().split(2)
    # IoU passes `iou` when the intersection passes the sum of the two boxes' shares.
    shares = area(xyxy).view(lists, count) * (iou / (1 + iou))
    alive = usable.view(lists, 1, count).half()
    step = items_at_once(lists * count * _BYTES_PER_PAIR, len(xyxy), xyxy)
    step -= step % 8 * (step > 8)  # Half-precision kernels want aligned rows.
    with torch.autocast(xyxy.device.type, enabled=False):
        for first in range(0, count, step):
            block, rest = slice(first, first + step), slice(first, None)
            bounds = low[:, :, block, None], high[:, :, block, None]
            sides = high[:, :, None, rest].clamp(*bounds).sub_(low[:, :, None, rest].clamp(*bounds))
            excess = sides[0].mul_(sides[1]).sub_(shares[:, block, None])
            beats = torch.gt(excess, shares[:, None, rest], out=alive.new_empty(excess.shape))
            del sides, excess
            kept = _settled(alive[..., block], beats.triu_(1)[..., :step], exact)
            alive[..., rest] = _unbeaten(alive[..., rest], kept, beats)
    return alive.view_as(usable).bool()


def _settled(contenders: Tensor, beats: Tensor, exact: bool) -> Tensor:
    """Repeat "keep what no kept box beats", whose fixed point is what NMS leaves.

    Each round settles one more link of every chain in which a box beats the next. Knowing when
    to stop takes a wait, so unless `exact` the rounds are fixed, and the far end of a longer
    chain keeps a few boxes that NMS would drop.
    """
    kept = contenders
    for rounds in itertools.count(1):
        before, kept = kept, _unbeaten(contenders, kept, beats)
        if rounds % _ROUNDS == 0 and (not exact or kept.equal(before)):
            break
    return kept


def _unbeaten(contenders: Tensor, kept: Tensor, beats: Tensor) -> Tensor:
    return torch.baddbmm(contenders, kept, beats, alpha=-1).clamp_(min=0)
