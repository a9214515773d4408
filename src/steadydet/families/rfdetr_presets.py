"""The published shapes of RF-DETR and RF-DETR-Seg, and their rates and memory."""

from typing import Any, NamedTuple

from steadydet.core.sizes import MIB
from steadydet.families.family import Estimate, ModelName, Rates

DINOV2 = "facebook/dinov2-small"
SIZES = {"n": "nano", "s": "small", "m": "medium", "l": "large"}


class Shape(NamedTuple):
    side: int
    patch: int
    windows: int
    decoder_layers: int
    queries: int


SHAPES = {
    "rfdetr-n": Shape(384, 16, 2, 2, 300),
    "rfdetr-s": Shape(512, 16, 2, 3, 300),
    "rfdetr-m": Shape(576, 16, 2, 4, 300),
    "rfdetr-l": Shape(704, 16, 2, 4, 300),
    "rfdetr-seg-n": Shape(312, 12, 1, 4, 100),
    "rfdetr-seg-s": Shape(384, 12, 2, 4, 100),
    "rfdetr-seg-m": Shape(432, 12, 2, 5, 200),
    "rfdetr-seg-l": Shape(504, 12, 2, 5, 200),
}


def default_size(name: ModelName) -> tuple[int, int]:
    side = SHAPES[name.text].side
    return side, side


def defaults(name: ModelName) -> dict[str, Any]:
    settings: dict[str, Any] = SHAPES[name.text]._asdict()
    settings["position_grid"] = settings.pop("side") // settings["patch"]
    settings |= {"encoder_layers": 12, "encoder_channels": 384, "encoder_heads": 6}
    settings |= {"decoder_ffn": 2048, "points": 2, "groups": 13, "denoising": 0}
    settings |= {"box_weight": 5.0, "score_threshold": 0.0, "backbone_norm": "none"}
    return settings | {"freeze_stem": False, "mask_size": 56, "whole_pixel_masks": False}


def rates(name: ModelName) -> Rates:
    """From a detector, these are rfdetr's own rates."""
    return Rates(from_backbone=3e-4, from_nothing=3e-4, detector_backbone_factor=0.47)


def estimate(name: ModelName, pixels: int) -> Estimate:
    pixel_bytes = 1500 if name.family.masks else 600
    return Estimate(135 * MIB, 250 * MIB + pixel_bytes * pixels)
