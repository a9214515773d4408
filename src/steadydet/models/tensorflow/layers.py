"""Layers that pad as TensorFlow's do, and that know the names of their variables there."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from steadydet.families.tensorflow_network import LayerStyle
from steadydet.models.norms import FrozenNorm, group_norm
from steadydet.models.one_stage.base import FinalConv
from steadydet.models.recompute import recomputed
from steadydet.models.spec import Norm

Module = TypeVar("Module", bound=nn.Module)
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "NONE": nn.Identity,
    "RELU": partial(nn.ReLU, inplace=True),
    "RELU_6": partial(nn.ReLU6, inplace=True),
    "SWISH": nn.SiLU,
}


class Origin(NamedTuple):
    """Where a layer's tensors are in a TensorFlow checkpoint."""

    scope: str  # The end of the variables' names, before the last slash.
    kernel: str = "weights"  # What the weight is called.
    is_boxes: bool = False  # TensorFlow's outputs are y, x, height, width. Ours start with x.
    spare_rows: int = 0  # Ours has this many for the background, where TensorFlow's has none.


def from_tensorflow(layer: Module, origin: Origin) -> Module:
    vars(layer)["origin"] = origin
    return layer


class Name(NamedTuple):
    """The scopes of a convolution and of its norm."""

    conv: str
    norm: str = ""

    @classmethod
    def slim(cls, scope: str) -> "Name":
        return cls(scope, f"{scope}/BatchNorm")

    @classmethod
    def added(cls, scope: str, keras: bool, separable: bool = False) -> "Name":
        """For a layer that the API adds after the backbone."""
        ending = "_depthwise_conv" if separable else "_conv"
        return cls(scope + ending, f"{scope}_batchnorm") if keras else cls.slim(scope)


def padded(x: Tensor, kernel: int, value: float = 0.0) -> Tensor:
    """TensorFlow's SAME padding for a stride of 2. The odd pixel goes last."""
    totals = [kernel - 2 + side % 2 for side in (x.shape[3], x.shape[2])]
    sides = [side for total in totals for side in (total // 2, total - total // 2)]
    return functional.pad(x, sides, value=value)


class HalvingConv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(padded(input, self.kernel_size[0]))


class HalvingPool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return functional.max_pool2d(padded(x, 3, -torch.inf), 3, 2)


def doubled(coarse: Tensor, like: Tensor) -> Tensor:
    larger = functional.interpolate(coarse, scale_factor=2.0)
    return larger[:, :, : like.shape[2], : like.shape[3]]


class Maker(NamedTuple):
    """Makes layers in one style."""

    style: LayerStyle
    norm_kind: Norm
    even_padding: bool = False

    def restyled(self, **changes: object) -> "Maker":
        return self._replace(style=self.style.model_copy(update=changes))

    def layer(
        self,
        name: Name,
        inputs: int,
        outputs: int,
        kernel: int = 1,
        stride: int = 1,
        kind: Literal["full", "depthwise", "separable"] = "full",
        *,
        dilation: int = 1,
        is_linear: bool = False,
    ) -> nn.Sequential:
        """A convolution, its norm and its activation."""
        conv = self.conv(name.conv, inputs, outputs, kernel, stride, kind, dilation=dilation)
        activation = nn.Identity() if is_linear else self.activation()
        return nn.Sequential(conv, self.norm(name.norm, outputs), activation)

    def conv(
        self,
        scope: str,
        inputs: int,
        outputs: int,
        kernel: int = 1,
        stride: int = 1,
        kind: Literal["full", "depthwise", "separable"] = "full",
        *,
        dilation: int = 1,
    ) -> nn.Module:
        if kind == "separable":
            first = self.restyled(bias=False).conv(
                scope, inputs, inputs, kernel, stride, "depthwise"
            )
            return nn.Sequential(first, self.pointwise(scope, inputs, outputs))
        groups, bias = inputs if kind == "depthwise" else 1, self.style.bias
        if stride == 2 and kernel > 1 and not self.even_padding:
            conv: nn.Conv2d = HalvingConv(inputs, outputs, kernel, 2, groups=groups, bias=bias)
        else:
            padding = dilation * (kernel // 2)
            conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, groups, bias)
        leaf = "depthwise_weights" if kind == "depthwise" else "weights"
        return from_tensorflow(conv, Origin(scope, leaf))

    def pointwise(self, scope: str, inputs: int, outputs: int) -> nn.Module:
        """The second half of a separable convolution."""
        conv = nn.Conv2d(inputs, outputs, 1, bias=self.style.bias)
        return from_tensorflow(conv, Origin(scope, "pointwise_weights"))

    def norm(self, scope: str, channels: int) -> nn.Module:
        if self.style.epsilon is None:
            return nn.Identity()
        if self.norm_kind == "group":
            return group_norm(channels)
        return from_tensorflow(FrozenNorm(channels, self.style.epsilon), Origin(scope))

    def activation(self) -> nn.Module:
        return _ACTIVATIONS[self.style.activation]()


def predictor(origin: Origin, inputs: int, outputs: int, kernel: int, bias: float = 0) -> FinalConv:
    shape = nn.Conv2d(inputs, outputs, kernel, device="meta")
    return from_tensorflow(FinalConv.replacing(shape, bias), origin)


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)  # type: ignore[no-untyped-call]


class Stage(nn.Sequential):
    """Units whose activations are recomputed one at a time, when memory is short."""


class Body(nn.ModuleDict):
    """Named blocks that run in order. `taps` gives the width of each whose output is wanted."""

    def __init__(self, blocks: Mapping[str, nn.Module], taps: Mapping[str, int]) -> None:
        last = list(blocks).index(list(taps)[-1])
        super().__init__(dict(list(blocks.items())[: last + 1]))
        self.taps, self.channels, self.frugal = list(taps), list(taps.values()), False

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = []
        for name, block in self.items():
            for unit in block if isinstance(block, Stage) else [block]:
                x = recomputed(unit, x, when=self.frugal)
            if name in self.taps:
                maps.append(x)
        return maps


def taps_of(levels: Sequence[str], widths: Mapping[str, int], first: int) -> dict[str, int]:
    """`levels` names the blocks at strides 4 to 32. `first` is a stride as a power of two."""
    return {name: widths[name] for name in levels[first - 2 :]}


def rounded_width(width: float, least: int = 8) -> int:
    """The nearest multiple of 8, unless that is over a tenth narrower."""
    nearest = max(least, int(width + 4) // 8 * 8)
    return nearest + 8 if nearest < 0.9 * width else nearest
