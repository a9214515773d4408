"""Translate anchors, samplers and loss weights, for a network that is built as TensorFlow's."""

from steadydet.config.blocks import Block
from steadydet.config.tfod import heads
from steadydet.config.tfod.network import mask_predictor
from steadydet.families.family import ModelName

_NORMS = (
    "a checkpoint's batch norm is frozen and new layers use GroupNorm, so a batch can be split."
)


def translate_true_heads(model: Block, name: ModelName) -> None:
    _mark_layers(model)
    if name.is_rcnn:
        _translate_rcnn(model, name)
    else:
        _translate_ssd(model)


def _mark_layers(block: Block) -> None:
    block.mark("substituted", _NORMS, "batch_norm_trainable", "freeze_batchnorm")
    block.mark(
        "not-needed", "new layers start as ours do.", "initializer", "class_prediction_bias_init"
    )
    if block.name.endswith("batch_norm"):
        block.mark("substituted", _NORMS, "decay", "train")
    block.mark("kept", "this is what the network does.", "op", "box_code_size", "iou_similarity")
    for inner in block.blocks():
        _mark_layers(inner)


def _translate_rcnn(model: Block, name: ModelName) -> None:
    heads.carry_rcnn_fields(model)
    model.carry("first_stage_box_predictor_depth", "rcnn.rpn_channels", 512)
    grid, predictor = model.sub("first_stage_anchor_generator").choice(), mask_predictor(model)
    if scales := grid.all("scales", float):
        grid.put("rcnn.anchor_scales", scales, "scales", kept=True)
    heads.carry_ratios(grid, "rcnn")
    heads.mark_dropout(predictor)
    if name.family.masks:
        heads.carry_mask_head(model, predictor)


def _translate_ssd(model: Block) -> None:
    extractor, loss = model.sub("feature_extractor"), model.sub("loss")
    predictor, matcher = model.sub("box_predictor").choice(), model.sub("matcher").choice()
    loss.carry("classification_weight", "one_stage.class_weight", 1.0)
    loss.carry("localization_weight", "one_stage.box_weight", 1.0)
    matcher.carry("matched_threshold", "one_stage.positive_iou", 0.5)
    matcher.carry("unmatched_threshold", "one_stage.negative_iou", 0.5)
    matcher.expect("ignore_thresholds", False, "anchors match by those two thresholds.")
    matcher.expect("negatives_lower_than_unmatched", True, "anchors below both are background.")
    matcher.mark("not-needed", "this only tunes how TensorFlow runs.", "use_matmul_gather")
    heads.mark_dropout(predictor)
    classes = loss.sub("classification_loss")
    if focal := classes.sub("weighted_sigmoid_focal"):
        model.settings["one_stage.use_focal_alpha"] = True
        heads.carry_focal_loss(focal)
    else:
        model.settings.update({"one_stage.focal_gamma": 0.0, "one_stage.use_focal_alpha": False})
    note = "this is TensorFlow's loss."
    classes.mark("kept", note, "weighted_sigmoid", "weighted_softmax")
    loss.sub("localization_loss").mark("kept", note, "weighted_smooth_l1")
    note = "hard examples are not thinned by NMS."
    miner = loss.sub("hard_example_miner")
    miner.mark(
        "kept" if miner.get("iou_threshold", 0.7) >= 0.989 else "substituted", note, "iou_threshold"
    )
    anchors = model.sub("anchor_generator").choice()
    if anchors.name == "ssd_anchor_generator":
        extractor.mark("not-needed", "the anchors count the maps.", "num_layers")
        heads.carry_default_boxes(anchors)
        return
    size, scales = heads.pyramid_anchors(anchors, "one_stage")
    anchors.put("one_stage.anchor_size", max(round(size), 1), "anchor_scale")
    exact = [scale * size / max(round(size), 1) for scale in scales]
    anchors.put("one_stage.anchor_scales", exact, "scales_per_octave")
    neck = extractor.sub("bifpn") or extractor.sub("fpn")
    levels = anchors.get("min_level", 3), anchors.get("max_level", 7)
    for block in (neck, anchors):
        block.put("one_stage.levels", levels, "min_level", "max_level")
    neck.carry(
        "num_filters" if neck.name == "bifpn" else "additional_layer_depth",
        "one_stage.channels",
        256,
    )
    predictor.carry("num_layers_before_predictor", "one_stage.head_convs", 0)
