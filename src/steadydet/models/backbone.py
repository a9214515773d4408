"""Any timm network as feature maps: a pyramid of them, or a single one."""

import contextlib
import logging
import re
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool, LastLevelP6P7

from steadydet.core.errors import InputError, first_line
from steadydet.families.family import ModelName
from steadydet.families.names import unknown_model
from steadydet.models.norms import norm_layer, replace_batch_norms
from steadydet.models.recompute import recomputed
from steadydet.models.spec import ModelSpec

STRIDES = (4, 8, 16, 32)
_UNPADDED = ("inception_v", "inception_resnet", "nasnet", "pnasnet")  # Their maps lose a border.
_BORDER = 32


def timm_settings(name: ModelName) -> Any:
    """timm's record of the backbone's default weights and preprocessing."""
    try:
        if timm.is_model(name.backbone):
            return timm.get_pretrained_cfg(name.backbone) or timm.models.PretrainedCfg()
    except (RuntimeError, AssertionError):  # An unknown tag or source.
        pass
    raise unknown_model(name.text)


class TimmBackbone(nn.Module):
    """`features` gives a map for each of `strides`, and `channels` their widths."""

    def __init__(
        self, spec: ModelSpec, weights: Path | None, strides: Sequence[int], **options: Any
    ) -> None:
        super().__init__()
        name, self._frugal = spec.parsed_name, False
        self.body = create_body(name, weights, **options)
        self._reductions = self.body.feature_info.reduction()
        self._levels = self._choose_levels(name, strides)
        self.channels = [self.body.feature_info.channels()[level] for level in self._levels]
        self._channels_last = "NHWC" in str(getattr(self.body, "output_fmt", ""))
        self._border = _BORDER * name.backbone.startswith(_UNPADDED)
        replace_batch_norms(self.body, spec.backbone_norm, spec.norm_eps)
        try:
            self._freeze(stem=spec.freeze_stem)
        except (RuntimeError, AssertionError) as error:
            raise _no_pyramid(name, first_line(error)) from error

    def features(self, images: Tensor) -> list[Tensor]:
        maps, chosen = self._all_maps(images), []
        for level in self._levels:
            feature = maps[level].permute(0, 3, 1, 2) if self._channels_last else maps[level]
            chosen.append(
                _centred(feature, images, self._reductions[level]) if self._border else feature
            )
        return chosen

    def set_frugal(self, frugal: bool) -> None:
        self._frugal = frugal
        with contextlib.suppress(AttributeError, AssertionError):  # Not every network can.
            self.body.set_grad_checkpointing(frugal)

    def _choose_levels(self, name: ModelName, strides: Sequence[int]) -> list[int]:
        last_of_stride = {stride: level for level, stride in enumerate(self._reductions)}
        if not set(strides) <= last_of_stride.keys():
            raise _no_pyramid(name, f"its strides are {self._reductions}")
        return [last_of_stride[stride] for stride in strides]

    def _all_maps(self, images: Tensor) -> list[Tensor]:
        return self.body(functional.pad(images, [self._border] * 4) if self._border else images)

    def _freeze(self, *, stem: bool) -> None:
        """Freeze what no feature uses, and with `stem` all up to stride 4."""
        with torch.enable_grad():
            maps = self._all_maps(torch.zeros(1, 3, 64, 96))
        early = [
            feature for feature, stride in zip(maps, self._reductions, strict=True) if stride <= 4
        ]
        trainable = _leaves([maps[level] for level in self._levels]) - _leaves(early * stem)
        for parameter in self.body.parameters():
            parameter.requires_grad_(id(parameter) in trainable)


class PyramidBackbone(TimmBackbone):
    def __init__(self, spec: ModelSpec, weights: Path | None, *, pooled_top: bool = False) -> None:
        """Levels past stride 32 come from convolutions, or with `pooled_top` from pooling."""
        (first, last), name, width = spec.levels, spec.parsed_name, spec.channels
        super().__init__(spec, weights, STRIDES[first - 2 :])
        self._count = last - first + 1
        extra = LastLevelMaxPool()
        if not pooled_top:
            extra = LastLevelP6P7(self.channels[-1] if name.v2 else width, width)
        norm = norm_layer(spec.head_norm, spec.norm_eps)
        self.fpn = FeaturePyramidNetwork(self.channels, width, extra, norm)
        for block in self.fpn.layer_blocks if name.variant == "lite" else ():
            block[0] = separable(block[0])

    def forward(self, images: Tensor) -> list[Tensor]:
        levels = OrderedDict((str(n), level) for n, level in enumerate(self.features(images)))
        return list(recomputed(self.fpn, levels, when=self._frugal).values())[: self._count]


class SingleMapBackbone(TimmBackbone):
    """The stage that usually has stride 16. An atrous one is dilated, and keeps stride 8."""

    def __init__(self, spec: ModelSpec, weights: Path | None) -> None:
        name = spec.parsed_name
        with torch.device("meta"):
            usual = create_body(name, None).feature_info.reduction()
        if 16 not in usual:
            raise _no_pyramid(name, f"its strides are {usual}")
        level = len(usual) - 1 - usual[::-1].index(16)
        self.stride = 8 if name.variant == "atrous" else 16
        self._level = level
        options: dict[str, Any] = {"output_stride": 8} if self.stride == 8 else {}
        if not has_region_stage(name):
            options["out_indices"] = tuple(range(level + 1))
        super().__init__(spec, weights, [self.stride], **options)

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.features(images)

    def take_last_stage(self) -> nn.Module:
        """Take a ResNet's last stage for the box head. Regions are small, so its stride is 1."""
        stage = self.body.pop("layer4").requires_grad_(True)
        for layer in stage.modules():
            if isinstance(layer, nn.Conv2d):
                layer.stride = layer.dilation = (1, 1)
                layer.padding = (layer.kernel_size[0] // 2,) * 2
        return stage

    def _choose_levels(self, name: ModelName, strides: Sequence[int]) -> list[int]:
        if self._reductions[self._level] != self.stride:
            raise _no_pyramid(name, "it cannot be dilated; use -c4 in place of -atrous")
        return [self._level]


def has_region_stage(name: ModelName) -> bool:
    return bool(re.fullmatch(r"resnet\d+", name.backbone.partition(".")[0]))


def separable(layer: nn.Conv2d) -> nn.Sequential:
    """A depthwise and a pointwise convolution in a full one's place."""
    inputs, outputs = layer.in_channels, layer.out_channels
    depthwise = nn.Conv2d(inputs, inputs, 3, padding=1, groups=inputs, bias=False)
    return nn.Sequential(depthwise, nn.Conv2d(inputs, outputs, 1, bias=layer.bias is not None))


def _centred(features: Tensor, images: Tensor, stride: int) -> Tensor:
    """Crop or pad a feature map evenly, so that its cells line up with the image."""
    gaps = [-(-images.shape[axis] // stride) - features.shape[axis] for axis in (3, 2)]
    return functional.pad(features, [side for gap in gaps for side in (gap // 2, gap - gap // 2)])


def check_backbone(name: ModelName, weights: Path, keys: Iterable[str]) -> None:
    # For some networks timm loads whatever fits, even nothing, without a word.
    with torch.device("meta"):
        expected = timm.create_model(name.backbone).state_dict()
    if 2 * len(expected.keys() & keys) < len(expected):
        raise InputError(
            f"{weights} holds neither a detector nor timm's {name.backbone}. "
            "Name the matching --model, or other --weights."
        )


def create_body(name: ModelName, weights: Path | None, **options: Any) -> Any:
    options["features_only"] = True
    if timm_settings(name).fixed_input_size:
        options["strict_img_size"] = False
    if weights:
        options |= {"pretrained": True, "pretrained_cfg_overlay": {"file": str(weights)}}
    logger = logging.getLogger("timm.models._builder")
    logger.addFilter(_is_news)
    try:
        return timm.create_model(name.backbone, **options).eval()
    except (RuntimeError, TypeError, KeyError, AssertionError) as error:
        if "memory" in str(error):  # The planner explains a lack of memory.
            raise
        if weights and "state_dict" in str(error):
            raise InputError(
                f"{weights} does not hold {name.backbone} weights. "
                "Name the matching --model, or other --weights."
            ) from error
        if "output_stride" in options:
            raise InputError(
                f"{name.text}: timm cannot dilate {name.backbone}. Use -c4 in place of -atrous."
            ) from error
        raise _no_pyramid(name, first_line(error)) from error
    finally:
        logger.removeFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    """timm warns of the classifier's weights, which a backbone never needs."""
    return not record.getMessage().startswith("Unexpected keys")


def _leaves(tensors: list[Tensor]) -> set[int]:
    """The ids of the parameters that these tensors were computed from."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _no_pyramid(name: ModelName, cause: str) -> InputError:
    return InputError(
        f"{name.text}: timm's {name.backbone} does not give features at strides 4, 8, 16 and 32 "
        f"for any image size ({cause}). Choose another backbone, such as r50 or convnext_tiny."
    )
