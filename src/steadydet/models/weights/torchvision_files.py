"""Recognise the state dicts of torchvision's detectors by their keys."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights

from steadydet.core.classes import Category
from steadydet.families.names import parse_name
from steadydet.models.spec import ModelSpec

Tensors = Mapping[str, Tensor]
MASK_LAYERS = "roi_heads.mask_"
_RCNN_SCORES = "roi_heads.box_predictor.cls_score.weight"
_HEAD = "head.classification_head."
_BLOCKS_IN_THIRD_STAGE = {
    (2, False): "r18",
    (6, False): "r34",
    (6, True): "r50",
    (23, True): "r101",
    (36, True): "r152",
}


def holds_detector(tensors: Tensors) -> bool:
    return _RCNN_SCORES in tensors or any(key.startswith(_HEAD) for key in tensors)


def stock_spec(tensors: Tensors) -> ModelSpec | None:
    try:
        name, slots, settings = _recognise(tensors)
    except KeyError:
        return None
    parsed, coco = parse_name(name), MaskRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    names = ["N/A", *coco[1:]] if slots == len(coco) else [None] * slots
    # RetinaNet and FCOS have no background slot, so their label 0 is a class like any other.
    first = 1 if parsed.is_rcnn or parsed.is_ssd else 0
    basics = {"name": name, "classes": [Category(n, names[n]) for n in range(first, slots)]}
    basics["size"] = parsed.default_size if parsed.is_ssd else (800, 1333)  # type: ignore[assignment]
    return ModelSpec.model_validate(parsed.family.defaults(parsed) | basics | settings)


def _recognise(tensors: Tensors) -> tuple[str, int, dict[str, Any]]:
    if "backbone.scale_weight" in tensors:
        settings: dict[str, Any] = {"stock_body": "vgg", "nms_iou": 0.45, "candidates": 400}
        settings["freeze_stem"] = False
        settings |= {"mean": (0.48235, 0.45882, 0.40784), "std": (1 / 255,) * 3}
        return "ssd-vgg16", len(tensors[f"{_HEAD}module_list.0.weight"]) // 4, settings
    if (last := tensors.get(f"{_HEAD}module_list.1.1.weight")) is not None:
        settings = {"stock_body": {480: "reduced", 960: "full"}[last.shape[1]], "norm_eps": 1e-3}
        settings |= {"head_norm": "frozen", "mean": (0.5,) * 3, "std": (0.5,) * 3}
        settings |= {"score_threshold": 0.001, "freeze_stem": False}
        return "ssdlite-mobilenetv3", len(last) // 6, settings
    third_stage = {key.split(".")[3] for key in tensors if key.startswith("backbone.body.layer3.")}
    bottleneck = "backbone.body.layer3.0.conv3.weight" in tensors
    backbone = _BLOCKS_IN_THIRD_STAGE[len(third_stage), bottleneck]
    if "head.regression_head.bbox_ctrness.weight" in tensors:
        slots = len(tensors[f"{_HEAD}cls_logits.weight"])
        return f"fcos-{backbone}", slots, {"score_threshold": 0.2}
    # The published v1 weights, which have the old key layouts, were trained with no epsilon.
    is_old = "rpn.head.conv.weight" in tensors or f"{_HEAD}conv.0.weight" in tensors
    settings = {"norm_eps": 0.0 if is_old else None}
    if _RCNN_SCORES not in tensors:
        v2, slots = f"{_HEAD}conv.0.1.weight" in tensors, len(tensors[f"{_HEAD}cls_logits.weight"])
        settings["box_loss"] = "giou" if v2 else "l1"
        return f"retinanet-{backbone}{'-v2' * v2}", slots // 9, settings
    family = "mask" if any(key.startswith(MASK_LAYERS) for key in tensors) else "faster"
    v2 = "rpn.head.conv.1.0.weight" in tensors
    settings["head_norm"] = "frozen" if v2 else "none"
    return f"{family}-rcnn-{backbone}{'-v2' * v2}", len(tensors[_RCNN_SCORES]), settings
