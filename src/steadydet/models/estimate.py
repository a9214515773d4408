"""A rough figure for a model's memory, for budgets too small to measure it in. Imports no torch."""

from typing import NamedTuple

from steadydet.core.sizes import MIB
from steadydet.models.spec import ModelName


class Estimate(NamedTuple):
    weights: int
    activations: int  # For one image, with activation checkpointing.


_MILLIONS_OF_PARAMETERS = {"resnet18": 11.2, "resnet34": 21.3, "resnet50": 23.5, "resnet101": 42.5}


def estimate(name: ModelName, pixels: int) -> Estimate:
    """Fitted to probes, and rounded up. Other backbones are taken to cost what ResNet-101 does."""
    backbone = _MILLIONS_OF_PARAMETERS.get(name.backbone.partition(".")[0], 42.5)
    if name.light:
        return Estimate(int((backbone + 9.2) * 4e6), 130 * MIB + 380 * pixels)
    return Estimate(int((backbone + 23) * 4e6), (260 + 60 * name.v2) * MIB + 750 * pixels)
