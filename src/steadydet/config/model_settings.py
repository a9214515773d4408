"""Which settings each model family heeds. One that it would ignore is refused."""

from steadydet.config.schema import DetrConfig, RcnnConfig
from steadydet.families.names import ModelName

_ALL = {"channels", "score_threshold", "nms_iou", "class_weight", "box_weight", "candidates"}
_ALL |= {"norm_eps", "freeze_stem"}
_FOCAL = _ALL | {"levels", "head_convs", "focal_alpha", "focal_gamma"}
_ANCHORS = {"anchor_size", "anchor_scales", "anchor_ratios", "positive_iou", "negative_iou"}
_SSD = _ALL | {"anchor_ratios", "positive_iou", "maps", "box_scales", "small_first_boxes"}
_ONE_STAGE = {"retinanet": _FOCAL | _ANCHORS | {"box_loss"}, "fcos": _FOCAL}
_RTDETR_V2 = DetrConfig.model_fields.keys() - {"background_weight"}
_RTDETR_ONLY = {"encoder_channels", "expansion", "points", "sampling", "eval_layer", "auxiliary"}
_RTDETR_ONLY |= {"denoising", "most_denoised", "label_noise", "box_noise", "head_norm"}
_RTDETR_ONLY |= {
    "focal_alpha",
    "focal_gamma",
    "cost_alpha",
    "cost_gamma",
    "num_classes",
    "class_ids",
}
_FAMILIES = _ONE_STAGE | {
    "detr": DetrConfig.model_fields.keys() - _RTDETR_ONLY,
    "rtdetr": _RTDETR_V2 - {"sampling"},
    "rtdetrv2": _RTDETR_V2,
}


def heeded_settings(name: ModelName) -> set[str]:
    keys = set(RcnnConfig.model_fields) if name.is_rcnn else _FAMILIES.get(name.family, _SSD)
    return {f"{name.section}.{key}" for key in keys}
