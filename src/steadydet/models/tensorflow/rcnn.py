"""The API's Faster and Mask R-CNN, on one map of Inception v2 or a ResNet."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from steadydet.families.tensorflow_network import LayerStyle
from steadydet.models import boxes, matching
from steadydet.models.anchors import Sides
from steadydet.models.batch import BatchTargets, Images
from steadydet.models.detection_rows import DetectionRows
from steadydet.models.detector import SOFTMAX_LAG, Features
from steadydet.models.rcnn import rpn
from steadydet.models.rcnn.proposals import propose
from steadydet.models.rcnn.roi_targets import MaskExamples, sample_regions
from steadydet.models.spec import ModelSpec
from steadydet.models.tensorflow import anchors
from steadydet.models.tensorflow.base import Backbone, TensorflowDetector
from steadydet.models.tensorflow.inception import rcnn_inception
from steadydet.models.tensorflow.layers import Maker, Name, Origin, predictor
from steadydet.models.tensorflow.region_heads import CroppedMap, TensorflowRegionHeads
from steadydet.models.tensorflow.resnet import rcnn_resnet


class TensorflowRcnn(TensorflowDetector):
    competing_layers: Mapping[str, float] = {"cls_score.": SOFTMAX_LAG}
    has_background = True
    mask_layers = ("roi_heads.mask_head.",)
    head_layers = ("rpn.", "roi_heads.box_predictor.", *mask_layers)
    cell: Tensor  # The anchors of one cell, around the origin.

    def __init__(self, spec: ModelSpec, backbone_weights: None = None) -> None:
        super().__init__(spec)
        network, is_resnet = spec.network, spec.parsed_name.backbone.startswith("resnet")
        body, stage, width = (rcnn_resnet if is_resnet else rcnn_inception)(spec)
        self.backbone = Backbone(body, None)
        self.register_buffer(
            "cell", anchors.around_origin(anchors.grid_shapes(spec)), persistent=False
        )
        self.rpn = _proposal_layers(spec, body.channels[0], len(self.cell))
        self.roi_heads = TensorflowRegionHeads(spec, stage, width)
        self.class_layers = (
            "roi_heads.box_predictor.cls_score.",
            *([] if network.shared_boxes else ["roi_heads.box_predictor.bbox_pred."]),
            *([] if network.shared_masks else ["roi_heads.mask_head.last."]),
        )
        self.eval()

    def features(self, pixels: Tensor) -> Features:
        """The map, then each anchor's logit and deltas."""
        (features,) = self.backbone(pixels)
        hidden = self.rpn["conv"](features)
        background, found = rpn.by_anchor([self.rpn["cls_logits"](hidden)], 2).unbind(dim=2)
        return features, found - background, rpn.by_anchor([self.rpn["bbox_pred"](hidden)], 4)

    def losses_from(
        self, features: Features, images: Images, targets: BatchTargets
    ) -> dict[str, Tensor]:
        spec, canvas, (feature_map, logits, deltas) = self.spec, images.pixels.shape[1:3], features
        whole, xyxy = self._anchors(feature_map, canvas)
        usable = boxes.has_size(xyxy, 1e-3)
        if not spec.network.trains_on_edge_anchors:
            usable &= (whole == xyxy).all(dim=1)
        xyxy = torch.where(usable[:, None], xyxy, boxes.unit_box(xyxy.device) - 2)  # Off the image.
        matches = matching.match(targets.objects, xyxy, *rpn.IOU_LIMITS, keep_best=False)
        matches = matching.force_matches(matches, targets.objects, xyxy)
        matches = matches.where(usable, matching.IGNORED)
        rows, matches, goals = rpn.sample_anchors(
            xyxy, matches, targets, spec, spec.network.box_weights
        )
        scores = rpn.AnchorScores(xyxy, logits.where(usable, -torch.inf), deltas, [len(xyxy)])
        proposals = propose(scores, images.limits(), spec.rcnn.train_proposals, spec, exact=False)
        regions = sample_regions(proposals, len(xyxy), targets, spec)
        examples = MaskExamples(regions, targets, spec) if spec.masks else None
        sampled, maps = (
            (logits.gather(1, rows), boxes.take_rows(deltas, rows)),
            CroppedMap(feature_map, canvas),
        )
        losses = rpn.proposal_losses(*sampled, matches, goals, self.roi_heads.huber_delta)
        losses |= self.roi_heads.box_losses(maps, regions)
        if examples:
            losses["mask"] = self.roi_heads.mask_loss(maps, examples.collect())
        return self.weighted(losses)

    def detect_from(
        self, features: Features, images: Images, max_dets: int, worst_case: bool
    ) -> DetectionRows:
        canvas, limits, (feature_map, logits, deltas) = (
            images.pixels.shape[1:3],
            images.limits(),
            features,
        )
        _, xyxy = self._anchors(feature_map, canvas)
        scores = rpn.AnchorScores(xyxy, logits, deltas, [xyxy.shape[0]])
        proposals = propose(scores, limits, self.spec.rcnn.proposals, self.spec, exact=True)
        maps = CroppedMap(feature_map, canvas)
        return self.roi_heads.detect(maps, proposals, limits, max_dets, worst_case)

    def set_frugal(self, frugal: bool) -> None:
        super().set_frugal(frugal)
        self.roi_heads.frugal = frugal

    def saturating_objects(self) -> int:
        return self.spec.rcnn.most_positives

    def backbone_parameters(self) -> list[nn.Parameter]:
        return [*super().backbone_parameters(), *self.roi_heads.box_head.parameters()]

    def _anchors(self, feature_map: Tensor, canvas: Sides) -> tuple[Tensor, Tensor]:
        """The anchors as they are, and clipped to the canvas."""
        network = self.spec.network
        whole = anchors.tiled(
            self.cell, feature_map.shape[2:], network.anchor_stride, network.anchor_offset
        )
        sides = [whole.new_full((1,), side) for side in (canvas[1], canvas[0])]
        return whole, boxes.clip(whole, torch.cat(sides * 2))


def _proposal_layers(spec: ModelSpec, inputs: int, shapes: int) -> nn.ModuleDict:
    network, width = spec.network, spec.rcnn.rpn_channels or inputs
    make, name = (
        Maker(LayerStyle(epsilon=None, bias=True), "none"),
        Name("RPNConv" if network.keras else "Conv"),
    )
    scope = "Convolutional{}Head_0" if network.keras else "FirstStageBoxPredictor"
    scores = Origin(f"{scope.format('Class')}/ClassPredictor")
    offsets = Origin(f"{scope.format('Box')}/BoxEncodingPredictor", is_boxes=True)
    return nn.ModuleDict(
        {
            "conv": make.layer(
                name, inputs, width, network.rpn_kernel, dilation=network.rpn_dilation
            ),
            "cls_logits": predictor(scores, width, 2 * shapes, 1),
            "bbox_pred": predictor(offsets, width, 4 * shapes, 1),
        }
    )
