"""SSD's two kinds of head: one for each map, or one that all maps share."""

from typing import Literal

from torch import Tensor, nn

from steadydet.models.one_stage.base import RARE
from steadydet.models.spec import ModelSpec
from steadydet.models.tensorflow.layers import Maker, Name, Origin, predictor


class SeparateHeads(nn.Module):
    def __init__(
        self, spec: ModelSpec, make: Maker, channels: list[int], shapes: list[int]
    ) -> None:
        """`shapes` counts the anchors in a cell of each map."""
        super().__init__()
        self.classification_head, self.regression_head = nn.ModuleList(), nn.ModuleList()
        network, slots = spec.network, len(spec.classes) + spec.network.background_slot
        for n, (width, count) in enumerate(zip(channels, shapes, strict=True)):
            for branch, kind, name, values in (
                (self.classification_head, "Class", "ClassPredictor", slots),
                (self.regression_head, "Box", "BoxEncodingPredictor", 4),
            ):
                owner = f"Convolutional{kind}Head_{n}" if network.keras else f"BoxPredictor_{n}"
                scope, kernel, first = f"{owner}/{name}", network.head_kernel, nn.Sequential()
                if network.separable_head:
                    inner = f"{scope}_depthwise"
                    names = Name(inner, f"{inner}_batchnorm") if network.keras else Name.slim(inner)
                    first, kernel = make.layer(names, width, width, kernel, 1, "depthwise"), 1
                last = _last_layer(
                    spec, Origin(scope, is_boxes=kind == "Box"), width, count, values, kernel
                )
                branch.append(nn.Sequential(first, last))
        self.class_layers = tuple(f"head.classification_head.{n}.1." for n in range(len(channels)))

    def forward(self, features: Tensor, level: int) -> tuple[Tensor, Tensor]:
        return self.classification_head[level](features), self.regression_head[level](features)


class Tower(nn.Module):
    """Every map passes through the same convolutions, and through norms of its own."""

    def __init__(self, spec: ModelSpec, make: Maker, scope: str, channels: list[int]) -> None:
        super().__init__()
        network, self.width = spec.network, channels[0]
        kind: Literal["full", "separable"] = "separable" if network.separable_head else "full"
        self.convs, self.norms, self.activation = (
            nn.ModuleList(),
            nn.ModuleList(),
            make.activation(),
        )
        for name in (f"{scope}/conv2d_{n}" for n in range(spec.one_stage.head_convs)):
            self.convs.append(
                make.conv(name, self.width, network.head_width, network.head_kernel, 1, kind)
            )
            self.width, scopes = network.head_width, f"{name}/BatchNorm/feature_"
            norms = (make.norm(f"{scopes}{level}", self.width) for level in range(len(channels)))
            self.norms.append(nn.ModuleList(norms))

    def forward(self, x: Tensor, level: int) -> Tensor:
        for conv, norms in zip(self.convs, self.norms, strict=True):
            x = self.activation(norms.get_submodule(str(level))(conv(x)))
        return x


class SharedHead(nn.Module):
    class_layers = ("head.classification_head.last.1.",)

    def __init__(
        self, spec: ModelSpec, make: Maker, channels: list[int], shapes: list[int]
    ) -> None:
        super().__init__()
        network, slots = spec.network, len(spec.classes) + spec.network.background_slot
        towers = make if network.keras else make.restyled(activation="RELU_6")
        self.classification_head, self.regression_head = nn.ModuleDict(), nn.ModuleDict()
        scope = "PredictionTower" if network.shared_tower else "BoxPredictionTower"
        self.regression_head["tower"] = tower = Tower(spec, towers, scope, channels)
        if not network.shared_tower:
            self.classification_head["tower"] = Tower(
                spec, towers, "ClassPredictionTower", channels
            )
        for branch, origin, values in (
            (self.classification_head, Origin("ClassPredictor"), slots),
            (self.regression_head, Origin("BoxPredictor", is_boxes=True), 4),
        ):
            width, kernel = tower.width, network.head_kernel
            first: nn.Module = nn.Identity()
            if network.separable_head:
                first = make.restyled(bias=False).conv(
                    origin.scope, width, width, kernel, 1, "depthwise"
                )
                origin, kernel = origin._replace(kernel="pointwise_weights"), 1
            last = _last_layer(spec, origin, width, shapes[0], values, kernel)
            branch["last"] = nn.Sequential(first, last)

    def forward(self, features: Tensor, level: int) -> tuple[Tensor, Tensor]:
        classes, boxes = self.classification_head, self.regression_head
        for_boxes = boxes["tower"](features, level)
        for_classes = classes["tower"](features, level) if "tower" in classes else for_boxes
        return classes["last"](for_classes), boxes["last"](for_boxes)


def _last_layer(
    spec: ModelSpec, origin: Origin, width: int, shapes: int, values: int, kernel: int
) -> nn.Module:
    """A new one starts out seeing only background."""
    layer = predictor(origin, width, shapes * values, kernel, 0 if origin.is_boxes else RARE)
    if spec.network.background_slot and spec.network.background_is_target and not origin.is_boxes:
        assert layer.bias is not None
        layer.bias.data[::values] = 0 if spec.network.learns_by_softmax else -RARE
    return layer
