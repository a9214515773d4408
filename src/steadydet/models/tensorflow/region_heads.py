"""The second stage of the API's R-CNN: crop, a backbone's last stage, and heads on its output."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from steadydet.models import boxes
from steadydet.models.anchors import Sides
from steadydet.models.detection_rows import DetectionRows
from steadydet.models.rcnn.proposals import Proposals
from steadydet.models.rcnn.roi_targets import MASK_MULTIPLE
from steadydet.models.rcnn.second_stage import (
    BOX_WEIGHTS,
    DEEP_BOX_MULTIPLE,
    Maps,
    SecondStage,
    start_small,
)
from steadydet.models.spec import ModelSpec
from steadydet.models.tensorflow.base import after_nms, chances
from steadydet.models.tensorflow.layers import Maker, Name, Origin, from_tensorflow

_CANDIDATES = 5000  # Pairs of a region and a class, in each image, that go to NMS.


class CroppedMap:
    """TensorFlow's crop_and_resize: one sample for each cell, from edge to edge of the box."""

    def __init__(self, features: Tensor, canvas: Sides) -> None:
        self.images, _, self._rows, _ = features.shape
        # The images' maps lie one below the other, so that one call serves regions of them all.
        self._tall, self._canvas = features.transpose(0, 1).flatten(1, 2)[None].float(), canvas

    def pool(self, xyxy: Tensor, images: Tensor, size: int) -> Tensor:
        steps = torch.arange(size, device=xyxy.device) / max(size - 1, 1)
        xs, ys = (xyxy[:, :2, None] + steps * (xyxy[:, 2:] - xyxy[:, :2])[:, :, None]).unbind(dim=1)
        xs, ys = xs / self._canvas[1], (ys / self._canvas[0]).clamp(0, 1)
        if self.images > 1:
            ys = (ys * (self._rows - 1) + images[:, None] * self._rows) / (self._tall.shape[2] - 1)
        points = torch.stack(torch.broadcast_tensors(xs[:, None], ys[:, :, None]), dim=3) * 2 - 1
        with torch.autocast(xyxy.device.type, enabled=False):
            crops = functional.grid_sample(
                self._tall, points.flatten(0, 1)[None], padding_mode="border", align_corners=True
            )
        return crops[0].unflatten(1, (-1, size)).transpose(0, 1)


class TensorflowRegionHeads(SecondStage):
    """Our box and mask layers have rows for the background too. They are never used."""

    huber_delta = 1.0

    def __init__(self, spec: ModelSpec, stage: nn.Module, width: int) -> None:
        super().__init__(spec)
        network, slots = spec.network, len(spec.classes) + 1
        self.box_head, self.box_predictor = stage, nn.ModuleDict()
        scope = "{}_dense" if network.keras else "SecondStageBoxPredictor/{}"
        scores, offsets = (
            nn.Linear(width, slots),
            nn.Linear(width, 4 if network.shared_boxes else 4 * slots),
        )
        start_small(scores, 0.01)
        start_small(offsets, 0.001)
        self.box_predictor["cls_score"] = from_tensorflow(
            scores, Origin(scope.format("ClassPredictor"))
        )
        origin = Origin(scope.format("BoxEncodingPredictor"), is_boxes=True)
        spare_rows = 0 if network.shared_boxes else 4
        self.box_predictor["bbox_pred"] = from_tensorflow(
            offsets, origin._replace(spare_rows=spare_rows)
        )
        if spec.masks:
            self.mask_head = MaskHead(spec, width)

    def detect(
        self, maps: Maps, proposals: Proposals, limits: Tensor, max_dets: int, worst_case: bool
    ) -> DetectionRows:
        images, places = proposals.present.nonzero().unbind(dim=1)
        regions, classes = proposals.xyxy[images, places], len(self.spec.classes)
        logits, deltas = self._classify(maps, regions, images)
        scores = logits.new_full((*proposals.present.shape, classes), -2.0)
        scores[images, places] = chances(logits, self.spec)
        scores, pairs = boxes.best(scores.flatten(1), max(_CANDIDATES, max_dets))
        likely = scores > (-1.0 if worst_case else self.spec.score_threshold)
        images, best = likely.nonzero().unbind(dim=1)
        pairs, present = pairs[images, best], proposals.present
        rows = present.flatten().long().cumsum(0).view_as(present)[images, pairs // classes] - 1
        labels = pairs % classes
        xyxy = boxes.decode(deltas[rows, labels + 1], regions[rows], BOX_WEIGHTS)
        found = DetectionRows(images, xyxy, labels, scores[images, best])
        found, masks = after_nms(found, limits, self.spec, max_dets), None
        if self.spec.masks:
            masks = self._draw(maps, found.xyxy, found.images, found.labels + 1).sigmoid()
        return found._replace(masks=masks)

    def _described(self, maps: Maps, xyxy: Tensor, images: Tensor) -> Tensor:
        side, kernel, stride = self.spec.network.crop
        pooled = functional.max_pool2d(maps.pool(xyxy, images, side), kernel, stride)
        layout = torch.channels_last if pooled.is_cpu else torch.contiguous_format
        return self.box_head(pooled.contiguous(memory_format=layout))

    def _classify(self, pyramid: Maps, xyxy: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        def describe(xyxy: Tensor, images: Tensor) -> Tensor:
            return self._described(pyramid, xyxy, images).mean(dim=(2, 3), dtype=torch.float32)

        multiple = min(DEEP_BOX_MULTIPLE, self.spec.rcnn.rois)
        features = self._in_pieces(describe, multiple, pyramid.images, xyxy, images)
        with torch.autocast(xyxy.device.type, enabled=False):
            logits, deltas = (layer(features) for layer in self.box_predictor.values())
        return logits, deltas.unflatten(1, (-1, 4)).expand(-1, logits.shape[1], -1)

    def _draw(self, pyramid: Maps, xyxy: Tensor, images: Tensor, slots: Tensor) -> Tensor:
        def draw(xyxy: Tensor, images: Tensor, slots: Tensor) -> Tensor:
            return self.mask_head(self._described(pyramid, xyxy, images), slots)

        multiple = min(MASK_MULTIPLE, self.spec.rcnn.rois)
        return self._in_pieces(draw, multiple, pyramid.images, xyxy, images, slots)

    def _class_errors(self, logits: Tensor, slots: Tensor) -> Tensor:
        if self.spec.network.learns_by_softmax:
            return super()._class_errors(logits, slots)
        goals = slots[:, None] == torch.arange(logits.shape[1], device=slots.device)
        errors = functional.binary_cross_entropy_with_logits(
            logits, goals.float(), reduction="none"
        )
        return errors.sum(dim=1)


class MaskHead(nn.Module):
    """TensorFlow enlarges a region's wide features to the mask's size, then convolves them.

    Both are linear. So the first convolution's nine taps are applied to the small map here, and
    their few channels are enlarged, which takes a small part of the time and memory.
    """

    def __init__(self, spec: ModelSpec, width: int) -> None:
        super().__init__()
        network, make = spec.network, Maker(spec.network.head, spec.head_norm)
        self._size, self._is_shared = spec.mask_size, network.shared_masks
        self.layers, count = nn.ModuleList(), spec.rcnn.mask_convs - 1
        scopes = [f"SecondStageBoxPredictor/Conv{f'_{n}' if n else ''}" for n in range(count + 1)]
        for n in range(count):
            keras = Name(f"MaskPredictor_conv2d_{n}", f"MaskPredictor_batchnorm_{n}")
            name, outputs = (
                keras if network.keras else Name.slim(scopes[n]),
                spec.rcnn.mask_channels,
            )
            self.layers.append(make.layer(name, width, outputs or spec.channels, 3))
            width = outputs or spec.channels
        last = nn.Conv2d(width, 1 if self._is_shared else len(spec.classes) + 1, 3)
        start_small(last, 0.001)
        scope = "MaskPredictor_last_conv2d" if network.keras else scopes[-1]
        self.last = from_tensorflow(last, Origin(scope, spare_rows=0 if self._is_shared else 1))

    def forward(self, x: Tensor, slots: Tensor) -> Tensor:
        """Logits for each region's own class only."""
        for number, layer in enumerate(self.layers):
            if number:
                x = layer(x)
                continue
            conv, *rest = layer.children()
            weight = conv.get_parameter("weight").permute(2, 3, 0, 1).flatten(0, 2)
            x = self._added_up(functional.conv2d(x, weight[..., None, None]))
            x = (
                x
                if conv.bias is None
                else x + conv.get_parameter("bias")[:, None, None].to(x.dtype)
            )
            x = nn.Sequential(*rest)(x)
        rows = slots * 0 if self._is_shared else slots
        assert self.last.bias is not None
        weight, bias = self.last.weight.index_select(0, rows), self.last.bias.index_select(0, rows)
        taps = torch.bmm(weight.flatten(2).mT, x.flatten(2)).unflatten(2, x.shape[2:])
        return self._added_up(taps)[:, 0].float() + bias[:, None, None]

    def _added_up(self, taps: Tensor) -> Tensor:
        """From [regions, 9 * channels, side, side], each tap enlarged and moved to its place."""
        side, device = taps.shape[2], taps.device
        places = torch.arange(self._size, device=device) * ((side - 1) / (self._size - 1))
        shares = (1 - (places[:, None] - torch.arange(side, device=device)).abs()).clamp(min=0)
        shares = functional.pad(shares, (0, 0, 1, 1)).to(taps.dtype)
        moved = torch.cat([shares[tap : tap + self._size] for tap in range(3)], dim=1)
        blocks = taps.unflatten(1, (3, 3, -1)).permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3)
        return moved @ blocks @ moved.T
