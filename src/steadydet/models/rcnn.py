"""Faster R-CNN and Mask R-CNN with a feature pyramid. The state dict is torchvision's."""

from pathlib import Path

import torch
from torch import Tensor, nn

from steadydet.models.backbone import PyramidBackbone
from steadydet.models.detector import Detector, Images, Prediction, Target
from steadydet.models.roi_align import Pyramid
from steadydet.models.roi_heads import RegionHeads
from steadydet.models.rpn import AnchorScores, ProposalNetwork, proposal_losses, propose
from steadydet.models.spec import ModelSpec

_CANONICAL_ANCHORS = 7  # torchvision pools a 224 px box at stride 16, with 32 px anchors.


class Rcnn(Detector):
    def __init__(self, spec: ModelSpec, backbone_weights: Path | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.backbone = PyramidBackbone(spec, backbone_weights)
        self.rpn = ProposalNetwork(spec)
        self.roi_heads = RegionHeads(spec)
        self.mean: Tensor
        self.std: Tensor
        self.register_buffer("mean", torch.tensor(spec.mean), persistent=False)
        self.register_buffer("std", torch.tensor(spec.std), persistent=False)
        # No layer here differs in training but for dropout, whose noise would follow the
        # micro-batch and not the sample.
        self.eval()

    def losses(self, images: Images, targets: list[Target]) -> dict[str, Tensor]:
        pyramid, anchor_scores = self._first_stage(images)
        first_stage, batch = [], []
        for scores, size, target in zip(anchor_scores, images.sizes, targets, strict=True):
            anchor_keys, proposal_keys, object_keys = _random_keys(scores, target)
            first_stage.append(proposal_losses(scores, target, anchor_keys))
            proposals, anchors = propose(scores, size, self.spec.train_proposals)
            # A proposal takes its anchor's key, so rounding that reorders them changes nothing.
            keys = torch.cat([proposal_keys[anchors], object_keys])
            batch.append(self.roi_heads.sample(proposals, keys, target))
        losses = {
            name: torch.stack([image[name] for image in first_stage]).sum()
            for name in first_stage[0]
        }
        losses |= self.roi_heads.box_losses(pyramid, batch)
        if self.spec.masks:
            losses["mask"] = self.roi_heads.mask_loss(pyramid, batch)
        return losses

    def detect(
        self, images: Images, max_dets: int, *, worst_case: bool = False
    ) -> list[Prediction]:
        pyramid, anchor_scores = self._first_stage(images)
        predictions = []
        for image, (scores, size) in enumerate(zip(anchor_scores, images.sizes, strict=True)):
            proposals, _ = propose(scores, size, max(self.spec.proposals, 2 * max_dets))
            found = self.roi_heads.detect(pyramid, image, proposals, size, max_dets, worst_case)
            predictions.append(found)
        return predictions

    def set_frugal(self, frugal: bool) -> None:
        self.backbone.set_frugal(frugal)
        self.rpn.frugal = self.roi_heads.frugal = frugal

    def saturating_objects(self) -> int:
        return self.spec.rois // 4

    def backbone_parameters(self) -> list[nn.Parameter]:
        return list(self.backbone.body.parameters())

    def _first_stage(self, images: Images) -> tuple[Pyramid, list[AnchorScores]]:
        pixels = images.pixels.float().div_(255).sub_(self.mean).div_(self.std)
        for image, (height, width) in zip(pixels, images.sizes, strict=True):
            image[height:], image[:, width:] = 0, 0
        pixels = pixels.permute(0, 3, 1, 2)
        features = self.backbone(pixels)
        pyramid = Pyramid(features, _CANONICAL_ANCHORS * self.spec.anchor_size)
        return pyramid, self.rpn(pixels, features)


def _random_keys(scores: AnchorScores, target: Target) -> tuple[Tensor, ...]:
    anchors, objects = len(scores.anchors), len(target.xyxy)
    device = scores.anchors.device
    generator = torch.Generator(device).manual_seed(target.seed)
    keys = torch.rand(2 * anchors + objects, generator=generator, device=device)
    return keys.split([anchors, anchors, objects])
