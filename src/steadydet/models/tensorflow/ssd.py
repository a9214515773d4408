"""The API's SSD, which also covers RetinaNet ("SSD with an FPN") and EfficientDet."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

from steadydet.models import boxes, matching
from steadydet.models.anchors import Sides
from steadydet.models.batch import Images
from steadydet.models.detection_rows import DetectionRows
from steadydet.models.detector import SOFTMAX_LAG, Features
from steadydet.models.one_stage.base import (
    Assigned,
    Candidates,
    Level,
    OneStage,
    best_of_each_level,
    by_cell,
)
from steadydet.models.one_stage.focal import focal_loss
from steadydet.models.recompute import recomputed
from steadydet.models.spec import ModelSpec
from steadydet.models.tensorflow import anchors
from steadydet.models.tensorflow.base import Backbone, TensorflowDetector, after_nms, chances
from steadydet.models.tensorflow.efficientnet import efficientnet
from steadydet.models.tensorflow.layers import Body, Maker
from steadydet.models.tensorflow.mobilenet import mobilenet_v1, mobilenet_v2
from steadydet.models.tensorflow.necks import Bifpn, Fpn, ShrinkingLayers
from steadydet.models.tensorflow.resnet import pyramid_resnet
from steadydet.models.tensorflow.ssd_heads import SeparateHeads, SharedHead

_BODIES: dict[str, Callable[[ModelSpec], Body]] = {
    "mobilenetv1": mobilenet_v1,
    "mobilenetv2": mobilenet_v2,
    "resnet": pyramid_resnet,
    "d": efficientnet,
}


class TensorflowSsd(TensorflowDetector, OneStage):
    head_layers = ("head.",)
    cells: Tensor  # Every map's boxes around the origin.

    def __init__(self, spec: ModelSpec, backbone_weights: None = None) -> None:
        super().__init__(spec)
        name, network = spec.parsed_name, spec.network
        self.has_background, self.box_weights = network.background_slot, network.box_weights
        make_body = next(make for start, make in _BODIES.items() if name.backbone.startswith(start))
        body, kind = make_body(spec), Fpn if name.variant == "fpn" else ShrinkingLayers
        neck_norm = "group" if network.restored == "backbone" else spec.backbone_norm
        make = Maker(network.neck, neck_norm, network.even_padding)
        neck = (Bifpn if make_body is efficientnet else kind)(spec, make, body.channels)
        self.backbone = Backbone(body, neck, network.pad_to_multiple)
        shapes = [anchors.grid_shapes(spec, level) for level in range(len(neck.channels))]
        shapes = shapes if network.pyramid_anchors else anchors.default_shapes(spec)
        self._counts = list(map(len, shapes))
        cells = anchors.around_origin([shape for level in shapes for shape in level])
        self.register_buffer("cells", cells, persistent=False)
        head = SharedHead if network.shared_head else SeparateHeads
        self.head = head(spec, Maker(network.head, spec.head_norm), neck.channels, self._counts)
        self.class_layers = self.head.class_layers
        if network.scores_by_softmax:
            self.competing_layers = {"classification_head.": SOFTMAX_LAG}
        self.eval()

    def features(self, pixels: Tensor) -> Features:
        maps = enumerate(self.backbone(pixels))
        outputs = [recomputed(self.head, each, level, when=self.frugal) for level, each in maps]
        return by_cell(output for kind in zip(*outputs, strict=True) for output in kind)

    def anchors_of(self, canvas: Sides, maps: list[Sides]) -> list[Tensor]:
        (height, width), levels = canvas, []
        for n, (cell, cells) in enumerate(zip(self.cells.split(self._counts), maps, strict=True)):
            if self.spec.network.pyramid_anchors:
                # TensorFlow centres anchors unless it knows that the stride leaves a remainder.
                step, is_fixed = 1 << self.spec.levels[0] + n, self.spec.resizing.has_one_canvas
                x, y = (0 if is_fixed and side % step else step / 2 for side in (width, height))
                levels.append(anchors.tiled(cell, cells, (step, step), (x, y)))
            else:
                x, y = width / cells[1], height / cells[0]
                sized = cell * torch.sym_min(height, width)
                levels.append(anchors.tiled(sized, cells, (x, y), (x / 2, y / 2)))
        return levels

    def match(self, objects: boxes.PaddedBoxes, anchors: Tensor, levels: list[Level]) -> Tensor:
        high, low = self.spec.one_stage.positive_iou, self.spec.one_stage.negative_iou
        matches = matching.match(objects, anchors, high, min(low, high), keep_best=False)
        is_forced = self.spec.network.forces_matches
        return matching.force_matches(matches, objects, anchors) if is_forced else matches

    def loss_terms(self, levels: list[Level], assigned: Assigned) -> dict[str, Tensor]:
        network, labels = self.spec.network, assigned.labels
        goals = boxes.encode(assigned.objects, assigned.anchors, self.box_weights)
        errors = functional.huber_loss(assigned.offsets, goals, "none", network.huber_delta).sum(
            dim=1
        )
        positive, counted = labels >= 0, labels != matching.IGNORED
        if labels.is_cpu:  # There `assigned` has rows for the positives alone.
            box_errors = torch.zeros_like(labels, dtype=errors.dtype).masked_scatter(
                positive, errors
            )
        else:
            box_errors = errors.view_as(labels) * positive
        background = 0 if network.background_slot and network.background_is_target else -1
        slots = torch.where(positive, labels + network.background_slot, background)
        by_level = slots.split([len(level.anchors) for level in levels], dim=1)
        if network.hard_examples:
            with torch.no_grad():
                class_errors = torch.cat(list(map(self._class_errors, levels, by_level)), dim=1)
                counted = self._hardest(class_errors * counted, box_errors, labels)
        weights = counted * assigned.weights[:, None] if network.loss_per_match else counted.float()
        parts = map(
            self._class_loss, levels, by_level, weights.split([s.shape[1] for s in by_level], dim=1)
        )
        box = (box_errors * weights).sum() / (4 if network.box_loss_per_value else 1)
        return {"class": torch.stack(list(parts)).sum(), "box": box}

    def candidates(self, levels: list[Level], most: int) -> Candidates:
        """The best of all levels. NMS gives the same for these as it would for all anchors."""
        found = best_of_each_level((chances(level.logits, self.spec) for level in levels), most)
        scores, places = boxes.best(found.scores, most)
        return Candidates(
            scores, found.anchor_rows.gather(1, places), found.labels.gather(1, places)
        )

    def suppressed(self, found: DetectionRows, images: Images, max_dets: int) -> DetectionRows:
        return after_nms(found, images.limits(), self.spec, max_dets)

    def _class_loss(self, level: Level, slots: Tensor, weights: Tensor) -> Tensor:
        if self.spec.network.learns_by_softmax:
            return (self._class_errors(level, slots) * weights).sum()
        head = self.spec.one_stage
        alpha = head.focal_alpha if head.use_focal_alpha else None
        return focal_loss(level.logits, slots, weights, alpha, head.focal_gamma)

    def _class_errors(self, level: Level, slots: Tensor) -> Tensor:
        """[images, anchors]. A slot of -1 means that every output should be 0."""
        logits, head = level.logits.float(), self.spec.one_stage
        if self.spec.network.learns_by_softmax:
            return functional.cross_entropy(logits.mT, slots, ignore_index=-1, reduction="none")
        goals = slots[..., None] == torch.arange(logits.shape[2], device=slots.device)
        alpha = head.focal_alpha if head.use_focal_alpha else -1
        return sigmoid_focal_loss(logits, goals.float(), alpha, head.focal_gamma).sum(dim=2)

    def _hardest(self, class_errors: Tensor, box_errors: Tensor, labels: Tensor) -> Tensor:
        """Which anchors count: those with the highest losses, but not too many negatives."""
        spec, rule = self.spec, self.spec.network.hard_examples
        assert rule
        both = spec.class_weight * class_errors + spec.box_weight * box_errors
        errors = {"CLASSIFICATION": class_errors, "LOCALIZATION": box_errors, "BOTH": both}
        rows = errors[rule.ranked_by].argsort(dim=1, descending=True, stable=True)[
            :, : rule.most or None
        ]
        positive, negative = (
            labels.gather(1, rows) >= 0,
            labels.gather(1, rows) == matching.BACKGROUND,
        )
        if rule.negatives_per_positive:
            wanted = rule.negatives_per_positive * positive.sum(dim=1, keepdim=True)
            negative &= negative.cumsum(dim=1) <= wanted.clamp(min=rule.least_negatives)
        return torch.zeros_like(labels, dtype=torch.bool).scatter_(1, rows, positive | negative)
