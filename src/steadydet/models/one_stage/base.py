"""What RetinaNet, FCOS and SSD share: one pass gives scores and offsets for every anchor."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from steadydet.models import boxes, matching
from steadydet.models.anchors import GridAnchors, Sides
from steadydet.models.backbone import PyramidBackbone
from steadydet.models.batch import BatchTargets, Images
from steadydet.models.detection_rows import DetectionRows
from steadydet.models.detector import Detector, Features
from steadydet.models.one_stage.focal import focal_loss
from steadydet.models.recompute import recomputed
from steadydet.models.spec import ModelSpec

RARE = -math.log(99)  # The logit at which a new class starts, so that the background is quiet.


class Level(NamedTuple):
    """One feature map's outputs."""

    anchors: Tensor  # [anchors, 4]
    logits: Tensor  # [images, anchors, class slots]
    offsets: Tensor  # [images, anchors, 4], and for FCOS the centre-ness.


class Assigned(NamedTuple):
    """Each image's weight is one over its positives, so no image's loss depends on another."""

    labels: Tensor  # [images, anchors]: a class, BACKGROUND or IGNORED.
    weights: Tensor  # [images]
    # One row for each positive. A GPU keeps a row for every other anchor too, with no weight.
    anchors: Tensor
    offsets: Tensor
    objects: Tensor
    positive_weights: Tensor

    def total(self, errors: Tensor) -> Tensor:
        """The weighted sum of an error for each positive."""
        return (errors * self.positive_weights).sum()


class Candidates(NamedTuple):
    """Each field is [images, count]."""

    scores: Tensor
    anchor_rows: Tensor  # Counted through all levels.
    labels: Tensor


class OneStage(Detector):
    """Its features are each map's logits, then each map's offsets, made by `by_cell`."""

    rows_by_anchor = True
    offset_width = 4
    box_weights: boxes.Weights = (1.0, 1.0)

    @abstractmethod
    def anchors_of(self, canvas: Sides, maps: list[Sides]) -> list[Tensor]:
        """[anchors, 4] for each map."""

    @abstractmethod
    def match(self, objects: boxes.PaddedBoxes, anchors: Tensor, levels: list[Level]) -> Tensor:
        """For each image and anchor, its object's row, BACKGROUND or IGNORED."""

    @abstractmethod
    def loss_terms(self, levels: list[Level], assigned: Assigned) -> dict[str, Tensor]:
        """Each loss, before the spec's weight for it."""

    @abstractmethod
    def candidates(self, levels: list[Level], most: int) -> Candidates:
        """The best `most` candidates of each level (for SSD, of each class) before NMS."""

    def decode(self, offsets: Tensor, anchors: Tensor) -> Tensor:
        return boxes.decode(offsets, anchors, self.box_weights)

    def losses_from(
        self, features: Features, images: Images, targets: BatchTargets
    ) -> dict[str, Tensor]:
        levels = self.levels(features, images)
        return self.weighted(self.loss_terms(levels, self.assign(levels, targets)))

    def levels(self, features: Features, images: Images) -> list[Level]:
        count, slots = len(features) // 2, len(self.spec.classes) + self.has_background
        maps: list[Sides] = [level.shape[1:3] for level in features[:count]]
        anchors = self.anchors_of(images.pixels.shape[1:3], maps)
        logits = [level.view(level.shape[0], -1, slots) for level in features[:count]]
        offsets = [level.view(level.shape[0], -1, self.offset_width) for level in features[count:]]
        return list(map(Level, anchors, logits, offsets))

    def detect_from(
        self, features: Features, images: Images, max_dets: int, worst_case: bool
    ) -> DetectionRows:
        spec, levels = self.spec, self.levels(features, images)
        scores, rows, labels = self.candidates(levels, max(spec.one_stage.candidates, max_dets))
        likely = scores > (-1.0 if worst_case else spec.score_threshold)
        image, place = likely.nonzero().unbind(dim=1)
        rows, (anchors, offsets) = rows[image, place], _anchors_and_offsets(levels)
        xyxy = self.decode(offsets[image, rows], anchors[rows])
        found = DetectionRows(image, xyxy, labels[image, place], scores[image, place])
        return self.suppressed(found, images, max_dets)

    def unsuppressed(self, features: Features, images: Images, max_dets: int) -> DetectionRows:
        """Every candidate, equally many for each image. Those that NMS would not get score 0."""
        spec, levels = self.spec, self.levels(features, images)
        scores, rows, labels = self.candidates(levels, max(spec.one_stage.candidates, max_dets))
        anchors, offsets = _anchors_and_offsets(levels)
        xyxy = self.decode(boxes.take_rows(offsets, rows).flatten(0, 1), anchors[rows.flatten()])
        whole = xyxy.view(*rows.shape, 4)
        xyxy = boxes.clip(whole, images.limits()[:, None])
        is_usable = (scores > spec.score_threshold) & (xyxy[..., 2:] > xyxy[..., :2]).all(dim=-1)
        if spec.tensorflow and not spec.tensorflow.clips_before_nms:
            xyxy = whole
        return DetectionRows.from_tables(xyxy, labels, scores.where(is_usable, 0))

    def suppressed(self, found: DetectionRows, images: Images, max_dets: int) -> DetectionRows:
        xyxy = boxes.clip(found.xyxy, images.limits()[found.images])
        # An anchor in the padding can end up as a line on the image's edge.
        found = found._replace(xyxy=xyxy).where((xyxy[:, 2:] > xyxy[:, :2]).all(dim=1))
        return found.suppressed(images.pixels.shape[0], self.spec.nms_iou, max_dets)

    def assign(self, levels: list[Level], targets: BatchTargets) -> Assigned:
        anchors, offsets = _anchors_and_offsets(levels)
        matches = self.match(targets.objects, anchors, levels)
        matches = matching.ignore_crowds(matches, anchors, targets.crowds)
        positive = matches >= 0
        labels = torch.where(positive, matching.of_matches(targets.labels, matches), matches)
        weights = 1 / positive.sum(dim=1).clamp(min=1)
        objects = matching.matched_boxes(targets.objects, matches, anchors)
        columns = [anchors.expand_as(objects), offsets, objects, positive * weights[:, None]]
        if positive.is_cpu:  # A GPU would wait to learn which rows these are.
            rows = positive.nonzero(as_tuple=True)
            columns = [column[rows] for column in columns]
        else:
            columns[1] = torch.where(positive[..., None], offsets, 0)  # Zero times inf is NaN.
            columns = [column.flatten(0, 1) for column in columns]
        return Assigned(labels, weights, columns[0], columns[1].float(), *columns[2:])


class PyramidDetector(OneStage):
    """RetinaNet and FCOS: one head shared by every level of a pyramid, and the focal loss."""

    class_layers = ("head.classification_head.cls_logits.",)

    def __init__(self, spec: ModelSpec, backbone_weights: Path | None, anchors: ModelSpec) -> None:
        """`anchors` is the spec whose anchor settings apply."""
        super().__init__(spec)
        self.backbone = PyramidBackbone(spec, backbone_weights)
        self.anchors = GridAnchors(anchors, spec.levels[1] - spec.levels[0] + 1)

    @abstractmethod
    def outputs_of(self, level: Tensor) -> tuple[Tensor, Tensor]:
        """The head's logits and offsets for one feature map."""

    def features(self, pixels: Tensor) -> Features:
        maps = self.backbone(pixels)
        outputs = [recomputed(self.outputs_of, level, when=self.frugal) for level in maps]
        return by_cell(output for kind in zip(*outputs, strict=True) for output in kind)

    def anchors_of(self, canvas: Sides, maps: list[Sides]) -> list[Tensor]:
        return self.anchors(canvas, maps)

    def giou_errors(self, assigned: Assigned) -> Tensor:
        decoded = self.decode(assigned.offsets, assigned.anchors)
        return 1 - boxes.paired_overlaps(decoded, assigned.objects)[1]

    def focal_loss(self, levels: list[Level], assigned: Assigned) -> Tensor:
        weights = (assigned.labels != matching.IGNORED) * assigned.weights[:, None]
        sizes = [len(level.anchors) for level in levels]
        columns = assigned.labels.split(sizes, dim=1), weights.split(sizes, dim=1)
        head = self.spec.one_stage
        alpha = head.focal_alpha if head.use_focal_alpha else None
        parts = [
            focal_loss(level.logits, labels, weights, alpha, head.focal_gamma)
            for level, labels, weights in zip(levels, *columns, strict=True)
        ]
        return torch.stack(parts).sum()


def by_cell(outputs: Iterable[Tensor]) -> Features:
    """Maps as [images, y, x, channels], so that a view of one has a row for each anchor."""
    return tuple(output.permute(0, 2, 3, 1).contiguous() for output in outputs)


def best_of_each_level(levels: Iterable[Tensor], most: int) -> Candidates:
    """The best candidates, given each level's chances as [images, anchors, classes]."""
    parts, first_row = [], 0
    for chances in levels:
        _, anchors, classes = chances.shape
        scores, places = boxes.best(chances.flatten(1), most)
        parts.append((scores, places // classes + first_row, places % classes))
        first_row = first_row + anchors
    return Candidates(*(torch.cat(column, dim=1) for column in zip(*parts, strict=True)))


def _anchors_and_offsets(levels: list[Level]) -> tuple[Tensor, Tensor]:
    anchors, _, offsets = zip(*levels, strict=True)
    return torch.cat(anchors), torch.cat(offsets, dim=1)


class FinalConv(nn.Conv2d):
    """A last layer that predicts in float32, since half precision would round scores into ties."""

    @classmethod
    def replacing(cls, layer: nn.Conv2d, bias: float, kernel: int | None = None) -> "FinalConv":
        kernel = kernel or layer.kernel_size[0]
        final = cls(layer.in_channels, layer.out_channels, kernel, padding=kernel // 2)
        assert final.bias is not None
        nn.init.normal_(final.weight, std=0.01)
        nn.init.constant_(final.bias, bias)
        return final

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return super().forward(input)
        with torch.autocast(input.device.type, enabled=False):
            return functional.conv2d(input.float(), self.weight, self.bias, padding=self.padding)
