"""Translate anchors, samplers, head sizes and loss weights, for a model built as written."""

import math

from steadydet.config.blocks import Block
from steadydet.core.sizes import round_up
from steadydet.families.family import ModelName

_RCNN_FIELDS = (  # TensorFlow's field, our setting, and TensorFlow's default.
    ("first_stage_nms_iou_threshold", "rpn_nms_iou", 0.7),
    ("first_stage_max_proposals", "train_proposals", 300),
    ("first_stage_max_proposals", "proposals", 300),
    ("first_stage_minibatch_size", "rpn_samples", 256),
    ("first_stage_positive_balance_fraction", "rpn_positive_share", 0.5),
    ("first_stage_objectness_loss_weight", "rpn_class_weight", 1.0),
    ("first_stage_localization_loss_weight", "rpn_box_weight", 1.0),
    ("second_stage_batch_size", "rois", 64),
    ("second_stage_balance_fraction", "positive_share", 0.25),
    ("second_stage_classification_loss_weight", "class_weight", 1.0),
    ("second_stage_localization_loss_weight", "box_weight", 1.0),
    ("second_stage_mask_prediction_loss_weight", "mask_weight", 1.0),
)
_NORMS = "pretrained batch norm is frozen and new layers use GroupNorm, so a batch can be split."
_BOX_LOSS = "the weight is kept, but applies to torchvision's form of the box loss."
_REGION_CHANNELS = 2048


def translate_rcnn(model: Block, name: ModelName) -> None:
    names = ("first_stage_localization_loss_weight", "second_stage_localization_loss_weight")
    model.mark("substituted", _BOX_LOSS, *names)
    carry_rcnn_fields(model)
    extractor, anchors = model.sub("feature_extractor"), model.sub("first_stage_anchor_generator")
    extractor.mark("substituted", _NORMS, "batch_norm_trainable")
    if name.single_map:
        _single_map(model, name)
    elif pyramid := anchors.sub("multiscale_anchor_generator"):
        size, scales = pyramid_anchors(pyramid, "rcnn")
        # Our pyramid starts at level 2. `anchor_size` stays 32, since it also steers RoI pooling.
        size /= 2 ** (pyramid.get("min_level", 3) - 2)
        names = ("anchor_scale", "scales_per_octave")
        pyramid.put("rcnn.anchor_scales", [size / 32 * scale for scale in scales], *names)
    predictor = model.sub("second_stage_box_predictor", "mask_rcnn_box_predictor")
    mark_dropout(predictor)
    if name.family.masks and predictor:
        carry_mask_head(model, predictor)


def _default_mask_depth(model: Block) -> int:
    """TensorFlow takes a weighted mean of the classes and the channels, in powers of two."""
    classes = max(model.get("num_classes", 1), 1)
    return 2 ** round((3 * math.log2(classes) + 2 * math.log2(_REGION_CHANNELS)) / 5)


def translate_ssd(model: Block, name: ModelName) -> None:
    extractor, loss = model.sub("feature_extractor"), model.sub("loss")
    predictor, matcher = model.sub("box_predictor").choice(), model.sub("matcher").choice()
    loss.mark("substituted", _BOX_LOSS, "localization_weight")
    loss.carry("classification_weight", "one_stage.class_weight", 1.0)
    loss.carry("localization_weight", "one_stage.box_weight", 1.0)
    model.mark("substituted", _NORMS, "freeze_batchnorm")
    model.sub("similarity_calculator").mark("kept", "anchors match by IoU.", "iou_similarity")
    if extractor.get("depth_multiplier", 1.0) == 1:
        extractor.mark("kept", "the backbone has its full width.", "depth_multiplier", "min_depth")
    mark_dropout(predictor)
    if name.family.name != "fcos":
        matcher.carry("matched_threshold", "one_stage.positive_iou", 0.5)
    if name.is_ssd and (anchors := model.sub("anchor_generator", "ssd_anchor_generator")):
        carry_default_boxes(anchors)
    if name.family.name != "retinanet":
        return
    matcher.carry("unmatched_threshold", "one_stage.negative_iou", 0.5)
    if focal := loss.sub("classification_loss", "weighted_sigmoid_focal"):
        carry_focal_loss(focal)
    neck = extractor.sub("bifpn") or extractor.sub("fpn")
    neck_depth = neck.get("num_filters", neck.get("additional_layer_depth", 256))
    depth = predictor.get("depth", 0) or neck_depth
    predictor.put("one_stage.channels", round_up(depth, 8), "depth")
    for field in ("num_filters", "additional_layer_depth"):
        if neck.get(field, 0) == depth:
            neck.put("one_stage.channels", round_up(depth, 8), field)
    predictor.carry("num_layers_before_predictor", "one_stage.head_convs", 0)
    if anchors := model.sub("anchor_generator", "multiscale_anchor_generator"):
        levels = anchors.get("min_level", 3), anchors.get("max_level", 7)
        size, scales = pyramid_anchors(anchors, "one_stage")
        anchors.put("one_stage.anchor_size", round(size), "anchor_scale")
        anchors.put("one_stage.anchor_scales", scales, "scales_per_octave")
        for block in (neck, anchors):
            block.put("one_stage.levels", levels, "min_level", "max_level")


def _single_map(model: Block, name: ModelName) -> None:
    extractor, stride = model.sub("feature_extractor"), 8 if name.variant == "atrous" else 16
    grid = model.sub("first_stage_anchor_generator", "grid_anchor_generator")
    note = f"{name.text} has one map, at stride {stride}."
    extractor.expect("first_stage_features_stride", stride, note)
    grid.expect("height_stride", stride, note)
    grid.expect("width_stride", stride, note)
    model.expect("first_stage_atrous_rate", 16 // stride, note)
    model.carry("first_stage_box_predictor_depth", "rcnn.rpn_channels", 512)
    if scales := grid.all("scales", float):
        base = math.sqrt(abs(grid.get("height", 256) * grid.get("width", 256)))
        grid.put("rcnn.anchor_size", round(base), "height", "width")
        grid.put("rcnn.anchor_scales", scales, "scales", kept=True)
    carry_ratios(grid, "rcnn")
    if name.backbone.startswith("resnet"):  # Dense layers on a large crop would be huge.
        side = model.get("initial_crop_size", 14) // max(model.get("maxpool_stride", 2), 1)
        fields = ("initial_crop_size", "maxpool_kernel_size", "maxpool_stride")
        model.put("rcnn.box_pool", side, *fields)


def pyramid_anchors(anchors: Block, section: str) -> tuple[float, list[float]]:
    """Return the smallest anchor size on the first level, and its multiples on every level."""
    carry_ratios(anchors, section)
    first, count = anchors.get("min_level", 3), anchors.get("scales_per_octave", 2)
    if not (0 <= first <= 10 and 1 <= count <= 16):
        raise anchors.error("min_level must be 0 to 10, and scales_per_octave 1 to 16.")
    return anchors.get("anchor_scale", 4.0) * 2**first, [2 ** (n / count) for n in range(count)]


def carry_default_boxes(anchors: Block) -> None:
    anchors.carry("num_layers", "one_stage.maps", 6)
    anchors.carry("reduce_boxes_in_lowest_layer", "one_stage.small_first_boxes", True)
    scales = anchors.get("min_scale", 0.2), anchors.get("max_scale", 0.95)
    anchors.put("one_stage.box_scales", scales, "min_scale", "max_scale")
    carry_ratios(anchors, "one_stage")


def carry_ratios(anchors: Block, section: str) -> None:
    """TensorFlow's aspect ratios are width over height, and ours are height over width."""
    if ratios := anchors.all("aspect_ratios", float):
        if min(ratios) <= 0:
            raise anchors.error("aspect_ratios must be over 0.")
        anchors.put(f"{section}.anchor_ratios", [1 / ratio for ratio in ratios], "aspect_ratios")


def mark_dropout(predictor: Block) -> None:
    fields = ("use_dropout", "dropout_keep_probability")
    if predictor.get(fields[0], False) and predictor.get(fields[1], 0.5) < 1:
        predictor.mark("unsupported", "steadydet has no dropout.", *fields)
    predictor.mark("not-needed", "dropout is off.", *fields)


def carry_rcnn_fields(model: Block) -> None:
    for field, setting, default in _RCNN_FIELDS:
        model.carry(field, f"rcnn.{setting}", default)
    if not model.get("first_stage_nms_score_threshold", 0.0):
        model.mark("kept", "no proposal is cut by its score.", "first_stage_nms_score_threshold")


def carry_mask_head(model: Block, predictor: Block) -> None:
    side = max(predictor.get("mask_height", 15), predictor.get("mask_width", 15))
    predictor.put("rcnn.mask_size", side, "mask_height", "mask_width")
    predictor.carry("mask_prediction_num_conv_layers", "rcnn.mask_convs", 2)
    depth = predictor.get("mask_prediction_conv_depth", 256) or _default_mask_depth(model)
    predictor.put("rcnn.mask_channels", round_up(depth, 8), "mask_prediction_conv_depth")


def carry_focal_loss(focal: Block) -> None:
    focal.carry("gamma", "one_stage.focal_gamma", 2.0)
    focal.carry("alpha", "one_stage.focal_alpha", 0.5)
    if not (focal.all("alpha", float) or "one_stage.focal_alpha" in focal.overrides):
        focal.settings["one_stage.use_focal_alpha"] = False
