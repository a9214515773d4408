"""Reference boxes over feature maps."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList

from steadydet.models import host
from steadydet.models.spec import ModelSpec

Shapes = list[tuple[float, float]]  # Widths and heights, as shares of the input.
_VGG_SCALES = (0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05)
VGG_STRIDES = (8, 16, 32, 64, 100, 300)


def anchor_generator(spec: ModelSpec, levels: int) -> AnchorGenerator:
    """Sizes double from level to level."""
    sizes = tuple(
        tuple(int((spec.anchor_size << level) * scale) for scale in spec.anchor_scales)
        for level in range(levels)
    )
    return AnchorGenerator(sizes, (spec.anchor_ratios,) * levels)


def grid_anchors(generator: AnchorGenerator, pixels: Tensor, maps: Sequence[Tensor]) -> Tensor:
    # The generator copies the maps' dtype, and anchors need float32.
    grids = [pixels.new_empty((0, *level.shape[-2:]), dtype=torch.float32) for level in maps]
    (anchors,) = generator(ImageList(pixels, [pixels.shape[-2:]]), grids)
    return anchors


def default_box_shapes(spec: ModelSpec) -> list[Shapes]:
    """SSD's, for each map: two squares, and a box for each other ratio."""
    (first, last), count = spec.box_scales, spec.maps
    scales = [first + (last - first) * n / max(count - 1, 1) for n in range(count)] + [1.0]
    ratios = [[ratio for ratio in spec.anchor_ratios if ratio != 1]] * count
    if spec.stock_body == "vgg":
        scales, ratios = list(_VGG_SCALES), [ratios[0][:n] for n in (2, 4, 4, 4, 2, 2)]
    shapes = []
    for scale, following, own in zip(scales, scales[1:], ratios, strict=False):
        between = math.sqrt(scale * following)
        oblongs = [(scale / math.sqrt(ratio), scale * math.sqrt(ratio)) for ratio in own]
        shapes.append([(scale, scale), (between, between), *oblongs])
    if spec.small_first_boxes:
        wide = (first * math.sqrt(2), first / math.sqrt(2))
        shapes[0] = [(0.1, 0.1), wide, wide[::-1]]
    return shapes


def default_boxes(shapes: Shapes, level: Tensor, pixels: Tensor, stride: int | None) -> Tensor:
    """[cells * shapes, 4]. With no `stride`, the map's cells share the input evenly."""
    (height, width), (rows, columns) = pixels.shape[-2:], level.shape[-2:]
    ys, xs = (
        (torch.arange(cells, device=pixels.device) + 0.5) * (stride or side / cells)
        for cells, side in ((rows, height), (columns, width))
    )
    centres = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1).view(-1, 1, 2)
    halves = host.send([(min(w, 1) / 2, min(h, 1) / 2) for w, h in shapes], pixels.device)
    halves = torch.stack([halves[:, 0] * width, halves[:, 1] * height], dim=1)
    return torch.cat([centres - halves, centres + halves], dim=-1).view(-1, 4)
