"""Inception v2, cut where Faster R-CNN cuts it."""

import torch
from torch import Tensor, nn

from steadydet.families.tensorflow_network import LayerStyle
from steadydet.models.spec import ModelSpec
from steadydet.models.tensorflow.layers import Body, HalvingPool, Maker, Name, Stage

# The widths of each branch's layers. A block with two branches halves the map.
_MIXED = {
    "3b": ((64,), (64, 64), (64, 96, 96), (32,)),
    "3c": ((64,), (64, 96), (64, 96, 96), (64,)),
    "4a": ((128, 160), (64, 96, 96)),
    "4b": ((224,), (64, 96), (96, 128, 128), (128,)),
    "4c": ((192,), (96, 128), (96, 128, 128), (128,)),
    "4d": ((160,), (128, 160), (128, 160, 160), (96,)),
    "4e": ((96,), (128, 192), (160, 192, 192), (96,)),
    "5a": ((128, 192), (192, 256, 256)),
    "5b": ((352,), (192, 320), (160, 224, 224), (128,)),
    "5c": ((352,), (192, 320), (192, 224, 224), (128,)),
}
_POOLED_BRANCH = 3


class Branches(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], dim=1)


def rcnn_inception(spec: ModelSpec) -> tuple[Body, nn.Module, int]:
    """The trunk, the stage that regions pass through, and that stage's width."""
    make, network = Maker(LayerStyle(activation="RELU"), spec.backbone_norm), spec.network

    def scaled(width: int) -> int:
        return max(int(width * network.width), network.least_width)

    first, width, inputs = _name("Conv2d_1a_7x7"), scaled(64), scaled(192)
    spread = 3 * min(width // 3, 8)
    stem = nn.Sequential(
        make.conv(first.conv, 3, spread, 7, 2, "depthwise"),
        make.pointwise(first.conv, spread, width),
        make.norm(first.norm, width),
        make.activation(),
        HalvingPool(),
    )
    blocks: dict[str, nn.Module] = {
        "stem": Stage(
            stem,
            make.layer(_name("Conv2d_2b_1x1"), width, width),
            nn.Sequential(make.layer(_name("Conv2d_2c_3x3"), width, inputs, 3), HalvingPool()),
        )
    }
    widths = {}
    for key, branches in _MIXED.items():
        scaled_branches = [list(map(scaled, branch)) for branch in branches]
        blocks[f"mixed_{key}"], inputs = _mixed(make, key, inputs, scaled_branches)
        widths[key] = inputs
    regions = nn.Sequential(*(blocks[f"mixed_5{letter}"] for letter in "abc"))
    return Body(blocks, {"mixed_4e": widths["4e"]}), regions, inputs


def _mixed(make: Maker, key: str, inputs: int, branches: list[list[int]]) -> tuple[Branches, int]:
    halves, built = len(branches) == 2, Branches()
    for number, widths in enumerate(branches):
        layers = nn.Sequential()
        if number == _POOLED_BRANCH:
            average = nn.AvgPool2d(3, 1, 1, count_include_pad=False)
            layers.append(nn.MaxPool2d(3, 1, 1) if key == "5c" else average)
        for depth, (before, width) in enumerate(zip([inputs, *widths], widths, strict=False)):
            kernel, stride = 3 if depth else 1, 2 if halves and depth == len(widths) - 1 else 1
            place = "1a" if stride == 2 else "0" + "abc"[len(layers)]
            name = _name(f"Mixed_{key}/Branch_{number}/Conv2d_{place}_{kernel}x{kernel}")
            layers.append(make.layer(name, before, width, kernel, stride))
        built.append(layers)
    if halves:
        built.append(HalvingPool())
    return built, sum(widths[-1] for widths in branches) + (inputs if halves else 0)


def _name(layer: str) -> Name:
    return Name.slim(f"InceptionV2/{layer}")
