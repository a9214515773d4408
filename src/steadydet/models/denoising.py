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
from steadydet.models.set_loss import Pairs, Truth, corners
from steadydet.models.spec import ModelSpec


class Noise(NamedTuple):
    """For each query of one image."""

    relabel: np.ndarray  # Uniform; the low ones take `labels`.
    labels: np.ndarray
    signs: np.ndarray  # For each edge.
    amounts: np.ndarray


def draw_noise(seed: int, queries: int, classes: int) -> Noise:
    rng = np.random.default_rng(seed)
    signs, amounts = rng.choice([-1, 1], (queries, 4)), rng.random((queries, 4), np.float32)
    return Noise(rng.random(queries), rng.integers(classes, size=queries), signs, amounts)


class Denoising:
    def __init__(self, spec: ModelSpec, batch_objects: Sequence[int]) -> None:
        counts = [min(count, spec.most_denoised) for count in batch_objects]
        self._spec, self._width = spec, max(counts)
        self._groups = max(spec.denoising // self._width, 1) if self._width else 0
        self.used = 2 * self._width * self._groups
        self.queries = round_up(max(self.used, 1), 2 * spec.denoising)  # Few shapes.
        self.copies = max(sum(counts) * self._groups, 1)

    def chosen(self, truth: Truth, seed: int) -> Truth:
        """A random part of the objects, where there are too many."""
        if len(truth.labels) <= self._width:
            return truth
        order = np.random.default_rng([seed, 1]).permutation(len(truth.labels))[: self._width]
        rows = host.send(order, truth.labels.device)
        return truth._replace(boxes=truth.boxes[rows], labels=truth.labels[rows])

    def inputs(self, truth: Truth, seed: int) -> tuple[Tensor, Tensor]:
        """One image's labels and boxes. Empty places have a label past the last, and no size."""
        spec, device, classes = self._spec, truth.labels.device, len(self._spec.classes)
        labels = truth.labels.new_full((self.queries,), classes)
        boxes = truth.boxes.new_zeros(self.queries, 4)
        if not len(truth.labels):
            return labels, boxes
        noise = draw_noise(seed, self.used, classes)
        half, place = np.divmod(np.arange(self.used), self._width)
        slots = np.flatnonzero(place < len(truth.labels))
        shifts = (noise.amounts + half[:, None] % 2) * noise.signs * spec.box_noise / 2
        others = np.where(noise.relabel < spec.label_noise / 2, noise.labels, -1)
        whole_numbers = np.stack([slots, place[slots], others[slots]])
        at, rows, other = host.send(whole_numbers, device)
        labels[at] = torch.where(other < 0, truth.labels[rows], other)
        shift = host.send(shifts[slots].astype(np.float32), device)
        moved = corners(truth.boxes[rows]) + shift * truth.boxes[rows, 2:].tile(2)
        boxes[at] = box_convert(moved.clamp(0, 1), "xyxy", "cxcywh")
        return labels, boxes

    def may_attend(self, ordinary: int, device: torch.device) -> Tensor:
        """Every query sees the ordinary ones, which come last, and its own group."""
        place = torch.arange(self.queries + ordinary, device=device)
        group = (place // max(2 * self._width, 1)).clamp(max=self._groups)
        group[self.queries :] = -1
        return ((group[:, None] == group) | (group < 0))[None, None]

    def pairs(self, truths: Sequence[Truth], layers: int) -> Pairs:
        rows = []
        for image, truth in enumerate(truths):
            layer, group, own = np.indices((layers, self._groups, len(truth.labels))).reshape(3, -1)
            query = 2 * self._width * group + own
            rows.append(np.stack([layer, np.full_like(layer, image), query, own], axis=1))
        return Pairs.of(np.concatenate(rows), truths)
