"""Model names: a family, a backbone, and sometimes a variant."""

import re
from typing import NamedTuple

from steadydet.core.errors import InputError, did_you_mean
from steadydet.core.geometry.resize import STRIDE, Mode, Resize
from steadydet.core.sizes import round_up

_BACKBONES = {f"r{depth}": f"resnet{depth}" for depth in (18, 34, 50, 101, 152)}
_BACKBONES |= {"mobilenetv1": "mobilenetv1_100", "mobilenetv2": "mobilenetv2_100"}
_BACKBONES |= {"mobilenetv3": "mobilenetv3_large_100"}
_NANO_BACKBONE = "mobilenetv4_conv_small"
_BACKBONES |= {"hgnetv2l": "hgnetv2_b4", "hgnetv2x": "hgnetv2_b5", "hgnetv2h": "hgnetv2_b6"}
_VARIANTS = {
    "mask-rcnn": ("v2", "c4", "atrous", "nano"),
    "faster-rcnn": ("v2", "c4", "atrous", "nano"),
    "retinanet": ("v2", "lite"),
    "fcos": (),
    "ssdlite": (),
    "ssd": (),
    "rtdetr": (),
    "rtdetrv2": (),
    "detr": (),
}
_NAME = re.compile(rf"({'|'.join(_VARIANTS)})-(.+?)(?:-(v2|c4|atrous|lite|nano))?")
_LIGHT_BACKBONES = ("resnet18", "resnet34")
COCO_MODELS = {  # torchvision's builder of each.
    "mask-rcnn-r50": "maskrcnn_resnet50_fpn",
    "mask-rcnn-r50-v2": "maskrcnn_resnet50_fpn_v2",
    "faster-rcnn-r50": "fasterrcnn_resnet50_fpn",
    "faster-rcnn-r50-v2": "fasterrcnn_resnet50_fpn_v2",
    "retinanet-r50": "retinanet_resnet50_fpn",
    "retinanet-r50-v2": "retinanet_resnet50_fpn_v2",
    "fcos-r50": "fcos_resnet50_fpn",
    "ssdlite-mobilenetv3": "ssdlite320_mobilenet_v3_large",
    "ssd-vgg16": "ssd300_vgg16",
}
HUB_MODELS = {"detr-r50": "facebook/detr-resnet-50", "detr-r101": "facebook/detr-resnet-101"}
HUB_MODELS |= {
    f"{family}-r{depth}": f"PekingU/{prefix}_r{depth}vd"
    for family, prefix in (("rtdetr", "rtdetr"), ("rtdetrv2", "rtdetr_v2"))
    for depth in (18, 34, 50, 101)
}
_KNOWN_NAMES = [
    *(f"{family}-{size}" for family in list(_VARIANTS)[:4] for size in ("r18", "r34", "r101")),
    *("mask-rcnn-nano", "faster-rcnn-nano"),
    *COCO_MODELS,
    *HUB_MODELS,
]


class ModelName(NamedTuple):
    text: str
    family: str
    backbone: str  # timm's name.
    variant: str | None

    @property
    def masks(self) -> bool:
        return self.family == "mask-rcnn"

    @property
    def is_rcnn(self) -> bool:
        return self.family.endswith("rcnn")

    @property
    def is_ssd(self) -> bool:
        return self.family.startswith("ssd")

    @property
    def is_detr(self) -> bool:
        """DETR or RT-DETR."""
        return "detr" in self.family

    @property
    def is_rtdetr(self) -> bool:
        return self.family.startswith("rtdetr")

    @property
    def pads(self) -> bool:
        """SSD's default boxes are shares of the input, and RT-DETR ignores padding masks."""
        return not (self.is_ssd or self.is_rtdetr)

    @property
    def v2(self) -> bool:
        return self.variant == "v2"

    @property
    def nano(self) -> bool:
        return self.variant == "nano"

    @property
    def single_map(self) -> bool:
        return self.variant in ("c4", "atrous")

    @property
    def section(self) -> str:
        """Where its settings are in a Config."""
        return "rcnn" if self.is_rcnn else "detr" if self.is_detr else "one_stage"

    @property
    def light(self) -> bool:
        """torchvision's FPN and heads would cost several times what these backbones do."""
        small = self.backbone.partition(".")[0] in _LIGHT_BACKBONES and not self.v2
        return (small and not self.is_detr) or self.variant in ("lite", "nano")

    @property
    def coco_source(self) -> str | None:
        """Its builder in torchvision, or its name on the hub."""
        sources = (COCO_MODELS | HUB_MODELS).items()
        return next((source for text, source in sources if parse_name(text)[1:] == self[1:]), None)

    @property
    def default_size(self) -> tuple[int, int]:
        if self.is_rtdetr:
            return 640, 640
        if self.is_ssd:
            return (300, 300) if self.family == "ssd" else (320, 320)
        if self.nano:
            return 384, 512
        return (512, 864) if self.light else (600, 1024) if self.single_map else (800, 1333)

    def resizing(self, size: tuple[int, int], mode: Mode | None) -> Resize:
        if self.is_rtdetr and any(side % STRIDE or side == STRIDE for side in size):
            short, long = (max(round_up(side, STRIDE), 2 * STRIDE) for side in size)
            raise InputError(
                f"{self.text} needs sides that are multiples of {STRIDE}, from {2 * STRIDE}, not "
                f"{size[0]},{size[1]}. Use --size {short},{long}."
            )
        return Resize(size, mode or ("fit" if self.pads else "stretch"), self.pads)


def parse_name(text: str) -> ModelName:
    is_preset = text.endswith("rcnn-nano")
    match = _NAME.fullmatch(text.replace("nano", f"{_NANO_BACKBONE}-nano") if is_preset else text)
    if not match or match[3] not in (None, *_VARIANTS[match[1]]):
        raise unknown_model(text)
    return ModelName(text, match[1], _BACKBONES.get(match[2], match[2]), match[3])


def name_for(family: str, timm_name: str) -> ModelName:
    short = next((short for short, long in _BACKBONES.items() if long == timm_name), timm_name)
    return parse_name(f"{family}-{short}")


def unknown_model(text: str) -> InputError:
    return InputError(
        f"Unknown model {text!r}.{did_you_mean(text, _KNOWN_NAMES)} A name is a family "
        f"({', '.join(_VARIANTS)}), a dash, and a backbone ({', '.join(_BACKBONES)}, or a timm "
        "model's name), like mask-rcnn-r50. docs/models.md has the variants."
    )
