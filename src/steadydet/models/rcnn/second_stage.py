"""What every R-CNN's second stage shares: its losses, and running a head over regions."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from steadydet.core.sizes import round_up
from steadydet.models import boxes, matching
from steadydet.models.rcnn.roi_targets import MaskGoals, Regions, pad_boxes
from steadydet.models.recompute import recomputed
from steadydet.models.spec import ModelSpec

BOX_WEIGHTS = (10.0, 5.0)
# Region counts are shapes too, and each new shape is remembered by allocators and kernel caches.
BOX_MULTIPLE, DEEP_BOX_MULTIPLE = 64, 8


class Maps(Protocol):
    """A micro-batch's feature maps, from which regions are cut."""

    images: int

    def pool(self, xyxy: Tensor, images: Tensor, size: int) -> Tensor: ...


class SecondStage(nn.Module, ABC):
    huber_delta = 1 / 9

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec, self.frugal = spec, False

    def box_losses(self, pyramid: Maps, regions: Regions) -> dict[str, Tensor]:
        xyxy, objects, slots = (
            column.flatten(0, 1) for column in (regions.xyxy, regions.objects, regions.slots)
        )
        images = torch.arange(len(xyxy), device=xyxy.device) // self.spec.rcnn.rois
        logits, deltas = self._classify(pyramid, xyxy, images)
        counted = regions.matches != matching.IGNORED
        weights = (counted / counted.sum(dim=1, keepdim=True).clamp(min=1)).flatten()
        own_deltas = deltas.gather(1, slots[:, None, None].expand(-1, 1, 4))[:, 0]
        location = functional.smooth_l1_loss(
            own_deltas,
            boxes.encode(objects, xyxy, BOX_WEIGHTS),
            beta=self.huber_delta,
            reduction="none",
        )
        return {
            "class": (self._class_errors(logits, slots) * weights).sum(),
            "box": (location.sum(dim=1) * (slots > 0) * weights).sum(),
        }

    def mask_loss(self, pyramid: Maps, examples: MaskGoals) -> Tensor:
        xyxy, images, slots, goals, weights = examples
        logits = self._draw(pyramid, xyxy, images, slots)
        errors = functional.binary_cross_entropy_with_logits(logits, goals, reduction="none")
        errors = errors.mean(dim=(1, 2))
        if self.spec.rcnn.dice_weight:  # Without it, a thin object's mask stays empty for long.
            chances = logits.sigmoid()
            shared, both = (chances * goals).sum(dim=(1, 2)), (chances + goals).sum(dim=(1, 2))
            errors = errors + self.spec.rcnn.dice_weight * (1 - (2 * shared + 1) / (both + 1))
        return (errors * weights).sum()

    @abstractmethod
    def _classify(self, pyramid: Maps, xyxy: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and deltas for each slot. Slot 0 is the background."""

    @abstractmethod
    def _draw(self, pyramid: Maps, xyxy: Tensor, images: Tensor, slots: Tensor) -> Tensor:
        """Mask logits for each region's own class only."""

    def _class_errors(self, logits: Tensor, slots: Tensor) -> Tensor:
        return functional.cross_entropy(logits, slots, reduction="none")

    def _in_pieces(
        self,
        head: Callable[..., Tensor],
        multiple: int,
        image_count: int,
        xyxy: Tensor,
        *columns: Tensor,
    ) -> Tensor:
        """Run a head over regions, padded to a multiple, and in pieces where that saves memory."""
        count = xyxy.shape[0]
        if torch.compiler.is_exporting():  # One spare region, as runtimes stumble over none.
            filled = [functional.pad(column, (0, 1)) for column in columns]
            return head(pad_boxes(xyxy, count + 1), *filled)[:count]
        padded = piece = round_up(max(count, 1), multiple)
        if self.frugal:
            piece = 2 * multiple
        elif xyxy.is_cpu:  # Pieces that fit in the cache are faster.
            piece = 4 * multiple
        elif not torch.is_grad_enabled():  # Evaluation must need less memory than a step.
            piece = 4 * multiple * image_count
        filled = [functional.pad(column, (0, padded - count)) for column in columns]
        pieces = zip(*(t.split(piece) for t in (pad_boxes(xyxy, padded), *filled)), strict=True)
        return torch.cat([recomputed(head, *inputs, when=self.frugal) for inputs in pieces])[:count]


def start_small(layer: nn.Linear | nn.Conv2d, deviation: float) -> None:
    """New last layers start near zero, so their first gradients do not wreck what is pretrained."""
    nn.init.normal_(layer.weight, std=deviation)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
