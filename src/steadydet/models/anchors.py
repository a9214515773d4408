"""Reference boxes over feature maps."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator

from steadydet.models.spec import ModelSpec

Shapes = list[tuple[float, float]]  # Widths and heights, as shares of the input.
Sides = Sequence[int]  # A height and a width.
_VGG_SCALES = (0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05)
VGG_STRIDES = (8, 16, 32, 64, 100, 300)


def anchor_generator(spec: ModelSpec, levels: int) -> AnchorGenerator:
    """Sizes double from level to level."""
    sizes = tuple(
        tuple(int((spec.anchor_size << level) * scale) for scale in spec.anchor_scales)
        for level in range(levels)
    )
    return AnchorGenerator(sizes, (spec.anchor_ratios,) * levels)


class GridAnchors(nn.Module):
    """The anchors of torchvision's generator, in a few operations for each level."""

    cells: Tensor  # [levels, shapes, 4], around the origin.
    axes: Tensor  # Which coordinates of a box are horizontal, and which vertical.

    def __init__(self, spec: ModelSpec, levels: int) -> None:
        super().__init__()
        cells = torch.stack(anchor_generator(spec, levels).cell_anchors)
        self.per_cell = cells.shape[1]
        self.register_buffer("cells", cells, persistent=False)
        self.register_buffer("axes", torch.eye(2).tile(2), persistent=False)

    def forward(self, canvas: Sides, maps: Sequence[Sides]) -> list[Tensor]:
        """[anchors, 4] for each map."""
        (height, width), (across, down), levels = canvas, self.axes, []
        steps = torch.arange(height + width, device=across.device).float()[:, None, None]
        for cell, (rows, columns) in zip(self.cells, maps, strict=True):
            first_row = torch.addcmul(cell, steps[:columns], across * (width // columns))
            grid = torch.addcmul(first_row, steps[:rows, None], down * (height // rows))
            levels.append(grid.flatten(0, 2))
        return levels


def default_box_shapes(spec: ModelSpec) -> list[Shapes]:
    """SSD's default boxes for each map: two squares, and a box for each other ratio."""
    (first, last), count = spec.one_stage.box_scales, spec.one_stage.maps
    scales = [first + (last - first) * n / max(count - 1, 1) for n in range(count)] + [1.0]
    ratios = [[ratio for ratio in spec.anchor_ratios if ratio != 1]] * count
    if spec.one_stage.stock_body == "vgg":
        scales, ratios = list(_VGG_SCALES), [ratios[0][:n] for n in (2, 4, 4, 4, 2, 2)]
    shapes = []
    for scale, following, map_ratios in zip(scales, scales[1:], ratios, strict=False):
        between = math.sqrt(scale * following)
        oblongs = [(scale / math.sqrt(ratio), scale * math.sqrt(ratio)) for ratio in map_ratios]
        shapes.append([(scale, scale), (between, between), *oblongs])
    if spec.one_stage.small_first_boxes:
        wide = (first * math.sqrt(2), first / math.sqrt(2))
        shapes[0] = [(0.1, 0.1), wide, wide[::-1]]
    return shapes


def default_boxes(halves: Tensor, canvas: Sides, cells: Sides, stride: int | None) -> Tensor:
    """[cells * shapes, 4], from half of each of `Shapes`.

    With no `stride`, the map's cells share the input evenly.
    """
    ys, xs = (
        (torch.arange(count, device=halves.device) + 0.5) * (stride or side / count)
        for count, side in zip(cells, canvas, strict=True)
    )
    centres = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1).view(-1, 1, 2)
    halves = torch.stack([halves[:, 0] * canvas[1], halves[:, 1] * canvas[0]], dim=1)
    return torch.cat([centres - halves, centres + halves], dim=-1).view(-1, 4)
