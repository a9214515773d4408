"""A rough figure for a model's memory, for budgets too small to measure it in. Imports no torch."""

from typing import NamedTuple

from steadydet.core.sizes import MIB
from steadydet.families.names import ModelName


class Estimate(NamedTuple):
    weights: int
    activations: int  # For one image, with activation checkpointing.


_MILLIONS_OF_PARAMETERS = {"resnet18": 11.2, "resnet34": 21.3, "resnet50": 23.5, "resnet101": 42.5}
_MILLIONS_OF_PARAMETERS |= {"resnet152": 58.1, "vgg16": 25, "inception_v3": 22}


def estimate(name: ModelName, pixels: int) -> Estimate:
    """Fitted to probes, and rounded up. Other backbones are taken to cost what ResNet-101 does."""
    usual = 5 if name.backbone.startswith("mobilenet") else 42.5
    backbone = _MILLIONS_OF_PARAMETERS.get(name.backbone.partition(".")[0], usual)
    if name.is_detr:
        density = 450 if name.backbone in ("resnet18", "resnet34") else 800
        return Estimate(
            int((backbone + (9 if density < 800 else 34)) * 4e6), 150 * MIB + density * pixels
        )
    if name.nano:
        return Estimate(int((backbone + 1) * 4e6), 60 * MIB + 300 * pixels)
    if name.single_map:  # Without a ResNet's last stage, the box head is a very wide layer.
        head: float = 10 if name.backbone.startswith("resnet") else 60
        density = (380 if name.light else 750) * (3 if name.variant == "atrous" else 1)
        return Estimate(int((backbone + head) * 4e6), 260 * MIB + density * pixels)
    head = (9.2 if name.light else 23) if name.is_rcnn else 4 if name.light else 12
    if name.light:
        return Estimate(int((backbone + head) * 4e6), 130 * MIB + 380 * pixels)
    return Estimate(int((backbone + head) * 4e6), (260 + 60 * name.v2) * MIB + 750 * pixels)
