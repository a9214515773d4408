"""TensorFlow's anchors: by row, column, ratio and scale, with nothing rounded."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from steadydet.models.anchors import Shapes, Sides
from steadydet.models.spec import ModelSpec

Pair = tuple[float, float]  # Across, then down.


def grid_shapes(spec: ModelSpec, level: int = 0) -> Shapes:
    """Widths and heights in pixels. Each `level` doubles them."""
    size = spec.anchor_size << level
    return [
        _shape(size * scale, ratio, spec)
        for ratio in spec.anchor_ratios
        for scale in spec.anchor_scales
    ]


def default_shapes(spec: ModelSpec) -> list[Shapes]:
    """SSD's boxes on each map, as shares of the input's shorter side."""
    head, between = spec.one_stage, spec.network.between_ratio
    (first, last), count = head.box_scales, head.maps
    spread = [first + (last - first) * n / (count - 1) for n in range(count)]
    scales, maps = [*(spec.network.box_scales or spread), 1.0], list[Shapes]()
    for scale, following in pairwise(scales[: count + 1]):
        boxes = [(scale, ratio) for ratio in spec.anchor_ratios]
        boxes += [(math.sqrt(scale * following), 1 / between)] if between > 0 else []
        if head.small_first_boxes and not maps:
            boxes = [(0.1, 1), (scale, 0.5), (scale, 2)]
        maps.append([_shape(*box, spec) for box in boxes])
    return maps


def around_origin(shapes: Shapes) -> Tensor:
    halves = torch.tensor(shapes) / 2
    return torch.cat([-halves, halves], dim=1)


def tiled(cell: Tensor, cells: Sides, stride: Pair, offset: Pair) -> Tensor:
    """[rows * columns * shapes, 4], from one cell's boxes around the origin."""
    xs, ys = (
        torch.arange(count, device=cell.device) * step + start
        for count, step, start in zip((cells[1], cells[0]), stride, offset, strict=True)
    )
    centres = torch.stack(torch.meshgrid(xs, ys, indexing="xy") * 2, dim=-1)
    return (centres[:, :, None] + cell).flatten(0, 2)


def _shape(size: float, ratio: float, spec: ModelSpec) -> Pair:
    """`ratio` is ours: height over width."""
    across, down = spec.network.anchor_base
    return across * size / math.sqrt(ratio), down * size * math.sqrt(ratio)
