"""A micro-batch on the device: its images, and their labels padded to one length."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from steadydet.models.boxes import PaddedBoxes


class Images(NamedTuple):
    pixels: Tensor  # [images, height, width, 3] from 0 to 255, padded at the right and the bottom.
    sizes: Tensor  # float32 [images, 2]: each image's height and width without the padding.

    @classmethod
    def single(cls, pixels: Tensor, height: int, width: int) -> "Images":
        """`torch.tensor([height, width])` would fix those two numbers in an export."""
        sides = [pixels.new_full((1, 1), side, dtype=torch.float32) for side in (height, width)]
        return cls(pixels[None], torch.cat(sides, dim=1))

    def limits(self) -> Tensor:
        """[images, 4]: the largest value of each coordinate of a box."""
        height, width = self.sizes.unbind(dim=1)
        return torch.stack([width, height, width, height], dim=1)

    def inside(self) -> Tensor:
        """[images, height, width]: False for the padding."""
        _, height, width, _ = self.pixels.shape
        rows, columns = (torch.arange(side, device=self.sizes.device) for side in (height, width))
        return (rows < self.sizes[:, :1])[:, :, None] & (columns < self.sizes[:, 1:])[:, None]


@dataclass(frozen=True)
class BatchTargets:
    """`Targets` for several images. Tensors are [images, objects] unless noted."""

    host_seeds: tuple[int, ...]  # `seeds`, for what is drawn on the host.
    batch_objects: tuple[int, ...]  # The count in each image of the whole batch, on all ranks.
    objects: PaddedBoxes
    crowds: PaddedBoxes
    labels: Tensor  # From 0.
    present: Tensor  # False for the padding.
    masks: Tensor  # [masks, grid, grid], of all images. One crowded image then pads no other.
    mask_rows: Tensor  # Each object's row in `masks`, or -1.
    seeds: Tensor  # [images]. Whatever the model samples for an image follows from its seed.
