"""RT-DETR's denoising queries: noisy copies of the objects, which the decoder learns to restore.

A group has a slightly moved copy of each object, then a far moved one that should be rejected.
Groups have the same size in every image of the batch, however the batch is split.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_convert

from steadydet.core.sizes import round_up
from steadydet.models import host
from steadydet.models.boxes import take_rows
from steadydet.models.detr.loss import Pairs, Truth, corners
from steadydet.models.spec import ModelSpec


class Noise(NamedTuple):
    """The random draws for each denoising query of one image."""

    relabel: np.ndarray  # Uniform numbers. Queries with a low one take their label from `labels`.
    labels: np.ndarray
    signs: np.ndarray  # For each edge.
    amounts: np.ndarray


def draw_noise(seed: int, queries: int, classes: int) -> Noise:
    rng = np.random.default_rng(seed)
    signs, amounts = rng.choice([-1, 1], (queries, 4)), rng.random((queries, 4), np.float32)
    return Noise(rng.random(queries), rng.integers(classes, size=queries), signs, amounts)


class Denoising:
    def __init__(self, spec: ModelSpec, batch_objects: Sequence[int]) -> None:
        counts = [min(count, spec.detr.most_denoised) for count in batch_objects]
        self._spec, self._width = spec, max(counts)
        self._groups = max(spec.detr.denoising // self._width, 1) if self._width else 0
        self.used = 2 * self._width * self._groups
        self.queries = round_up(
            max(self.used, 1), 2 * spec.detr.denoising
        )  # Rounding keeps the shapes few.
        self.copies = max(sum(counts) * self._groups, 1)

    def chosen_rows(self, objects: int, seed: int) -> np.ndarray:
        """All of an image's objects, or a random part where there are too many."""
        if objects <= self._width:
            return np.arange(objects)
        return np.random.default_rng([seed, 1]).permutation(objects)[: self._width]

    def inputs(
        self, truth: Truth, chosen: Sequence[np.ndarray], seeds: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Each query's label and box. Empty places have a label past the last, and no size."""
        spec, device, classes = self._spec, truth.labels.device, len(self._spec.classes)
        # For each query: its object's row, and a label to take in place of that object's, or -1.
        choices = np.zeros((2, len(seeds), self.queries), np.int64)
        choices[1] = classes
        shifts = np.zeros((len(seeds), self.queries, 4), np.float32)
        half, place = np.divmod(np.arange(self.used), max(self._width, 1))
        for image, (rows, seed) in enumerate(zip(chosen, seeds, strict=True)):
            noise, slots = draw_noise(seed, self.used, classes), np.flatnonzero(place < len(rows))
            others = np.where(noise.relabel < spec.detr.label_noise / 2, noise.labels, -1)
            choices[:, image, slots] = rows[place[slots]], others[slots]
            amounts = (noise.amounts + half[:, None] % 2) * noise.signs * spec.detr.box_noise / 2
            shifts[image, slots] = amounts[slots]
        object_rows, other_labels = host.send(choices, device)
        labels = torch.where(other_labels < 0, truth.labels.gather(1, object_rows), other_labels)
        boxes = take_rows(truth.boxes, object_rows)
        moved = corners(boxes) + host.send(shifts, device) * boxes[..., 2:].tile(2)
        boxes = box_convert(moved.clamp(0, 1), "xyxy", "cxcywh")
        return labels, boxes.masked_fill(labels[..., None] == classes, 0)

    def may_attend(self, ordinary: int, device: torch.device) -> Tensor:
        """Every query sees the ordinary ones, which come last, and its own group."""
        place = torch.arange(self.queries + ordinary, device=device)
        group = (place // max(2 * self._width, 1)).clamp(max=self._groups)
        group[self.queries :].fill_(-1)
        return ((group[:, None] == group) | (group < 0))[None, None]

    def pairs(self, truth: Truth, chosen: Sequence[np.ndarray], layers: int) -> Pairs:
        parts = []
        for image, rows in enumerate(chosen):
            layer, group, place = np.indices((layers, self._groups, len(rows))).reshape(3, -1)
            query = 2 * self._width * group + place
            parts.append(np.stack([layer, np.full_like(layer, image), query, rows[place]]))
        return Pairs.of(np.concatenate(parts, axis=1), truth)
