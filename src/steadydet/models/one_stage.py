"""What RetinaNet, FCOS and SSD share: scores and offsets for every anchor, and no second look."""

import math
from abc import abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import clip_boxes_to_image, sigmoid_focal_loss

from steadydet.models import boxes, matching
from steadydet.models.detector import Detector, Images, Prediction, Target
from steadydet.models.recompute import recomputed

RARE = -math.log(99)  # The logit at which a new class starts, so that the background is quiet.
_LOGITS_AT_ONCE = {"cpu": 1 << 18}
_LOGITS_ON_ACCELERATORS = 1 << 22


class Level(NamedTuple):
    """One feature map's outputs."""

    anchors: Tensor  # [anchors, 4]
    logits: Tensor  # [images, anchors, class slots]
    offsets: Tensor  # [images, anchors, 4], and for FCOS the centre-ness.


class Assigned(NamedTuple):
    """Each image's weight is one over its positives, so no image's loss depends on another."""

    labels: Tensor  # [images, anchors]: a class, BACKGROUND or IGNORED.
    weights: Tensor  # [images]
    # For each positive:
    anchors: Tensor
    offsets: Tensor
    objects: Tensor
    own_weights: Tensor


class Candidates(NamedTuple):
    xyxy: Tensor
    scores: Tensor
    labels: Tensor


class OneStage(Detector):
    backbone: nn.Module
    frugal = False

    @abstractmethod
    def levels(self, images: Images) -> list[Level]: ...

    @abstractmethod
    def match(self, objects: Tensor, anchors: Tensor, levels: list[Level]) -> Tensor:
        """For each anchor its object's row, BACKGROUND or IGNORED."""

    @abstractmethod
    def candidates(self, levels: list[Level], image: int, least: float, most: int) -> Candidates:
        """Those that score over `least`, cut down to `most` of each kind, before suppression."""

    def detect(
        self, images: Images, max_dets: int, *, worst_case: bool = False
    ) -> list[Prediction]:
        levels, predictions = self.levels(images), []
        least = -1.0 if worst_case else self.spec.score_threshold
        for image, size in enumerate(images.sizes):
            found = self.candidates(levels, image, least, max(self.spec.candidates, max_dets))
            xyxy = clip_boxes_to_image(found.xyxy, size)
            # An anchor in the padding can end up as a line on the image's edge.
            usable = (xyxy[:, 2:] > xyxy[:, :2]).all(dim=1).nonzero()[:, 0]
            xyxy, scores, labels = xyxy[usable], found.scores[usable], found.labels[usable]
            kept = boxes.suppress(xyxy, scores, labels, self.spec.nms_iou, max_dets)
            predictions.append(Prediction(xyxy[kept], labels[kept], scores[kept], None))
        return predictions

    def set_frugal(self, frugal: bool) -> None:
        self.frugal = frugal
        self.backbone.set_frugal(frugal)  # type: ignore[operator]

    def saturating_objects(self) -> int:
        return 1

    def assign(self, levels: list[Level], targets: list[Target]) -> Assigned:
        anchors = torch.cat([level.anchors for level in levels])
        each, before = [], 0
        for target in targets:
            matches = self.match(target.xyxy, anchors, levels)
            matches = matching.ignore_crowds(matches, anchors, target.ignored_xyxy)
            each.append(torch.where(matches >= 0, matches + before, matches))
            before += len(target.xyxy)
        labels = torch.stack(each)  # For now, rows among the objects of all the images.
        weights = 1 / (labels >= 0).sum(dim=1).clamp(min=1)
        images, rows = (labels >= 0).nonzero().unbind(dim=1)
        owners = labels[images, rows]
        labels[images, rows] = torch.cat([target.labels for target in targets])[owners]
        objects = torch.cat([target.xyxy for target in targets])[owners]
        offsets = torch.cat([level.offsets for level in levels], dim=1).flatten(0, 1)
        own = offsets.index_select(0, images * len(anchors) + rows).float()
        return Assigned(labels, weights, anchors[rows], own, objects, weights[images])

    def focal_loss(self, levels: list[Level], assigned: Assigned) -> Tensor:
        """In chunks that are worked out again in backward; else it holds eight times the logits."""

        def chunk_loss(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
            goals = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
            alpha, gamma = self.spec.focal_alpha, self.spec.focal_gamma
            losses = sigmoid_focal_loss(logits.float(), goals.float(), alpha, gamma)
            return (losses.sum(dim=1) * weights).sum()

        parts, sizes = [], [len(level.anchors) for level in levels]
        for level, labels in zip(levels, assigned.labels.split(sizes, dim=1), strict=True):
            weights = (labels != matching.IGNORED) * assigned.weights[:, None]
            at_once = _LOGITS_AT_ONCE.get(labels.device.type, _LOGITS_ON_ACCELERATORS)
            step = max(at_once // level.logits.shape[2], 1)
            columns = [
                column.flatten(0, 1).split(step) for column in (level.logits, labels, weights)
            ]
            parts += [
                recomputed(chunk_loss, *chunk, when=True) for chunk in zip(*columns, strict=True)
            ]
        return torch.stack(parts).sum()


def best_of(chances: Tensor, least: float, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """From [anchors, classes], the best scores with their anchors and labels."""
    scores, places = boxes.best(chances.flatten(), most)
    rows = (scores > least).nonzero()[:, 0]
    scores, places = scores[rows], places[rows]
    return scores, places // chances.shape[1], places % chances.shape[1]


class FinalConv(nn.Conv2d):
    """In float32 when predicting, since half precision would round scores into ties."""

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
