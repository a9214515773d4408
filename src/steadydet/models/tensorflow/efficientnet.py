"""EfficientNet, up to the last block that the API's EfficientDet looks at."""

import math

from torch import Tensor, nn

from steadydet.families.tensorflow_network import LayerStyle
from steadydet.models.spec import ModelSpec
from steadydet.models.tensorflow.layers import Body, Maker, Name, Residual, rounded_width, taps_of

# Each stack's width, kernel, blocks and first stride.
_STACKS = (
    *((16, 3, 1, 1), (24, 3, 2, 2), (40, 5, 2, 2), (80, 3, 3, 2)),
    *((112, 5, 3, 1), (192, 5, 4, 2), (320, 3, 1, 1)),
)
# How much wider and deeper each is than the first.
_SCALES = {
    **{"d0": (1.0, 1.0), "d1": (1.0, 1.1), "d2": (1.1, 1.2), "d3": (1.2, 1.4)},
    **{"d4": (1.4, 1.8), "d5": (1.6, 2.2), "d6": (1.8, 2.6), "d7": (2.0, 3.1)},
}
_EXPANSION = 6
# The API takes B0's blocks by name, though deeper networks have more in these stacks.
_LEVELS = ("stack1_block1", "stack2_block1", "stack4_block2", "stack6_block0")


class SqueezeExcite(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        means = input.mean(dim=(2, 3), keepdim=True)
        return input * super().forward(means)  # type: ignore[no-untyped-call]


def efficientnet(spec: ModelSpec) -> Body:
    make = Maker(LayerStyle(activation="SWISH"), spec.backbone_norm)
    wider, deeper = _SCALES[spec.parsed_name.backbone]
    inputs = rounded_width(32 * wider)
    blocks: dict[str, nn.Module] = {"stem": make.layer(_name("stem"), 3, inputs, 3, 2)}
    widths = {}
    for stack, (width, kernel, count, stride) in enumerate(_STACKS):
        outputs = rounded_width(width * wider)
        for block in range(math.ceil(count * deeper)):
            scope, inner = f"stack_{stack}/block_{block}", inputs * (_EXPANSION if stack else 1)
            own_stride, squeezed = 1 if block else stride, max(inputs // 4, 1)
            biased = make.restyled(bias=True)
            layers = [
                *([make.layer(_name(f"{scope}/expand"), inputs, inner)] if stack else []),
                make.layer(
                    _name(f"{scope}/depthwise"), inner, inner, kernel, own_stride, "depthwise"
                ),
                SqueezeExcite(
                    biased.conv(f"{scope}/se_reduce_conv2d", inner, squeezed),
                    nn.SiLU(),
                    biased.conv(f"{scope}/se_expand_conv2d", squeezed, inner),
                    nn.Sigmoid(),
                ),
                make.layer(_name(f"{scope}/project"), inner, outputs, is_linear=True),
            ]
            key, kind = f"stack{stack}_block{block}", Residual if block else nn.Sequential
            blocks[key], widths[key], inputs = kind(*layers), outputs, outputs
    return Body(blocks, taps_of(_LEVELS, widths, spec.levels[0]))


def _name(scope: str) -> Name:
    return Name(f"{scope}_conv2d", f"{scope}_bn")
