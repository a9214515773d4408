"""DINOv2 with attention in windows. transformers' own forward pass scrambles a non-square input."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from steadydet.core.sizes import round_up
from steadydet.models.recompute import recomputed
from steadydet.models.weights.rfdetr_files import with_attention_names

POSITIONS = "embeddings.position_embeddings"
PATCHES = "embeddings.patch_embeddings.projection.weight"
_LAYER_DECAY = 0.8


def feature_maps(body: Any, pixels: Tensor, *, frugal: bool) -> list[Tensor]:
    """The maps of the four layers that the projector reads."""
    config, embeddings = body.config, body.embeddings
    windows, patch = config.num_windows, config.patch_size
    sides = [round_up(side, patch * windows) for side in pixels.shape[2:]]
    if sides != list(pixels.shape[2:]):  # Boxes are shares of the input, so they stay right.
        pixels = functional.interpolate(pixels, sides, mode="bilinear")
    images, rows, columns = pixels.shape[0], sides[0] // patch, sides[1] // patch
    positions = embeddings.position_embeddings[0]
    tokens = embeddings.patch_embeddings(pixels) + _stretched(positions[1:], rows, columns)
    tokens = tokens.reshape(images, windows, rows // windows, windows, columns // windows, -1)
    tokens = tokens.transpose(2, 3).flatten(3, 4).flatten(0, 2)
    class_tokens = (embeddings.cls_token + positions[0]).expand(tokens.shape[0], -1, -1)
    tokens, maps = torch.cat([class_tokens, tokens], dim=1), []
    for depth, layer in enumerate(body.encoder.layer, 1):
        tokens = recomputed(layer, tokens, when=frugal)
        if depth in config.out_indices:
            cells = body.layernorm(tokens[:, 1:])
            cells = cells.reshape(images, windows, windows, rows // windows, columns // windows, -1)
            maps.append(cells.transpose(2, 3).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2))
    return maps


def from_dinov2(tensors: Mapping[str, Tensor], patch: int, grid: int) -> dict[str, Tensor]:
    """DINOv2's weights, resampled for another patch size and another grid of positions."""
    renamed = {
        with_attention_names(key.removeprefix("dinov2.")): tensor.float()
        for key, tensor in tensors.items()
    }
    kernel, positions = renamed[PATCHES], renamed[POSITIONS][0]
    resized = functional.interpolate(kernel, (patch, patch), mode="bicubic")
    renamed[PATCHES] = resized * (kernel.shape[-1] / patch) ** 2
    renamed[POSITIONS] = torch.cat([positions[:1], _stretched(positions[1:], grid, grid)])[None]
    return renamed


def rate_by_depth(name: str, layers: int) -> float:
    """Early layers know what is general, so each learns more slowly than the next."""
    layer = re.search(r"\.layer\.(\d+)\.", name)
    depth = int(layer[1]) + 1 if layer else 0 if ".embeddings." in name else layers
    return _LAYER_DECAY ** (layers - depth)


def _stretched(positions: Tensor, rows: int, columns: int) -> Tensor:
    """A square grid of embeddings, [cells, channels], resampled to rows x columns."""
    side = math.isqrt(positions.shape[0])
    if rows == columns == side:
        return positions
    with torch.autocast(positions.device.type, enabled=False):
        down, across = (_cubic_weights(side, count, positions) for count in (rows, columns))
        return (across @ (down @ positions.view(side, -1)).view(rows, side, -1)).flatten(0, 1)


def _cubic_weights(before: int, after: int, like: Tensor) -> Tensor:
    """Antialiased bicubic resampling as a matrix, since ONNX cannot take `interpolate`'s."""
    old, new = (torch.arange(count, device=like.device) + 0.5 for count in (before, after))
    x = (old - new[:, None] * (before / after)).abs() / max(before / after, 1)
    near, far = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    weights = torch.where(x < 1, near, far * (x < 2))
    return weights / weights.sum(dim=1, keepdim=True)
