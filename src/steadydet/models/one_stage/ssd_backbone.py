"""SSD's ever smaller feature maps: over any timm network, or as torchvision has them."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision.models import mobilenet_v3_large, vgg16
from torchvision.models.detection.ssd import SSDFeatureExtractorVGG
from torchvision.models.detection.ssdlite import SSDLiteFeatureExtractorMobileNet
from torchvision.ops import Conv2dNormActivation

from steadydet.core.errors import InputError
from steadydet.models.backbone import TimmBackbone
from steadydet.models.norms import group_norm, norm_layer
from steadydet.models.recompute import recomputed
from steadydet.models.spec import ModelSpec

_EXTRA_CHANNELS = (512, 256, 256, 128, 128, 128)
_STRIDE_32_BLOCK = 13  # The block's index in MobileNetV3-Large.
_VGG_SIZE = (300, 300)


class ShrinkingMaps(TimmBackbone):
    def __init__(self, spec: ModelSpec, weights: Path | None) -> None:
        super().__init__(spec, weights, (16, 32))
        block = partial(Conv2dNormActivation, norm_layer=group_norm)
        self.extra = nn.ModuleList()
        for usual in _EXTRA_CHANNELS[: spec.one_stage.maps - 2]:
            width = usual * spec.channels // 256
            half = width // 2
            layers = [block(self.channels[-1], half, 1)]
            if spec.parsed_name.family.name == "ssdlite":
                layers += [block(half, half, 3, 2, groups=half), block(half, width, 1)]
            else:
                layers.append(block(half, width, 3, 2))
            self.extra.append(nn.Sequential(*layers))
            self.channels.append(width)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.features(images)
        for block in self.extra:
            maps.append(block(maps[-1]))
        return maps


class StockMaps(nn.Module):
    """The bodies of torchvision's published SSD300 and SSDLite320."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self._frugal = False
        if (spec.channels, spec.one_stage.maps) != (256, 6):
            raise InputError(
                "These weights fix one_stage.channels and one_stage.maps. Remove those settings, "
                "or start from --weights imagenet."
            )
        if spec.one_stage.stock_body == "vgg":
            if spec.size != _VGG_SIZE:
                raise InputError(
                    "torchvision's SSD300 takes only --size 300. Use that, or SSDLite."
                )
            stock = SSDFeatureExtractorVGG(_vgg_features(), highres=False)
            self.channels = [512, 1024, 512, 256, 256, 256]
            self.scale_weight = stock.scale_weight
        else:
            norm, reduced = (
                norm_layer("frozen", spec.norm_eps),
                spec.one_stage.stock_body == "reduced",
            )
            features = mobilenet_v3_large(norm_layer=norm, reduced_tail=reduced).features
            stock = SSDLiteFeatureExtractorMobileNet(features, _STRIDE_32_BLOCK, norm)
            self.channels = [672, features[-1].out_channels, *_EXTRA_CHANNELS[:4]]
        stem = stock.features[:16] if spec.one_stage.stock_body == "vgg" else stock.features[0][:4]
        stem.requires_grad_(not spec.freeze_stem)
        self.features, self.extra, self._forward = stock.features, stock.extra, type(stock).forward

    @property
    def body(self) -> nn.Module:
        return self.features

    def forward(self, images: Tensor) -> list[Tensor]:
        return list(recomputed(self._forward, self, images, when=self._frugal).values())

    def set_frugal(self, frugal: bool) -> None:
        self._frugal = frugal


def _vgg_features() -> nn.Module:
    with torch.device("meta"):  # Its classifier alone would take half a gigabyte.
        features = vgg16().features
    return features.to_empty(device="cpu")
