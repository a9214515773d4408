"""MobileNet v1 and v2. With an FPN their taps are the pyramid's, and else they are SSD's two."""

from itertools import pairwise

from torch import nn

from steadydet.families.tensorflow_network import LayerStyle
from steadydet.models.spec import ModelSpec
from steadydet.models.tensorflow.layers import Body, Maker, Name, Residual, rounded_width, taps_of

_V1_WIDTHS = (64, 128, 128, 256, 256, 512, 512, 512, 512, 512, 512, 1024, 1024)
_V1_HALVING = (2, 4, 6, 12)
_V2_WIDTHS = (16, 24, 24, 32, 32, 32, 64, 64, 64, 64, 96, 96, 96, 160, 160, 160, 320)
_V2_HALVING = (1, 3, 6, 13)
_V2_EXPANSION = 6


def mobilenet_v1(spec: ModelSpec) -> Body:
    network, make, has_pyramid = spec.network, _maker(spec), spec.parsed_name.variant == "fpn"
    unscaled = [32, *_V1_WIDTHS]
    if has_pyramid and network.separable_neck:  # FPNLite narrows the last two blocks.
        unscaled[-2:] = 512, 256
    widths = [max(int(width * network.width), network.least_width) for width in unscaled]

    def name(slim: str, keras: str) -> Name:
        return Name(keras, f"{keras}_bn") if network.keras else Name.slim(f"MobilenetV1/{slim}")

    blocks: dict[str, nn.Module] = {
        "stem": make.layer(name("Conv2d_0", "conv1"), 3, widths[0], 3, 2)
    }
    for n, (inputs, outputs) in enumerate(pairwise(widths), 1):
        depthwise, stride = name(f"Conv2d_{n}_depthwise", f"conv_dw_{n}"), 1 + (n in _V1_HALVING)
        blocks[f"block{n}"] = nn.Sequential(
            make.layer(depthwise, inputs, inputs, 3, stride, "depthwise"),
            make.layer(name(f"Conv2d_{n}_pointwise", f"conv_pw_{n}"), inputs, outputs),
        )
    levels, named = (
        ("block3", "block5", "block11", "block13"),
        dict(zip(blocks, widths, strict=True)),
    )
    return Body(blocks, taps_of(levels, named, spec.levels[0] if has_pyramid else 4))


def mobilenet_v2(spec: ModelSpec) -> Body:
    network, make, has_pyramid = spec.network, _maker(spec), spec.parsed_name.variant == "fpn"

    def scaled(width: int) -> int:
        return rounded_width(width * network.width, network.least_width)

    def name(n: int, part: str) -> Name:
        if network.keras:
            scope = f"block_{n}_{part}" if n else f"expanded_conv_{part}"
            return Name(scope, f"{scope}_BN")
        return Name.slim(f"MobilenetV2/expanded_conv{f'_{n}' if n else ''}/{part}")

    stem = Name("Conv1", "bn_Conv1") if network.keras else Name.slim("MobilenetV2/Conv")
    inputs = scaled(32)
    blocks: dict[str, nn.Module] = {"stem": make.layer(stem, 3, inputs, 3, 2)}
    widths = {}
    for n, outputs in enumerate(map(scaled, _V2_WIDTHS)):
        inner, stride = inputs * (_V2_EXPANSION if n else 1), 1 + (n in _V2_HALVING)
        layers = [make.layer(name(n, "expand"), inputs, inner)] if n else []
        if n == _V2_HALVING[-1]:  # SSD looks inside this block.
            blocks["expanded"], widths["expanded"] = layers.pop(), inner
        layers.append(make.layer(name(n, "depthwise"), inner, inner, 3, stride, "depthwise"))
        layers.append(make.layer(name(n, "project"), inner, outputs, is_linear=True))
        kind = Residual if stride == 1 and inputs == outputs else nn.Sequential
        blocks[f"block{n}"], widths[f"block{n}"], inputs = kind(*layers), outputs, outputs
    if network.keras:
        last, width = Name("Conv_1", "Conv_1_bn"), min(scaled(1280), 1280)
    else:
        is_lite = has_pyramid and network.separable_neck
        last, width = Name.slim("MobilenetV2/Conv_1"), scaled(256 if is_lite else 1280)
    blocks["last"], widths["last"] = make.layer(last, inputs, width), width
    levels = ("block2", "block5", "block12" if has_pyramid else "expanded", "last")
    return Body(blocks, taps_of(levels, widths, spec.levels[0] if has_pyramid else 4))


def _maker(spec: ModelSpec) -> Maker:
    style = spec.network.body or LayerStyle()
    return Maker(style, spec.backbone_norm, spec.network.even_padding).restyled(bias=False)
