"""Cut each region out of the pyramid level that suits its size."""

from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_area, roi_align

from steadydet.models.backbone import STRIDES

_SAMPLES = 2  # In each direction of a bin.
_FAR_OUTSIDE = -1e4


class Pyramid:
    """torchvision's MultiScaleRoIAlign over one batch's maps."""

    def __init__(
        self, features: list[Tensor], canonical_side: float, strides: tuple[int, ...] = STRIDES
    ) -> None:
        self._features, self._canonical_side = features[: len(strides)], canonical_side
        self._strides, self.images = strides, features[0].shape[0]
        self._table: Tensor | None = None
        if features[0].is_cpu and not torch.compiler.is_exporting():
            rows = [level.permute(0, 2, 3, 1).flatten(0, 2) for level in self._features]
            self._table = torch.cat(rows).float()
        else:  # The kernel would make these copies at each call.
            self._features = [
                level.to(torch.float32, memory_format=torch.contiguous_format)
                for level in self._features
            ]

    def pool(self, xyxy: Tensor, images: Tensor, size: int) -> Tensor:
        """[regions, channels, size, size]. `images` says which image each region is in."""
        scale = torch.log2(box_area(xyxy).sqrt() / self._canonical_side)
        levels = (4 + scale + 1e-6).floor().clamp(2, 1 + len(self._strides)).long() - 2
        with torch.autocast(xyxy.device.type, enabled=False):
            if torch.compiler.is_exporting():
                return self._pool_by_level(xyxy, images, levels, size)
            pool = self.pool_by_kernel if self._table is None else self.pool_by_lookup
            return pool(xyxy, images, levels, size)

    def pool_by_kernel(self, xyxy: Tensor, images: Tensor, levels: Tensor, size: int) -> Tensor:
        """Each level gets all the regions, since picking out its share would wait for the GPU.

        Those of other levels are moved outside the map, where the kernel reads nothing and
        gives zeros.
        """
        numbers = torch.arange(len(self._strides), device=xyxy.device)
        moved = torch.where((levels == numbers[:, None])[..., None], xyxy, _FAR_OUTSIDE)
        regions = torch.cat([images.float().expand(len(numbers), -1)[..., None], moved], dim=2)
        parts = (
            roi_align(feature, level_regions, size, 1 / stride, _SAMPLES)
            for feature, level_regions, stride in zip(
                self._features, regions, self._strides, strict=True
            )
        )
        return reduce(Tensor.add_, parts)

    def pool_by_lookup(self, xyxy: Tensor, images: Tensor, levels: Tensor, size: int) -> Tensor:
        """The same numbers as a weighted sum of rows in one table of every level's pixels.

        torchvision's CPU kernel takes one channel at a time on one thread, and would be a third
        of a training step.
        """
        assert self._table is not None
        shapes = levels.new_tensor([[len(level), *level.shape[-2:]] for level in self._features])
        first_rows = shapes.prod(dim=1).cumsum(0) - shapes.prod(dim=1)
        _, heights, widths = shapes[levels].T
        x0, y0, x1, y1 = (xyxy / xyxy.new_tensor(self._strides)[levels, None]).T
        ys, y_weights = _taps(y0, y1, heights, size)
        xs, x_weights = _taps(x0, x1, widths, size)
        origins = first_rows[levels] + images * heights * widths
        ys = ys * widths[:, None, None] + origins[:, None, None]
        taps = (2 * _SAMPLES) ** 2
        indices = (ys[:, :, None, :, None] + xs[:, None, :, None, :]).reshape(-1, taps)
        weights = (y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]).reshape(
            -1, taps
        )
        pooled = functional.embedding_bag(
            indices, self._table, mode="sum", per_sample_weights=weights
        )
        return pooled.view(len(xyxy), size, size, self._table.shape[1]).permute(0, 3, 1, 2)

    def _pool_by_level(self, xyxy: Tensor, images: Tensor, levels: Tensor, size: int) -> Tensor:
        """For ONNX, whose runtimes do the same work for a region outside the map as for any."""
        regions = torch.cat([images[:, None].float(), xyxy], dim=1)
        pooled = xyxy.new_zeros((xyxy.shape[0], self._features[0].shape[1], size, size))
        for level, (feature, stride) in enumerate(zip(self._features, self._strides, strict=True)):
            rows = (levels == level).nonzero()[:, 0]
            pooled[rows] = roi_align(feature, regions[rows], size, 1 / stride, _SAMPLES)
        return pooled


def _taps(start: Tensor, end: Tensor, length: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Along one axis, the pixels that each bin reads and their weights: [regions, size, taps]."""
    steps = (torch.arange(size * _SAMPLES, device=start.device) + 0.5) / (size * _SAMPLES)
    positions = start[:, None] + steps * (end - start).clamp(min=1)[:, None]
    inside = (positions >= -1) & (positions <= length[:, None])
    last = (length - 1)[:, None]
    positions = torch.minimum(positions.clamp(min=0), last)
    low = positions.long()
    share = positions - low
    pixels = torch.stack([low, torch.minimum(low + 1, last)], dim=2)
    weights = torch.stack([1 - share, share], dim=2) * inside[:, :, None] / _SAMPLES
    shape = (len(start), size, 2 * _SAMPLES)
    return pixels.view(shape), weights.view(shape)
