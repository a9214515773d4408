"""Every model family. A new one is a row here, and a file with its network."""

from dataclasses import replace

from steadydet.core.geometry.resize import STRIDE
from steadydet.core.sizes import MIB
from steadydet.families import presets, rfdetr_presets, tensorflow_presets
from steadydet.families.family import Family, Rates

_ONE_STAGE_KEYS = {"channels", "score_threshold", "nms_iou", "class_weight", "box_weight"}
_ONE_STAGE_KEYS |= {"candidates", "norm_eps", "freeze_stem"}
_FOCAL_KEYS = _ONE_STAGE_KEYS | {"levels", "head_convs", "focal_alpha", "focal_gamma"}
_FOCAL_KEYS |= {"use_focal_alpha"}
_ANCHOR_KEYS = {"anchor_size", "anchor_scales", "anchor_ratios", "positive_iou", "negative_iou"}
_SSD_KEYS = {"anchor_ratios", "positive_iou", "maps", "box_scales", "small_first_boxes"}
_DETR_KEYS = {"queries", "channels", "score_threshold", "backbone_norm", "freeze_stem", "mean"}
_DETR_KEYS |= {"std", "encoder_layers", "encoder_ffn", "encoder_heads", "decoder_layers"}
_DETR_KEYS |= {"decoder_ffn", "decoder_heads", "class_weight", "box_weight", "giou_weight"}
_DETR_KEYS |= {"class_cost", "box_cost", "giou_cost"}
_RTDETR_KEYS = _DETR_KEYS | {"encoder_channels", "expansion", "points", "eval_layer", "auxiliary"}
_RTDETR_KEYS |= {"denoising", "most_denoised", "label_noise", "box_noise", "head_norm", "class_ids"}
_RTDETR_KEYS |= {"focal_alpha", "focal_gamma", "cost_alpha", "cost_gamma", "num_classes"}
_RFDETR_KEYS = _DETR_KEYS - {"backbone_norm", "freeze_stem", "encoder_ffn"}
_RFDETR_KEYS |= {"encoder_channels", "points", "groups"}
_TF_RCNN_KEYS = {"score_threshold", "nms_iou", "class_weight", "box_weight", "anchor_size", "rois"}
_TF_RCNN_KEYS |= {"anchor_scales", "anchor_ratios", "positive_share", "proposals", "rpn_channels"}
_TF_RCNN_KEYS |= {"rpn_samples", "rpn_positive_share", "rpn_nms_iou", "rpn_class_weight"}
_TF_RCNN_KEYS |= {"rpn_box_weight", "train_proposals", "mask_rois", "mask_size", "mask_convs"}
_TF_RCNN_KEYS |= {"mask_channels", "mask_weight", "dice_weight"}

_FASTER_RCNN = Family(
    name="faster-rcnn",
    network="steadydet.models.rcnn.network:Rcnn",
    section="rcnn",
    default_size=presets.usual_size,
    estimate=presets.rcnn_estimate,
    defaults=presets.rcnn_defaults,
    rates=presets.rcnn_rates,
    variants=("v2", "c4", "atrous", "nano"),
    starts_from=("mask-rcnn",),
    pretrained={"r50": "fasterrcnn_resnet50_fpn", "r50-v2": "fasterrcnn_resnet50_fpn_v2"},
)
_MASK_RCNN = replace(
    _FASTER_RCNN,
    name="mask-rcnn",
    masks=True,
    starts_from=("faster-rcnn",),
    pretrained={"r50": "maskrcnn_resnet50_fpn", "r50-v2": "maskrcnn_resnet50_fpn_v2"},
)
_RETINANET = Family(
    name="retinanet",
    network="steadydet.models.one_stage.retinanet:RetinaNet",
    section="one_stage",
    default_size=presets.usual_size,
    estimate=presets.one_stage_estimate,
    settings=_FOCAL_KEYS | _ANCHOR_KEYS | {"box_loss"},
    defaults=lambda name: {"levels": (3, 7), "anchor_scales": (1, 2 ** (1 / 3), 2 ** (2 / 3))},
    fine_tuning={"use_focal_alpha": True},
    variants=("v2", "lite"),
    pretrained={"r50": "retinanet_resnet50_fpn", "r50-v2": "retinanet_resnet50_fpn_v2"},
)
_FCOS = Family(
    name="fcos",
    network="steadydet.models.one_stage.fcos:Fcos",
    section="one_stage",
    default_size=presets.usual_size,
    estimate=presets.one_stage_estimate,
    settings=_FOCAL_KEYS,
    defaults=lambda name: {"levels": (3, 7), "nms_iou": 0.6},
    pretrained={"r50": "fcos_resnet50_fpn"},
)
_SSD = Family(
    name="ssd",
    network="steadydet.models.one_stage.ssd:Ssd",
    section="one_stage",
    default_size=lambda name: (300, 300),
    estimate=presets.one_stage_estimate,
    settings=_ONE_STAGE_KEYS | _SSD_KEYS,
    defaults=presets.ssd_defaults,
    rates=lambda name: Rates(sgd=0.001),
    pads=False,  # Its default boxes are shares of the input.
    pretrained={"vgg16": "ssd300_vgg16"},
)
_SSDLITE = replace(
    _SSD,
    name="ssdlite",
    default_size=lambda name: (320, 320),
    rates=lambda name: Rates(sgd=0.0125),
    pretrained={"mobilenetv3": "ssdlite320_mobilenet_v3_large"},
)
_DETR = Family(
    name="detr",
    network="steadydet.models.detr.network:Detr",
    section="detr",
    default_size=lambda name: (800, 1333),
    estimate=presets.detr_estimate,
    settings=_DETR_KEYS | {"background_weight"},
    defaults=presets.detr_defaults,
    fine_tuning={"backbone_norm": "frozen", "head_norm": "frozen", "transposed_positions": False},
    rates=presets.detr_rates,
    pretrained={"r50": "facebook/detr-resnet-50", "r101": "facebook/detr-resnet-101"},
    extra="detr",
    extra_imports={"transformers": 110 * MIB, "scipy": 0},  # The first figure covers both.
)
_RTDETR = replace(
    _DETR,
    name="rtdetr",
    network="steadydet.models.detr.rtdetr:RtDetr",
    default_size=lambda name: (640, 640),
    settings=_RTDETR_KEYS,
    fine_tuning={**_DETR.fine_tuning, "sampling": "default"},
    pads=False,  # It ignores padding masks.
    side_multiple=STRIDE,
    starts_from=("rtdetrv2",),
    pretrained={f"r{depth}": f"PekingU/rtdetr_r{depth}vd" for depth in (18, 34, 50, 101)},
)
_RTDETR_V2 = replace(
    _RTDETR,
    name="rtdetrv2",
    settings=_RTDETR_KEYS | {"sampling"},
    fine_tuning=_DETR.fine_tuning,
    starts_from=("rtdetr",),
    pretrained={f"r{depth}": f"PekingU/rtdetr_v2_r{depth}vd" for depth in (18, 34, 50, 101)},
)
_RFDETR = replace(
    _DETR,
    name="rfdetr",
    network="steadydet.models.rfdetr.network:RfDetr",
    default_size=rfdetr_presets.default_size,
    estimate=rfdetr_presets.estimate,
    settings=_RFDETR_KEYS,
    defaults=rfdetr_presets.defaults,
    fine_tuning={},
    rates=rfdetr_presets.rates,
    pads=False,
    starts_from=("rfdetr-seg",),
    pretrained={n: f"Roboflow/rf-detr-{size}" for n, size in rfdetr_presets.SIZES.items()},
    fixed_models=tuple(rfdetr_presets.SIZES),
    backbone_weights=rfdetr_presets.DINOV2,
)
_RFDETR_SEG = replace(
    _RFDETR,
    name="rfdetr-seg",
    masks=True,
    settings=_RFDETR_KEYS | {"mask_weight", "dice_weight"},
    starts_from=("rfdetr",),
    pretrained={n: f"Roboflow/rf-detr-seg-{size}" for n, size in rfdetr_presets.SIZES.items()},
)
_TF_FASTER_RCNN = Family(
    name="tf-faster-rcnn",
    network="steadydet.models.tensorflow.rcnn:TensorflowRcnn",
    section="rcnn",
    default_size=tensorflow_presets.default_size,
    estimate=tensorflow_presets.estimate,
    settings=_TF_RCNN_KEYS,
    defaults=tensorflow_presets.defaults,
    rates=lambda name: Rates(sgd=0.004),
    starts_from=("tf-mask-rcnn",),
    fixed_models=tensorflow_presets.RCNN_MODELS,
)
_TF_MASK_RCNN = replace(
    _TF_FASTER_RCNN, name="tf-mask-rcnn", masks=True, starts_from=("tf-faster-rcnn",)
)
_TF_SSD = replace(
    _TF_FASTER_RCNN,
    name="tf-ssd",
    network="steadydet.models.tensorflow.ssd:TensorflowSsd",
    section="one_stage",
    settings=(_FOCAL_KEYS | _ANCHOR_KEYS | _SSD_KEYS) - {"norm_eps", "freeze_stem"},
    variants=("fpn",),
    pads=False,
    starts_from=(),
    fixed_models=tensorflow_presets.SSD_MODELS,
)
_TF_EFFICIENTDET = replace(
    _TF_SSD,
    name="tf-efficientdet",
    variants=(),
    fixed_models=tuple(tensorflow_presets.EFFICIENTDETS),
)

_ROWS = (
    *(_MASK_RCNN, _FASTER_RCNN, _RETINANET, _FCOS, _SSDLITE, _SSD, _RTDETR, _RTDETR_V2, _DETR),
    *(_RFDETR_SEG, _RFDETR, _TF_MASK_RCNN, _TF_FASTER_RCNN, _TF_SSD, _TF_EFFICIENTDET),
)
FAMILIES = {family.name: family for family in _ROWS}
