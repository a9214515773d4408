"""The second stage: classify and refine each region, and draw its mask inside its box."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.faster_rcnn import (
    FastRCNNConvFCHead,
    FastRCNNPredictor,
    TwoMLPHead,
)
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import clip_boxes_to_image

from steadydet.core.sizes import round_up
from steadydet.models import boxes, matching
from steadydet.models.detector import Prediction, Target
from steadydet.models.norms import norm_layer
from steadydet.models.recompute import recomputed
from steadydet.models.roi_align import Pyramid
from steadydet.models.rpn import matched_boxes
from steadydet.models.spec import ModelSpec

_WEIGHTS = (10.0, 5.0)
_POSITIVE_IOU = 0.5
# Region counts are shapes too, and each new shape is remembered by allocators and kernel caches.
_BOX_MULTIPLE, _DEEP_BOX_MULTIPLE, _MASK_MULTIPLE = 64, 8, 8


class Regions(NamedTuple):
    """One image's sampled regions, positives first."""

    xyxy: Tensor
    matches: Tensor
    target: Target


class RegionHeads(nn.Module):
    """torchvision never uses the background's box and mask rows. With `spec.shared_rows` they are
    added to every class's, so that a rare class learns boxes and masks from the common ones.
    """

    def __init__(self, spec: ModelSpec, width: int, stage: nn.Module | None) -> None:
        """`width` is that of the maps. A backbone's last `stage` takes the box head's place."""
        super().__init__()
        self.spec, self.frugal = spec, False
        self.most_positives = max(int(spec.rois * spec.positive_share), 1)
        slots, features = len(spec.classes) + 1, spec.box_features  # Slot 0 is the background.
        norm, self._box_multiple = norm_layer(spec.head_norm, spec.norm_eps), _BOX_MULTIPLE
        if stage:
            features = [layer for layer in stage.modules() if isinstance(layer, nn.Conv2d)][
                -1
            ].out_channels
            self.box_head = nn.Sequential(stage, nn.AdaptiveAvgPool2d(1), nn.Flatten())
            self._box_multiple = _DEEP_BOX_MULTIPLE
        elif spec.parsed_name.v2:
            shape = (width, spec.box_pool, spec.box_pool)
            self.box_head = FastRCNNConvFCHead(shape, [width] * 4, [features], norm)
        else:
            self.box_head = TwoMLPHead(width * spec.box_pool**2, features)
        self.box_predictor = FastRCNNPredictor(features, slots)
        _start_small(self.box_predictor.cls_score, 0.01)
        _start_small(self.box_predictor.bbox_pred, 0.001)
        if spec.masks:
            hidden = spec.mask_channels or spec.channels
            self.mask_head = MaskRCNNHeads(width, [hidden] * spec.mask_convs, 1, norm)
            self.mask_predictor = MaskRCNNPredictor(hidden, hidden, slots)
            _start_small(self.mask_predictor.mask_fcn_logits, 0.001)

    def sample(self, proposals: Tensor, keys: Tensor, target: Target) -> Regions:
        """`keys` has a random number for each proposal, then for each object."""
        candidates = torch.cat([proposals, target.xyxy])
        matches = matching.match(
            target.xyxy, candidates, _POSITIVE_IOU, _POSITIVE_IOU, keep_best=False
        )
        matches = matching.ignore_crowds(matches, candidates, target.ignored_xyxy)
        rows, matches = matching.sample(matches, keys, self.spec.rois, self.most_positives)
        padding = (0, self.spec.rois - len(rows))
        matches = functional.pad(matches, padding, value=matching.IGNORED)
        return Regions(_pad_boxes(candidates[rows], self.spec.rois), matches, target)

    def box_losses(self, pyramid: Pyramid, batch: list[Regions]) -> dict[str, Tensor]:
        xyxy = torch.cat([regions.xyxy for regions in batch])
        matches = torch.stack([regions.matches for regions in batch])
        slots = torch.cat([_of_owners(r.target.labels + 1, r.matches) for r in batch])
        objects = torch.cat([matched_boxes(r.target, r.matches, r.xyxy) for r in batch])
        images = torch.arange(len(batch), device=xyxy.device).repeat_interleave(self.spec.rois)
        logits, deltas = self._classify(pyramid, xyxy, images)
        counted = matches != matching.IGNORED
        weights = (counted / counted.sum(dim=1, keepdim=True).clamp(min=1)).flatten()
        own_deltas = deltas.gather(1, slots[:, None, None].expand(-1, 1, 4))[:, 0]
        location = functional.smooth_l1_loss(
            own_deltas, boxes.encode(objects, xyxy, _WEIGHTS), beta=1 / 9, reduction="none"
        )
        return {
            "class": (functional.cross_entropy(logits, slots, reduction="none") * weights).sum(),
            "box": (location.sum(dim=1) * (slots > 0) * weights).sum(),
        }

    def mask_loss(self, pyramid: Pyramid, batch: list[Regions]) -> Tensor:
        parts = [
            _mask_examples(batch[image], rows, image, self.spec.mask_size)
            for image, rows in enumerate(_masked_rows(batch, self.spec.mask_rois))
        ]
        xyxy, images, slots, goals, weights = map(torch.cat, zip(*parts, strict=True))
        logits = self._draw(pyramid, xyxy, images, slots)
        errors = functional.binary_cross_entropy_with_logits(logits, goals, reduction="none")
        errors = errors.mean(dim=(1, 2))
        if self.spec.dice_weight:  # Without it, a thin object's mask stays empty for a long time.
            chances = logits.sigmoid()
            shared, both = (chances * goals).sum(dim=(1, 2)), (chances + goals).sum(dim=(1, 2))
            errors = errors + self.spec.dice_weight * (1 - (2 * shared + 1) / (both + 1))
        return (errors * weights).sum()

    def detect(
        self,
        pyramid: Pyramid,
        image: int,
        proposals: Tensor,
        size: tuple[int, int],
        max_dets: int,
        worst_case: bool,
    ) -> Prediction:
        logits, deltas = self._classify(pyramid, proposals, _in_image(image, proposals))
        chances = logits.softmax(dim=1)[:, 1:]
        likely = chances > self.spec.score_threshold
        if worst_case:
            likely |= chances == chances.amax(dim=1, keepdim=True)
        rows, labels = likely.nonzero().unbind(dim=1)
        xyxy = boxes.decode(deltas[rows, labels + 1], proposals[rows], _WEIGHTS)
        xyxy, scores = clip_boxes_to_image(xyxy, size), chances[rows, labels]
        usable = boxes.has_size(xyxy, 1e-2).nonzero()[:, 0]
        found = xyxy[usable], scores[usable], labels[usable]
        kept = usable[boxes.suppress(*found, self.spec.nms_iou, max_dets)]
        xyxy, labels, masks = xyxy[kept], labels[kept], None
        if self.spec.masks:
            masks = self._draw(pyramid, xyxy, _in_image(image, xyxy), labels + 1).sigmoid()
        return Prediction(xyxy, labels, scores[kept], masks)

    def _classify(self, pyramid: Pyramid, xyxy: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        def describe(xyxy: Tensor, images: Tensor) -> Tensor:
            return self.box_head(pyramid.pool(xyxy, images, self.spec.box_pool))

        features = self._in_pieces(describe, self._box_multiple, xyxy, images)
        # Half precision would round scores into ties, and move large boxes by whole pixels.
        with torch.autocast(xyxy.device.type, enabled=False):
            logits, deltas = self.box_predictor(features.float())
        deltas = deltas.unflatten(1, (-1, 4))
        return logits, deltas + deltas[:, :1] if self.spec.shared_rows else deltas

    def _draw(self, pyramid: Pyramid, xyxy: Tensor, images: Tensor, slots: Tensor) -> Tensor:
        """Mask logits for each region's own class only."""
        last, size = self.mask_predictor.mask_fcn_logits, self.spec.mask_size
        half = (size + 1) // 2

        def draw(xyxy: Tensor, images: Tensor, slots: Tensor) -> Tensor:
            features = self.mask_head(pyramid.pool(xyxy, images, half))
            features = self.mask_predictor.conv5_mask(features).relu_()
            pixels = features.permute(0, 2, 3, 1).flatten(1, 2)
            # Unlike indexing, index_select adds its gradients in a fixed order on a CPU.
            weight, bias = last.weight.index_select(0, slots), last.bias.index_select(0, slots)
            if self.spec.shared_rows:
                weight, bias = weight + last.weight[0], bias + last.bias[0]
            logits = torch.bmm(pixels, weight[..., 0]).float() + bias[:, None, None]
            logits = logits.view(-1, 1, 2 * half, 2 * half)
            return (functional.interpolate(logits, size, mode="bilinear") if size % 2 else logits)[
                :, 0
            ]

        return self._in_pieces(draw, _MASK_MULTIPLE, xyxy, images, slots)

    def _in_pieces(
        self, head: Callable[..., Tensor], multiple: int, xyxy: Tensor, *columns: Tensor
    ) -> Tensor:
        """Run a head over regions, padded to a multiple, and in pieces where that saves memory."""
        count = xyxy.shape[0]
        if torch.compiler.is_exporting():  # One spare region, as runtimes stumble over none.
            filled = [functional.pad(column, (0, 1)) for column in columns]
            return head(_pad_boxes(xyxy, count + 1), *filled)[:count]
        padded = piece = round_up(max(count, 1), multiple)
        if self.frugal:
            piece = 2 * multiple
        elif xyxy.is_cpu or not torch.is_grad_enabled():  # Training on a GPU wants few calls.
            piece = 4 * multiple
        filled = [functional.pad(column, (0, padded - count)) for column in columns]
        pieces = zip(*(t.split(piece) for t in (_pad_boxes(xyxy, padded), *filled)), strict=True)
        return torch.cat([recomputed(head, *inputs, when=self.frugal) for inputs in pieces])[:count]


def mask_targets(grids: Tensor, objects: Tensor, regions: Tensor, size: int) -> Tensor:
    """Resample each mask from a grid over its object's box to one over its region."""
    if not len(grids):
        return regions.new_zeros((0, size, size))
    steps = (torch.arange(size, device=regions.device) + 0.5) / size
    centres = regions[:, :2, None] + steps * (regions[:, 2:] - regions[:, :2])[:, :, None]
    within = (centres - objects[:, :2, None]) / (objects[:, 2:] - objects[:, :2])[:, :, None]
    xs, ys = (2 * within - 1).unbind(dim=1)
    points = torch.stack(torch.broadcast_tensors(xs[:, None, :], ys[:, :, None]), dim=3)
    return functional.grid_sample(grids[:, None].float(), points, align_corners=False)[:, 0]


def _masked_rows(batch: list[Regions], most: int) -> list[Tensor]:
    """For each image, its first regions whose objects have masks. They are in random order."""
    wanted = torch.stack([_of_owners(r.target.has_mask, r.matches) for r in batch])
    order = wanted.int().argsort(dim=1, descending=True, stable=True)
    counts = wanted.sum(dim=1).tolist()
    return [rows[: min(count, most)] for rows, count in zip(order, counts, strict=True)]


def _mask_examples(regions: Regions, rows: Tensor, image: int, size: int) -> tuple[Tensor, ...]:
    target = regions.target
    xyxy, owners = regions.xyxy[rows], regions.matches[rows]
    goals = mask_targets(target.masks[owners], target.xyxy[owners], xyxy, size)
    weights = xyxy.new_full((len(rows),), 1 / max(len(rows), 1))
    return xyxy, _in_image(image, xyxy), target.labels[owners] + 1, goals, weights


def _of_owners(column: Tensor, matches: Tensor) -> Tensor:
    """Each region's object's value; 0 for the background and for padding."""
    return functional.pad(column, (1, 0))[(matches + 1).clamp(min=0)]


def _pad_boxes(xyxy: Tensor, count: int) -> Tensor:
    filler = xyxy.new_zeros((count - xyxy.shape[0], 4))
    filler[:, 2:] = 1
    return torch.cat([xyxy, filler])


def _in_image(image: int, xyxy: Tensor) -> Tensor:
    return torch.full(xyxy.shape[:1], image, device=xyxy.device)


def _start_small(layer: nn.Linear | nn.Conv2d, deviation: float) -> None:
    """New last layers start near zero, so their first gradients do not wreck what is pretrained."""
    nn.init.normal_(layer.weight, std=deviation)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
