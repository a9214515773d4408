"""Faster and Mask R-CNN, on a pyramid with torchvision's state dict, or on a single map."""

from pathlib import Path

import torch
from torch import Tensor, nn

from steadydet.models.backbone import STRIDES, PyramidBackbone, SingleMapBackbone, has_region_stage
from steadydet.models.detector import Detector, Images, Prediction, Target
from steadydet.models.roi_align import Pyramid
from steadydet.models.roi_heads import RegionHeads
from steadydet.models.rpn import AnchorScores, ProposalNetwork, propose
from steadydet.models.spec import ModelSpec

_CANONICAL_ANCHORS = 7  # torchvision pools a 224 px box at stride 16, with 32 px anchors.


class Rcnn(Detector):
    class_layers = ("roi_heads.box_predictor.", "roi_heads.mask_predictor.mask_fcn_logits.")
    has_background = True

    def __init__(self, spec: ModelSpec, backbone_weights: Path | None = None) -> None:
        super().__init__(spec)
        self.backbone: PyramidBackbone | SingleMapBackbone
        self._strides: tuple[int, ...] = STRIDES
        width, stage = spec.channels, None
        if spec.parsed_name.single_map:
            self.backbone = SingleMapBackbone(spec, backbone_weights)
            self._strides, width = (self.backbone.stride,), self.backbone.channels[0]
            stage = self.backbone.take_last_stage() if has_region_stage(spec.parsed_name) else None
        else:
            self.backbone = PyramidBackbone(spec, backbone_weights)
        self.rpn = ProposalNetwork(spec, width)
        self.roi_heads = RegionHeads(spec, width, stage)
        self._borrowed = list(stage.parameters()) if stage else []
        self.eval()

    def losses(self, images: Images, targets: list[Target]) -> dict[str, Tensor]:
        features, pyramid, anchor_scores = self._first_stage(images)
        all_anchor_keys, batch = [], []
        for scores, size, target in zip(anchor_scores, images.sizes, targets, strict=True):
            anchor_keys, proposal_keys, object_keys = _random_keys(scores, target)
            all_anchor_keys.append(anchor_keys)
            proposals, anchors = propose(scores, size, self.spec.train_proposals, self.spec)
            # A proposal takes its anchor's key, so rounding that reorders them changes nothing.
            keys = torch.cat([proposal_keys[anchors], object_keys])
            batch.append(self.roi_heads.sample(proposals, keys, target))
        losses = self.rpn.losses(features, anchor_scores, targets, all_anchor_keys)
        losses |= self.roi_heads.box_losses(pyramid, batch)
        if self.spec.masks:
            losses["mask"] = self.roi_heads.mask_loss(pyramid, batch)
        return self.weighted(losses)

    def detect(
        self, images: Images, max_dets: int, *, worst_case: bool = False
    ) -> list[Prediction]:
        _, pyramid, anchor_scores = self._first_stage(images)
        # A single map's second stage costs too much to look at more than was asked for.
        spare = 1 if self.spec.parsed_name.single_map else 2
        predictions, count = [], max(self.spec.proposals, spare * max_dets)
        for image, (scores, size) in enumerate(zip(anchor_scores, images.sizes, strict=True)):
            proposals, _ = propose(scores, size, count, self.spec)
            found = self.roi_heads.detect(pyramid, image, proposals, size, max_dets, worst_case)
            predictions.append(found)
        return predictions

    def set_frugal(self, frugal: bool) -> None:
        self.backbone.set_frugal(frugal)
        self.rpn.frugal = self.roi_heads.frugal = frugal

    def saturating_objects(self) -> int:
        return self.roi_heads.most_positives

    def backbone_parameters(self) -> list[nn.Parameter]:
        return super().backbone_parameters() + self._borrowed

    def _first_stage(self, images: Images) -> tuple[list[Tensor], Pyramid, list[AnchorScores]]:
        pixels = self.normalised(images)
        features = self.backbone(pixels)
        pyramid = Pyramid(features, _CANONICAL_ANCHORS * self.spec.anchor_size, self._strides)
        return features, pyramid, self.rpn(pixels, features)


def _random_keys(scores: AnchorScores, target: Target) -> tuple[Tensor, ...]:
    anchors, objects = len(scores.anchors), len(target.xyxy)
    device = scores.anchors.device
    generator = torch.Generator(device).manual_seed(target.seed)
    keys = torch.rand(2 * anchors + objects, generator=generator, device=device)
    return keys.split([anchors, anchors, objects])
