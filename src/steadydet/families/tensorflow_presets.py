"""The family table's facts for TensorFlow's networks. The defaults follow the API's samples."""

from typing import Any

from steadydet.core.sizes import MIB
from steadydet.families.family import Estimate, ModelName
from steadydet.families.tensorflow_network import HardExamples, LayerStyle, TensorflowNetwork

RCNN_MODELS = ("inceptionv2", "r50", "r101", "r152")
SSD_MODELS = (
    *("mobilenetv1", "mobilenetv2", "mobilenetv1-fpn", "mobilenetv2-fpn"),
    *("r50-fpn", "r101-fpn", "r152-fpn"),
)
# The image's side, BiFPN's width and repeats, the head's depth, and millions of parameters.
EFFICIENTDETS = {
    "d0": (512, 64, 3, 3, 4),
    "d1": (640, 88, 4, 3, 6),
    "d2": (768, 112, 5, 3, 7),
    "d3": (896, 160, 6, 4, 11),
    "d4": (1024, 224, 7, 4, 19),
    "d5": (1280, 288, 7, 4, 28),
    "d6": (1408, 384, 8, 5, 46),
    "d7": (1536, 384, 8, 5, 46),
}
_MILLIONS_OF_PARAMETERS = {"inceptionv2": 10, "resnet50": 24, "resnet101": 43, "resnet152": 58}
_RESNET_MEAN = (123.68 / 255, 116.779 / 255, 103.939 / 255)


def default_size(name: ModelName) -> tuple[int, int]:
    if name.is_rcnn:
        return 600, 1024
    side = EFFICIENTDETS.get(name.backbone, (640 if name.variant else 300,))[0]
    return side, side


def estimate(name: ModelName, pixels: int) -> Estimate:
    if name.backbone in EFFICIENTDETS:
        _, width, *_, millions = EFFICIENTDETS[name.backbone]
        return Estimate(4 * millions * 10**6, 130 * MIB + 12 * width * pixels)
    millions = _MILLIONS_OF_PARAMETERS.get(name.backbone, 3) + 8
    pixel_bytes = 750 if name.backbone.startswith("resnet") else 400
    return Estimate(
        4 * millions * 10**6, (260 if name.is_rcnn else 130) * MIB + pixel_bytes * pixels
    )


def defaults(name: ModelName) -> dict[str, Any]:
    settings: dict[str, Any] = {"freeze_stem": False, "whole_pixel_masks": False, "nms_iou": 0.6}
    settings |= {"head_norm": "frozen", "anchor_ratios": (2, 1, 0.5)}
    if name.backbone.startswith("resnet"):
        settings |= {"mean": _RESNET_MEAN, "std": (1 / 255,) * 3}
    elif name.backbone not in EFFICIENTDETS:
        settings |= {"mean": (0.5,) * 3, "std": (0.5,) * 3}
    return settings | (_rcnn_defaults() if name.is_rcnn else _ssd_defaults(name))


def _rcnn_defaults() -> dict[str, Any]:
    plain = LayerStyle(activation="RELU", epsilon=None, bias=True)
    return {
        "tensorflow": TensorflowNetwork(scores_by_softmax=True, learns_by_softmax=True, head=plain),
        **{"anchor_size": 256, "anchor_scales": (0.25, 0.5, 1, 2), "rpn_channels": 512},
        **{"rois": 64, "train_proposals": 300, "proposals": 300, "mask_rois": 4096},
        **{"mask_size": 15, "mask_convs": 2, "mask_channels": 256},
        **{"rpn_box_weight": 2.0, "box_weight": 2.0, "mask_weight": 4.0},
    }


def _ssd_defaults(name: ModelName) -> dict[str, Any]:
    settings = {"candidates": 5000, "negative_iou": 0.5, "levels": (3, 7)}
    if not (name.variant or name.backbone in EFFICIENTDETS):
        return settings | {
            "tensorflow": TensorflowNetwork(hard_examples=HardExamples()),
            **{"anchor_ratios": (1, 0.5, 2, 1 / 3, 3), "small_first_boxes": True},
            **{"use_focal_alpha": False, "focal_gamma": 0.0},
        }
    network = TensorflowNetwork(
        shared_head=True,
        head_kernel=3,
        pyramid_anchors=True,
        background_is_target=False,
        box_loss_per_value=True,
    )
    if name.variant:
        return settings | {"tensorflow": network, "anchor_scales": (1, 2**0.5)}
    _, width, repeats, depth, _ = EFFICIENTDETS[name.backbone]
    style = LayerStyle(activation="SWISH", bias=True)
    changes = {"keras": True, "neck": style, "head": style, "separable_head": True}
    changes |= {"head_width": width, "bifpn_repeats": repeats, "background_slot": False}
    return settings | {
        "tensorflow": network.model_copy(update=changes),
        **{"channels": width, "head_convs": depth, "focal_gamma": 1.5, "nms_iou": 0.5},
        "anchor_scales": (1, 2 ** (1 / 3), 2 ** (2 / 3)),
    }
