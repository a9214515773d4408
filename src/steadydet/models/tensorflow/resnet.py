"""ResNet v1, with its strides where TensorFlow 1's R-CNN or the other models put them."""

from torch import Tensor, nn

from steadydet.families.tensorflow_network import LayerStyle, TensorflowNetwork
from steadydet.models.spec import ModelSpec
from steadydet.models.tensorflow.layers import Body, HalvingPool, Maker, Name, Stage, taps_of

_UNITS = {"resnet50": (3, 4, 6, 3), "resnet101": (3, 4, 23, 3), "resnet152": (3, 8, 36, 3)}
_STYLE = LayerStyle(activation="RELU", epsilon=1e-5)
_LEVELS = ("layer1", "layer2", "layer3", "layer4")


class Bottleneck(nn.Module):
    def __init__(
        self,
        make: Maker,
        names: list[Name],
        widths: tuple[int, int, int],
        strides: tuple[int, int],
        dilation: int,
        activation: nn.Module,
    ) -> None:
        """`widths` go from the input's to the output's. `strides` are the first two layers'."""
        super().__init__()
        (inputs, inner, outputs), self._stride = widths, max(strides)
        self.layers = nn.Sequential(
            make.layer(names[1], inputs, inner, 1, strides[0]),
            make.layer(names[2], inner, inner, 3, strides[1], dilation=dilation),
            make.layer(names[3], inner, outputs, is_linear=True),
        )
        self.shortcut, self.activation = None, activation
        if inputs != outputs:
            self.shortcut = make.layer(names[0], inputs, outputs, 1, self._stride, is_linear=True)

    def forward(self, x: Tensor) -> Tensor:
        kept = self.shortcut(x) if self.shortcut else x[:, :, :: self._stride, :: self._stride]
        return self.activation(self.layers(x) + kept)


def pyramid_resnet(spec: ModelSpec) -> Body:
    blocks, widths = _blocks(spec, [(1, 1), (2, 1), (2, 1), (2, 1)])
    return Body(blocks, taps_of(_LEVELS, widths, spec.levels[0]))


def rcnn_resnet(spec: ModelSpec) -> tuple[Body, nn.Module, int]:
    """The trunk, the stage that regions pass through, and that stage's width."""
    if spec.network.keras:
        blocks, widths = _blocks(spec, [(1, 1), (2, 1), (2, 1), (2, 1)])
    else:
        is_atrous = spec.network.stride == 8
        strides = [(1, 2), (1, 1 if is_atrous else 2), (1, 1), (1, 1)]
        blocks, widths = _blocks(spec, strides, dilated=2 if is_atrous else None)
    return Body(blocks, {"layer3": widths["layer3"]}), blocks["layer4"], widths["layer4"]


def _blocks(
    spec: ModelSpec, strides: list[tuple[int, int]], dilated: int | None = None
) -> tuple[dict[str, nn.Module], dict[str, int]]:
    """`strides` are those of each stage's first 1x1 layer, and of its last 3x3 layer."""
    network, backbone = spec.network, spec.parsed_name.backbone
    make = Maker(network.body or _STYLE, spec.backbone_norm, even_padding=True).restyled(bias=False)
    if not network.keras:  # TensorFlow 1's ResNet keeps its epsilon, whatever the config says.
        make = make.restyled(epsilon=_STYLE.epsilon)
    scope = f"resnet_v1_{backbone.removeprefix('resnet')}"
    stem = Name("conv1_conv", "conv1_bn") if network.keras else Name.slim(f"{scope}/conv1")
    inputs = _scaled(64, network) if network.keras else 64
    blocks: dict[str, nn.Module] = {
        "conv1": nn.Sequential(make.layer(stem, 3, inputs, 7, 2), HalvingPool())
    }
    widths = {}
    for stage, (count, (first, last)) in enumerate(zip(_UNITS[backbone], strides, strict=True)):
        inner, units = _scaled(64 << stage, network), []
        outputs = _scaled(256 << stage, network) if network.keras else 4 * inner
        for unit in range(1, count + 1):
            if network.keras:
                start = f"conv{stage + 2}_block{unit}"
                names = [Name(f"{start}_{n}_conv", f"{start}_{n}_bn") for n in range(4)]
            else:
                start = f"{scope}/block{stage + 1}/unit_{unit}/bottleneck_v1"
                names = [Name.slim(f"{start}/{n}") for n in ("shortcut", "conv1", "conv2", "conv3")]
            own = first if unit == 1 else 1, last if unit == count else 1
            after_sum = make.activation() if network.keras else nn.ReLU(inplace=True)
            dilation = 2 if stage == dilated else 1
            units.append(
                Bottleneck(make, names, (inputs, inner, outputs), own, dilation, after_sum)
            )
            inputs = outputs
        blocks[_LEVELS[stage]], widths[_LEVELS[stage]] = Stage(*units), outputs
    return blocks, widths


def _scaled(width: int, network: TensorflowNetwork) -> int:
    return max(int(width * network.width), network.least_width)
