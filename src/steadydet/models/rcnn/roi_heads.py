"""The second stage: classify and refine each region, and draw its mask inside its box."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.faster_rcnn import (
    FastRCNNConvFCHead,
    FastRCNNPredictor,
    TwoMLPHead,
)
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor

from steadydet.models import boxes
from steadydet.models.detection_rows import DetectionRows
from steadydet.models.norms import norm_layer
from steadydet.models.rcnn.proposals import Proposals
from steadydet.models.rcnn.roi_targets import MASK_MULTIPLE
from steadydet.models.rcnn.second_stage import (
    BOX_MULTIPLE,
    BOX_WEIGHTS,
    DEEP_BOX_MULTIPLE,
    Maps,
    SecondStage,
    start_small,
)
from steadydet.models.spec import ModelSpec


class RegionHeads(SecondStage):
    """torchvision never uses the background's box and mask rows. With `shared_rows` they are
    added to every class's, so that a rare class learns boxes and masks from the common ones.
    """

    def __init__(self, spec: ModelSpec, width: int, stage: nn.Module | None) -> None:
        """`width` is that of the maps. A backbone's last `stage` takes the box head's place."""
        super().__init__(spec)
        slots, features = len(spec.classes) + 1, spec.rcnn.box_features  # Slot 0 is the background.
        norm, self._box_multiple = norm_layer(spec.head_norm, spec.norm_eps), BOX_MULTIPLE
        if stage:
            convolutions = [layer for layer in stage.modules() if isinstance(layer, nn.Conv2d)]
            features = convolutions[-1].out_channels
            self.box_head = nn.Sequential(stage, nn.AdaptiveAvgPool2d(1), nn.Flatten())
            self._box_multiple = DEEP_BOX_MULTIPLE
        elif spec.parsed_name.v2:
            shape = (width, spec.rcnn.box_pool, spec.rcnn.box_pool)
            self.box_head = FastRCNNConvFCHead(shape, [width] * 4, [features], norm)
        else:
            self.box_head = TwoMLPHead(width * spec.rcnn.box_pool**2, features)
        self.box_predictor = FastRCNNPredictor(features, slots)
        start_small(self.box_predictor.cls_score, 0.01)
        start_small(self.box_predictor.bbox_pred, 0.001)
        if spec.masks:
            hidden = spec.rcnn.mask_channels or spec.channels
            self.mask_head = MaskRCNNHeads(width, [hidden] * spec.rcnn.mask_convs, 1, norm)
            self.mask_predictor = MaskRCNNPredictor(hidden, hidden, slots)
            start_small(self.mask_predictor.mask_fcn_logits, 0.001)

    def detect(
        self,
        pyramid: Maps,
        proposals: Proposals,
        limits: Tensor,
        max_dets: int,
        worst_case: bool,
    ) -> DetectionRows:
        images, places = proposals.present.nonzero().unbind(dim=1)
        regions = proposals.xyxy[images, places]
        logits, deltas = self._classify(pyramid, regions, images)
        chances = logits.softmax(dim=1)[:, 1:]
        likely = chances > self.spec.score_threshold
        if worst_case:
            likely |= chances == chances.amax(dim=1, keepdim=True)
        rows, labels = likely.nonzero().unbind(dim=1)
        xyxy, images = (
            boxes.decode(deltas[rows, labels + 1], regions[rows], BOX_WEIGHTS),
            images[rows],
        )
        found = DetectionRows(
            images, boxes.clip(xyxy, limits[images]), labels, chances[rows, labels]
        )
        found = found.where(boxes.has_size(found.xyxy, 1e-2))
        found, masks = found.suppressed(pyramid.images, self.spec.nms_iou, max_dets), None
        if self.spec.masks:
            masks = self._draw(pyramid, found.xyxy, found.images, found.labels + 1).sigmoid()
        return found._replace(masks=masks)

    def _classify(self, pyramid: Maps, xyxy: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        def describe(xyxy: Tensor, images: Tensor) -> Tensor:
            return self.box_head(pyramid.pool(xyxy, images, self.spec.rcnn.box_pool))

        features = self._in_pieces(describe, self._box_multiple, pyramid.images, xyxy, images)
        # Half precision would round scores into ties, and move large boxes by whole pixels.
        with torch.autocast(xyxy.device.type, enabled=False):
            logits, deltas = self.box_predictor(features.float())
        deltas = deltas.unflatten(1, (-1, 4))
        return logits, deltas + deltas[:, :1] if self.spec.rcnn.shared_rows else deltas

    def _draw(self, pyramid: Maps, xyxy: Tensor, images: Tensor, slots: Tensor) -> Tensor:
        last, size = self.mask_predictor.mask_fcn_logits, self.spec.mask_size
        half = (size + 1) // 2

        def draw(xyxy: Tensor, images: Tensor, slots: Tensor) -> Tensor:
            features = self.mask_head(pyramid.pool(xyxy, images, half))
            features = self.mask_predictor.conv5_mask(features).relu_()
            pixels = features.permute(0, 2, 3, 1).flatten(1, 2)
            # Unlike indexing, index_select adds its gradients in a fixed order on a CPU.
            weight, bias = last.weight.index_select(0, slots), last.bias.index_select(0, slots)
            if self.spec.rcnn.shared_rows:
                weight, bias = weight + last.weight[0], bias + last.bias[0]
            # With one column, this product's backward pass is an outer product, which torch 2.14
            # gives to Triton on a GPU. That needs a C compiler, so a column of zeros is added.
            logits = torch.bmm(pixels, functional.pad(weight[..., 0], (0, 1)))[..., 0]
            logits = logits.float() + bias[:, None]
            logits = logits.view(-1, 1, 2 * half, 2 * half)
            if size % 2:
                logits = functional.interpolate(logits, size, mode="bilinear")
            return logits[:, 0]

        return self._in_pieces(draw, MASK_MULTIPLE, pyramid.images, xyxy, images, slots)
