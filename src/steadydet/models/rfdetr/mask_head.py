"""RF-DETR-Seg's head. A mask is a query's vector times a map at a quarter of the input's size."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.rf_detr.modeling_rf_detr import (
    RfDetrSegmentationBlock,
    RfDetrSegmentationMLPBlock,
)

from steadydet.models.recompute import recomputed
from steadydet.models.scratch import items_at_once

_STRIDE = 4


class Vectors(NamedTuple):
    """For each query, the linear function that turns a cell of a map into a mask's logit."""

    weights: Tensor  # [images, queries, channels]
    biases: Tensor  # [images, queries, 1]

    def part(self, queries: slice) -> "Vectors":
        return Vectors(self.weights[:, queries], self.biases[:, queries])

    def logits(self, cells: Tensor) -> Tensor:
        """From [images, channels, ...] to [images, queries, ...]."""
        flat = torch.baddbmm(self.biases, self.weights, cells.flatten(2).float())
        return flat.unflatten(2, cells.shape[2:])


class MaskHead(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, layers = config.d_model, config.decoder_layers
        self.blocks = nn.ModuleList(RfDetrSegmentationBlock(config) for _ in range(layers))
        self.spatial_features_proj = nn.Conv2d(width, width, 1)
        self.query_features_block = RfDetrSegmentationMLPBlock(config)
        self.query_features_proj = nn.Linear(width, width)
        self.segmentation_bias = nn.Parameter(torch.zeros(1))

    def maps(self, feature_map: Tensor, patch: int) -> list[Tensor]:
        """A map for each stage. The blocks are large and cheap, so backward recomputes them."""
        sides = [side * patch // _STRIDE for side in feature_map.shape[2:]]
        maps = [functional.interpolate(feature_map, sides, mode="bilinear")]
        for block in self.blocks:
            maps.append(recomputed(block, maps[-1], when=True))
        return maps

    def vectors(self, states: Tensor) -> Vectors:
        """The maps' last projection is applied to the queries instead, which are far fewer."""
        queries = self.query_features_proj(self.query_features_block(states))
        projection = self.spatial_features_proj
        assert projection.bias is not None
        biases = (queries * projection.bias).sum(dim=-1, keepdim=True) + self.segmentation_bias
        return Vectors(queries @ projection.weight.flatten(1), biases)

    def grids(self, last_map: Tensor, vectors: Vectors, xyxy: Tensor, side: int) -> Tensor:
        """Each query's chances on a grid over its box. Boxes are shares of the input."""
        images, _, rows, columns = last_map.shape
        steps = (torch.arange(side, device=xyxy.device) + 0.5) / side
        cells = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=-1).flatten(0, 1)
        query_bytes, at_once = images * (4 * rows * columns + 24 * side**2), xyxy.shape[1]
        if not torch.compiler.is_exporting():  # An export does not know the number of images.
            at_once = items_at_once(query_bytes, images, last_map)
        parts = []
        for start in range(0, xyxy.shape[1], at_once):
            chunk = slice(start, start + at_once)
            first, last = xyxy[:, chunk, None].chunk(2, dim=-1)
            logits = vectors.part(chunk).logits(last_map)
            parts.append(at_points(logits, first + cells * (last - first)))
        return torch.cat(parts, dim=1).sigmoid().view(-1, side, side)


def at_points(logits: Tensor, points: Tensor) -> Tensor:
    """Masks [images, n, rows, columns], each at its own points: [images, n, points, 2]."""
    values = sampled(logits.flatten(0, 1)[:, None], points.flatten(0, 1))
    return values.view(points.shape[:3])


def sampled(maps: Tensor, points: Tensor) -> Tensor:
    """[maps, channels, points]. A point is x and y, as shares of the map."""
    grid = 2 * points[:, None] - 1
    return functional.grid_sample(maps, grid, padding_mode="border", align_corners=False)[:, :, 0]
