"""What turns a body's maps into a head's: SSD's shrinking layers, an FPN, or BiFPN."""

from typing import Literal

import torch
from torch import Tensor, nn

from steadydet.models.spec import ModelSpec
from steadydet.models.tensorflow.layers import (
    HalvingPool,
    Maker,
    Name,
    Origin,
    doubled,
    from_tensorflow,
)

_SHRINKING_WIDTHS = (512, 256, 256, 128)
_LAST_BODY_LEVEL = 5


class ShrinkingLayers(nn.ModuleList):
    def __init__(self, spec: ModelSpec, make: Maker, channels: list[int]) -> None:
        super().__init__()
        network, self.channels = spec.network, list(channels)
        base = "layer_19" if "v2" in spec.parsed_name.backbone else "Conv2d_13_pointwise"
        for n, unscaled in enumerate(_SHRINKING_WIDTHS[: spec.one_stage.maps - 2], 2):
            inner, width = _scaled(unscaled // 2, spec), _scaled(unscaled, spec)
            first = Name.added(f"{base}_1_Conv2d_{n}_1x1_{inner}", network.keras)
            scope = f"{base}_2_Conv2d_{n}_3x3_s2_{width}"
            layers, last = (
                [make.layer(first, self.channels[-1], inner)],
                Name.added(scope, network.keras),
            )
            if network.separable_neck:
                depthwise = Name.added(f"{scope}_depthwise", network.keras)
                layers.append(make.layer(depthwise, inner, inner, 3, 2, "depthwise"))
                layers.append(make.layer(last, inner, width))
            else:
                layers.append(make.layer(last, inner, width, 3, 2))
            self.append(nn.Sequential(*layers))
            self.channels.append(width)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        for layers in self:
            maps = [*maps, layers(maps[-1])]
        return maps


class Fpn(nn.Module):
    """Its top map is not smoothed. In Keras, a map feeds the one below after its smoothing."""

    def __init__(self, spec: ModelSpec, make: Maker, channels: list[int]) -> None:
        super().__init__()
        backbone, width = spec.parsed_name.backbone, _scaled(spec.channels, spec)
        separable = spec.network.separable_neck and not backbone.startswith("resnet")
        kind: Literal["full", "separable"] = "separable" if separable else "full"

        def layer(scope: str, stride: int) -> nn.Module:
            name = Name.added(scope, spec.network.keras, separable)
            return make.layer(name, width, width, 3, stride, kind)

        self.projections = nn.ModuleList(
            make.restyled(bias=True).conv(f"projection_{n}", inputs, width)
            for n, inputs in enumerate(channels, 1)
        )
        self.smoothing = nn.ModuleList(layer(f"smoothing_{n}", 1) for n in range(1, len(channels)))
        # The coarse layers are numbered on from the backbone's last.
        word, first = ("Conv2d_", 20 if "v2" in backbone else 14)
        word, first = ("block", 5) if backbone.startswith("resnet") else (word, first)
        count = spec.levels[1] - _LAST_BODY_LEVEL
        self.coarse = nn.ModuleList(layer(f"bottom_up_{word}{first + n}", 2) for n in range(count))
        self.channels, self._keras = [width] * (len(channels) + count), spec.network.keras

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        maps = [project(level) for project, level in zip(self.projections, maps, strict=True)]
        above = maps[-1]
        for n in reversed(range(len(maps) - 1)):
            total = maps[n] + doubled(above, maps[n])
            maps[n] = self.smoothing[n](total)
            above = maps[n] if self._keras else total
        for layer in self.coarse:
            maps.append(layer(maps[-1]))
        return maps


class Fusion(nn.Module):
    """Adds maps of one shape, each with a learned share."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(count))

    def forward(self, maps: list[Tensor]) -> Tensor:
        weights = self.weight.relu()
        shares = (weights / (weights.sum() + 1e-4)).to(maps[0].dtype).unbind()
        total = maps[0] * shares[0]
        for level, share in zip(maps[1:], shares[1:], strict=True):
            total = torch.addcmul(total, level, share)
        return total


class BifpnNode(nn.Module):
    """Fuses maps of its own level with that of the node before it, a level above or below."""

    def __init__(self, spec: ModelSpec, make: Maker, name: str, inputs: list[nn.Module]) -> None:
        super().__init__()
        self.inputs, self.fusion = nn.ModuleList(inputs), None
        if spec.network.bifpn_weighs:
            origin = Origin(f"{name}/combine", "bifpn_combine_weights")
            self.fusion = from_tensorflow(Fusion(len(inputs)), origin)
        scope, width = f"{name}/post_combine", spec.channels
        names = Name(f"{scope}/separable_conv", f"{scope}/batchnorm")
        conv = make.layer(names, width, width, 3, 1, "separable", is_linear=True)
        self.layers, self._goes_down = nn.Sequential(make.activation(), conv), "_dn_" in name

    def forward(self, sources: list[Tensor]) -> Tensor:
        maps = [prepare(source) for prepare, source in zip(self.inputs, sources, strict=True)]
        if self._goes_down:
            maps[-1] = doubled(maps[-1], maps[0])
        return self.layers(self.fusion(maps) if self.fusion else sum(maps))


class Bifpn(nn.Module):
    """Nodes have TensorFlow's names: 2_dn_lvl_4 is at level 4 on the second way down."""

    def __init__(self, spec: ModelSpec, make: Maker, channels: list[int]) -> None:
        super().__init__()
        (first, last), width = spec.levels, spec.channels
        self._given = [f"0_up_lvl_{level}" for level in range(first, _LAST_BODY_LEVEL + 1)]
        body_widths = dict(zip(self._given, channels, strict=True))

        def prepared(source: str, node: str, *, halves: bool) -> nn.Module:
            layers, scope = nn.Sequential(), f"{node}/input_{source}/1x1_pre_sample"
            if source in body_widths:
                name = Name(f"{scope}/conv", f"{scope}/batchnorm")
                layers.append(make.layer(name, body_widths[source], width, is_linear=True))
            return layers.append(HalvingPool()) if halves else layers

        self.coarse, self.nodes, latest = nn.ModuleDict(), nn.ModuleDict(), self._given[-1]
        for node in (f"0_up_lvl_{level}" for level in range(_LAST_BODY_LEVEL + 1, last + 1)):
            self.coarse[node], latest = prepared(latest, node, halves=True), node
        self._sources: dict[str, list[str]] = {}
        for turn in range(1, spec.network.bifpn_repeats + 1):
            steps = [("dn", level) for level in reversed(range(first, last))]
            for way, level in (*steps, *(("up", level) for level in range(first + 1, last + 1))):
                node, earlier_way = f"{turn}_{way}_lvl_{level}", "dn" if level == first else "up"
                sources = [f"{turn - 1}_{earlier_way if turn > 1 else 'up'}_lvl_{level}"]
                if way == "up" and level < last:
                    sources.append(f"{turn}_dn_lvl_{level}")
                inputs = [prepared(source, node, halves=False) for source in sources]
                inputs.append(prepared(latest, node, halves=way == "up"))
                self.nodes[node] = BifpnNode(spec, make, node, inputs)
                self._sources[node], latest = [*sources, latest], node
        self.channels = [width] * (last - first + 1)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        named, latest = dict(zip(self._given, maps, strict=True)), maps[-1]
        for name, layers in self.coarse.items():
            named[name] = latest = layers(latest)
        for name, node in self.nodes.items():
            named[name] = node([named[source] for source in self._sources[name]])
        return list(named.values())[-len(self.channels) :]


def _scaled(width: int, spec: ModelSpec) -> int:
    return max(int(width * spec.network.width), spec.network.least_width)
