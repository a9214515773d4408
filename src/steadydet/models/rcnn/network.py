"""Faster and Mask R-CNN, on a pyramid with torchvision's state dict, or on a single map."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from steadydet.models.backbone import STRIDES, PyramidBackbone, SingleMapBackbone, has_region_stage
from steadydet.models.batch import BatchTargets, Images
from steadydet.models.detection_rows import DetectionRows
from steadydet.models.detector import SOFTMAX_LAG, Detector, Features
from steadydet.models.rcnn.proposals import propose
from steadydet.models.rcnn.roi_align import Pyramid
from steadydet.models.rcnn.roi_heads import RegionHeads
from steadydet.models.rcnn.roi_targets import MaskExamples, sample_regions
from steadydet.models.rcnn.rpn import AnchorScores, ProposalNetwork
from steadydet.models.spec import ModelSpec
from steadydet.models.weights.torchvision_files import MASK_LAYERS

_CANONICAL_ANCHORS = 7  # torchvision pools a 224 px box at stride 16, with 32 px anchors.


class Rcnn(Detector):
    class_layers = ("roi_heads.box_predictor.", "roi_heads.mask_predictor.mask_fcn_logits.")
    competing_layers: Mapping[str, float] = {"cls_score.": SOFTMAX_LAG}
    has_background = True
    mask_layers = (MASK_LAYERS,)

    def __init__(self, spec: ModelSpec, backbone_weights: Path | None = None) -> None:
        super().__init__(spec)
        self._strides: tuple[int, ...] = STRIDES
        width, stage = spec.channels, None
        if spec.parsed_name.single_map:
            self.backbone = SingleMapBackbone(spec, backbone_weights)
            self._strides, width = (self.backbone.stride,), self.backbone.channels[0]
            stage = self.backbone.take_last_stage() if has_region_stage(spec.parsed_name) else None
        else:
            self.backbone = PyramidBackbone(spec, backbone_weights, pooled_top=True)
        self.rpn = ProposalNetwork(spec, width)
        self.roi_heads = RegionHeads(spec, width, stage)
        self._borrowed = list(stage.parameters()) if stage else []
        self.eval()

    def features(self, pixels: Tensor) -> Features:
        """The maps, then the proposal network's two outputs."""
        maps = self.backbone(pixels)
        return *maps, *self.rpn(maps)

    def losses_from(
        self, features: Features, images: Images, targets: BatchTargets
    ) -> dict[str, Tensor]:
        spec, (maps, scores) = self.spec, self._first_stage(features, images)
        proposals = propose(scores, images.limits(), spec.rcnn.train_proposals, spec, exact=False)
        regions = sample_regions(proposals, len(scores.anchors), targets, spec)
        # Made first, so that its count reaches the host while the device works on other losses.
        examples = MaskExamples(regions, targets, spec) if spec.masks else None
        pyramid, losses = self._pyramid(maps), self.rpn.losses(maps, scores, targets)
        losses |= self.roi_heads.box_losses(pyramid, regions)
        if examples:
            losses["mask"] = self.roi_heads.mask_loss(pyramid, examples.collect())
        return self.weighted(losses)

    def detect_from(
        self, features: Features, images: Images, max_dets: int, worst_case: bool
    ) -> DetectionRows:
        (maps, scores), limits = self._first_stage(features, images), images.limits()
        # A single map's second stage costs too much to look at more than was asked for.
        spare = 1 if self.spec.parsed_name.single_map else 2
        count = max(self.spec.rcnn.proposals, spare * max_dets)
        proposals = propose(scores, limits, count, self.spec, exact=True)
        return self.roi_heads.detect(self._pyramid(maps), proposals, limits, max_dets, worst_case)

    def set_frugal(self, frugal: bool) -> None:
        super().set_frugal(frugal)
        self.rpn.frugal = self.roi_heads.frugal = frugal

    def saturating_objects(self) -> int:
        return self.spec.rcnn.most_positives

    def backbone_parameters(self) -> list[nn.Parameter]:
        return super().backbone_parameters() + self._borrowed

    def _first_stage(self, features: Features, images: Images) -> tuple[list[Tensor], AnchorScores]:
        *maps, logits, deltas = features
        return maps, self.rpn.scores(images.pixels.shape[1:3], maps, logits, deltas)

    def _pyramid(self, maps: list[Tensor]) -> Pyramid:
        return Pyramid(maps, _CANONICAL_ANCHORS * self.spec.anchor_size, self._strides)
