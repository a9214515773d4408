"""The facts in the family table that depend on a model's backbone or variant.

The memory estimates were fitted to probes, and rounded up.
"""

from typing import Any

from steadydet.core.sizes import MIB
from steadydet.families.family import Estimate, ModelName, Rates

_MILLIONS_OF_PARAMETERS = {"resnet18": 11.2, "resnet34": 21.3, "resnet50": 23.5, "resnet101": 42.5}
_MILLIONS_OF_PARAMETERS |= {"resnet152": 58.1, "vgg16": 25, "inception_v3": 22}


def usual_size(name: ModelName) -> tuple[int, int]:
    if name.variant == "nano":
        return 384, 512
    return (512, 864) if name.light else (600, 1024) if name.single_map else (800, 1333)


def rcnn_defaults(name: ModelName) -> dict[str, Any]:
    if name.variant == "nano":
        heads = {"channels": 48, "box_features": 256, "mask_convs": 2, "anchor_size": 24}
        return heads | {"rois": 96, "mask_rois": 16, "train_proposals": 400, "proposals": 200}
    if name.single_map:
        anchors = {"anchor_scales": (1, 2, 4, 8, 16), "rpn_channels": 512}
        return anchors | {"rois": 64, "train_proposals": 300, "proposals": 300}
    # With a light backbone, torchvision's 512 regions would take half of a step.
    return {"rois": 128, "positive_share": 0.5, "train_proposals": 1000} if name.light else {}


def rcnn_rates(name: ModelName) -> Rates:
    return Rates(sgd=0.02, from_nothing=3e-3) if name.variant == "nano" else Rates(sgd=0.02)


def rcnn_estimate(name: ModelName, pixels: int) -> Estimate:
    if name.variant == "nano":
        return Estimate(_weight_bytes(name, 1), 60 * MIB + 300 * pixels)
    if name.single_map:  # Without a ResNet's last stage, the box head is a very wide layer.
        head = 10 if name.backbone.startswith("resnet") else 60
        pixel_bytes = (380 if name.light else 750) * (3 if name.variant == "atrous" else 1)
        return Estimate(_weight_bytes(name, head), 260 * MIB + pixel_bytes * pixels)
    return Estimate(_weight_bytes(name, 9.2 if name.light else 23), _pyramid_bytes(name, pixels))


def one_stage_estimate(name: ModelName, pixels: int) -> Estimate:
    return Estimate(_weight_bytes(name, 4 if name.light else 12), _pyramid_bytes(name, pixels))


def ssd_defaults(name: ModelName) -> dict[str, Any]:
    boxes = {"anchor_ratios": (1 / 2, 2, 1 / 3, 3), "candidates": 300}
    return boxes | {"score_threshold": 0.01, "nms_iou": 0.55}


def detr_defaults(name: ModelName) -> dict[str, Any]:
    settings: dict[str, Any] = {"box_weight": 5.0, "score_threshold": 0.0, "head_norm": "frozen"}
    if not name.is_rtdetr:
        layers = {"encoder_layers": 6, "encoder_ffn": 2048, "decoder_ffn": 2048}
        return settings | layers | {"queries": 100, "class_cost": 1.0, "denoising": 0}
    small, wide = {"expansion": 0.5, "freeze_stem": False}, {"encoder_ffn": 2048}
    sizes: dict[str, dict[str, Any]] = {
        "resnet18": small | {"decoder_layers": 3},
        "resnet34": small | {"decoder_layers": 4},
        "resnet101": wide | {"encoder_channels": 384},
        "hgnetv2_b5": wide | {"encoder_channels": 384},
        "hgnetv2_b6": wide | {"encoder_channels": 512, "encoder_layers": 2},
    }
    settings |= {"queries": 300, "focal_alpha": 0.75, "mean": (0.0,) * 3, "std": (1.0,) * 3}
    return settings | sizes.get(name.backbone, {})


def detr_rates(name: ModelName) -> Rates:
    adam = Rates(from_detector=5e-5, from_backbone=3e-4, from_nothing=3e-4)
    return adam._replace(detector_backbone_factor=0.1, imagenet_backbone_factor=0.5)


def detr_estimate(name: ModelName, pixels: int) -> Estimate:
    head, pixel_bytes = (9, 450) if name.backbone in ("resnet18", "resnet34") else (34, 800)
    return Estimate(_weight_bytes(name, head), 150 * MIB + pixel_bytes * pixels)


def _weight_bytes(name: ModelName, millions_in_head: float) -> int:
    """An unlisted backbone counts as a ResNet-101, unless it is a MobileNet."""
    unlisted = 5 if name.backbone.startswith("mobilenet") else 42.5
    backbone = _MILLIONS_OF_PARAMETERS.get(name.backbone.partition(".")[0], unlisted)
    return int((backbone + millions_in_head) * 4e6)


def _pyramid_bytes(name: ModelName, pixels: int) -> int:
    return 130 * MIB + 380 * pixels if name.light else (260 + 60 * name.v2) * MIB + 750 * pixels
