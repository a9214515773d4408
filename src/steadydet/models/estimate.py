"""A rough figure for a model's memory, for budgets too small to measure it in. Imports no torch."""

from typing import NamedTuple

from steadydet.core.sizes import MIB
from steadydet.models.spec import ModelName


class Estimate(NamedTuple):
    weights: int
    activations: int  # Training on one image, in float32.


# Millions of parameters, and bytes of training activations for an input pixel.
_BACKBONES = {
    "resnet18": (11.2, 700),
    "resnet34": (21.3, 800),
    "resnet50": (23.5, 1900),
    "resnet101": (42.5, 2400),
}


def estimate(name: ModelName, pixels: int) -> Estimate:
    """Backbones that are not listed are taken to cost what ResNet-101 does."""
    millions, per_pixel = _BACKBONES.get(name.backbone.partition(".")[0], _BACKBONES["resnet101"])
    if name.light:
        heads = (160 if name.masks else 110) * MIB
        return Estimate(int((millions + 5.2) * 4e6), heads + per_pixel * pixels)
    heads = (300 + 450 * name.masks + 250 * name.v2) * MIB
    return Estimate(int((millions + 23) * 4e6), heads + max(per_pixel, 1900) * pixels)
