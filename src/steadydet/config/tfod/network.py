"""Read which of the API's networks a model block describes, to build it as TensorFlow does."""

import re
from typing import Any

from pydantic import ValidationError

from steadydet.config.blocks import Block
from steadydet.core.errors import brief
from steadydet.families.tensorflow_network import TensorflowNetwork

_RCNN = re.compile(r"faster_rcnn_(?:inception_v2|resnet(50|101|152)(?:_keras)?)")
_SSD = re.compile(r"ssd_(?:mobilenet_v([12])(_fpn)?|resnet(50|101|152)_v1_fpn)(?:_keras)?")
_EFFICIENTDET = re.compile(r"ssd_efficientnet-b([0-7])_bifpn_keras")


class UnbuildableError(Exception):
    """The message names what the config asks for, and our copies of the networks lack."""


def read_network(model: Block) -> tuple[str, TensorflowNetwork]:
    """The model's name and its network. Raises UnbuildableError."""
    kind = model.sub("feature_extractor").get("type", "")
    if model.name == "faster_rcnn" and (match := _RCNN.fullmatch(kind)):
        masks = mask_predictor(model).get("predict_instance_masks", False)
        masks &= model.get("number_of_stages", 2) == 3  # The third stage is the mask head.
        backbone = f"r{match[1]}" if match[1] else "inceptionv2"
        name = f"tf-{'mask' if masks else 'faster'}-rcnn-{backbone}"
        fields = _rcnn(model, masks)
    elif model.name == "ssd" and (match := _SSD.fullmatch(kind) or _EFFICIENTDET.fullmatch(kind)):
        if match.re is _EFFICIENTDET:
            name = f"tf-efficientdet-d{match[1]}"
        else:
            name = f"tf-ssd-{f'r{match[3]}' if match[3] else f'mobilenetv{match[1]}'}"
            name += "-fpn" if "fpn" in kind else ""
        fields = _ssd(model, has_pyramid="fpn" in kind)
    else:
        raise UnbuildableError(f"the feature extractor {brief(kind)}")
    _check_resizer(model.sub("image_resizer").choice())
    try:
        return name, TensorflowNetwork(keras=kind.endswith("_keras"), **fields, **_output(model))
    except ValidationError as error:
        fault = error.errors()[0]
        raise UnbuildableError(f"a {fault['loc'][0]} of {brief(fault['input'])}") from None


def mask_predictor(model: Block) -> Block:
    return model.sub("second_stage_box_predictor", "mask_rcnn_box_predictor")


def _lacks(block: Block, *switches: str) -> None:
    for name in switches:
        if block.is_block(name) or block.get(name, False):
            raise UnbuildableError(name)


def _one_of(block: Block, *names: str) -> Block:
    if (chosen := block.choice()).name not in names:
        raise UnbuildableError(chosen.name or f"no {names[0]}")
    return chosen


def _check_resizer(resizer: Block) -> None:
    if resizer.name not in ("keep_aspect_ratio_resizer", "fixed_shape_resizer"):
        raise UnbuildableError(resizer.name or "no image_resizer")
    _lacks(resizer, "convert_to_grayscale")
    if (method := resizer.get("resize_method", "BILINEAR")) != "BILINEAR":
        raise UnbuildableError(f"resizing by {brief(method)}")
    if any(resizer.all("per_channel_pad_value", float)):
        raise UnbuildableError("per_channel_pad_value")


def _style(block: Block) -> dict[str, Any]:
    _lacks(block, "group_norm")
    norm = block.sub("batch_norm") or block.sub("sync_batch_norm")
    norm.get("scale", False)  # A checkpoint shows both of these.
    is_shifted = bool(norm) and norm.get("center", True)
    return {
        "activation": block.get("activation", "RELU"),
        "epsilon": norm.get("epsilon", 1e-3) if norm else None,
        "bias": block.get("force_use_bias", False) or not is_shifted,
    }


def _output(model: Block) -> dict[str, Any]:
    output = model.sub("post_processing") or model.sub("second_stage_post_processing")
    _lacks(output, "calibration_config")
    nms, converter = (
        output.sub("batch_non_max_suppression"),
        output.get("score_converter", "IDENTITY"),
    )
    _lacks(nms, "use_class_agnostic_nms")
    if nms.get("soft_nms_sigma", 0.0) or converter not in ("SIGMOID", "SOFTMAX"):
        raise UnbuildableError("soft NMS" if converter != "IDENTITY" else "no score_converter")
    per_class = nms.get("max_detections_per_class", 100)
    return {
        "scores_by_softmax": converter == "SOFTMAX",
        "logit_scale": output.get("logit_scale", 1.0),
        "most_per_class": per_class if per_class < nms.get("max_total_detections", 100) else None,
    }


def _rcnn(model: Block, masks: bool) -> dict[str, Any]:
    predictor = _one_of(model.sub("second_stage_box_predictor"), "mask_rcnn_box_predictor")
    grid = _one_of(model.sub("first_stage_anchor_generator"), "grid_anchor_generator")
    _lacks(predictor, "convolve_then_upsample_masks")
    _lacks(model.sub("first_stage_box_predictor_conv_hyperparams"), "batch_norm", "group_norm")
    if masks and predictor.get("mask_height", 15) != predictor.get("mask_width", 15):
        raise UnbuildableError("masks that are not square")
    loss = model.sub("second_stage_classification_loss").choice()
    sides = grid.get("width", 256), grid.get("height", 256)
    return {
        "stride": model.sub("feature_extractor").get("first_stage_features_stride", 16),
        "anchor_base": tuple(side / 256 for side in sides),
        "anchor_stride": (grid.get("width_stride", 16), grid.get("height_stride", 16)),
        "anchor_offset": (grid.get("width_offset", 0), grid.get("height_offset", 0)),
        "trains_on_edge_anchors": model.get("clip_anchors_to_image", False),
        "rpn_kernel": model.get("first_stage_box_predictor_kernel_size", 3),
        "rpn_dilation": model.get("first_stage_atrous_rate", 1),
        "crop": (
            model.get("initial_crop_size", 14),
            *(model.get(name, 2) for name in ("maxpool_kernel_size", "maxpool_stride")),
        ),
        "shared_boxes": predictor.get("share_box_across_classes", False),
        "shared_masks": predictor.get("masks_are_class_agnostic", False),
        "head": _style(predictor.sub("conv_hyperparams")),
        "learns_by_softmax": "sigmoid" not in loss.name,
    }


def _ssd(model: Block, *, has_pyramid: bool) -> dict[str, Any]:
    extractor, bifpn = model.sub("feature_extractor"), model.sub("feature_extractor", "bifpn")
    kinds = ["convolutional_box_predictor"] + [
        "weight_shared_convolutional_box_predictor"
    ] * has_pyramid
    head = _one_of(model.sub("box_predictor"), *kinds)
    is_shared = head.name != kinds[0]
    _lacks(model, "explicit_background_class", "mask_head_config")
    _lacks(head, "apply_sigmoid_to_scores", "box_encodings_clip_range")
    depths = head.get("min_depth", 0), head.get("max_depth", 0)
    if head.get("num_layers_before_predictor", 0) and not is_shared and any(depths):
        raise UnbuildableError("num_layers_before_predictor")
    coder = _one_of(model.sub("box_coder"), "faster_rcnn_box_coder")
    scales = [coder.get(f"{name}_scale", 10.0) for name in ("x", "y")]
    scales += [coder.get(f"{name}_scale", 5.0) for name in ("width", "height")]
    if scales[::2] != scales[1::2]:
        raise UnbuildableError("a box coder with other scales across than down")
    if (method := bifpn.get("combine_method", "fast_attention")) not in ("fast_attention", "sum"):
        raise UnbuildableError(f"combining by {brief(method)}")
    neck = _style(extractor.sub("conv_hyperparams"))
    overrides = extractor.get("override_base_feature_extractor_hyperparams", False)
    return {
        "width": extractor.get("depth_multiplier", 1.0),
        "least_width": extractor.get("min_depth", 16),
        "body": neck if overrides else None,
        "neck": neck,
        "head": _style(head.sub("conv_hyperparams")),
        "even_padding": extractor.get("use_explicit_padding", False),
        "pad_to_multiple": extractor.get("pad_to_multiple", 1),
        "separable_neck": extractor.get("use_depthwise", False),
        "separable_head": head.get("use_depthwise", False),
        "shared_head": is_shared,
        "shared_tower": head.get("share_prediction_tower", False),
        "head_kernel": head.get("kernel_size", 3 if is_shared else 1),
        "head_width": head.get("depth", 256),
        "bifpn_repeats": bifpn.get("num_iterations", 3),
        "bifpn_weighs": method != "sum",
        "box_weights": scales[::2],
        "background_slot": model.get("add_background_class", True),
        **_anchors(model.sub("anchor_generator"), has_pyramid),
        **_losses(model),
    }


def _anchors(block: Block, has_pyramid: bool) -> dict[str, Any]:
    anchors = _one_of(
        block, "multiscale_anchor_generator" if has_pyramid else "ssd_anchor_generator"
    )
    if has_pyramid:
        return {"pyramid_anchors": True}
    if any(map(anchors.has, ("height_stride", "width_stride", "height_offset", "width_offset"))):
        raise UnbuildableError("default boxes with strides of their own")
    scales, count = anchors.all("scales", float), anchors.get("num_layers", 6)
    if not 2 <= count <= 6 or 0 < len(scales) < count:
        raise UnbuildableError(f"default boxes on {count} maps")
    return {
        "box_scales": scales,
        "between_ratio": anchors.get("interpolated_scale_aspect_ratio", 1.0),
        "anchor_base": [anchors.get(f"base_anchor_{side}", 1.0) for side in ("width", "height")],
    }


def _losses(model: Block) -> dict[str, Any]:
    loss, matcher = model.sub("loss"), model.sub("matcher", "argmax_matcher")
    miner, hard_examples = loss.sub("hard_example_miner"), None
    if miner:
        hard_examples = {
            "most": miner.get("num_hard_examples", 64),
            "negatives_per_positive": miner.get("max_negatives_per_positive", 0),
            "least_negatives": miner.get("min_negatives_per_image", 0),
            "ranked_by": miner.get("loss_type", "BOTH"),
        }
    return {
        "learns_by_softmax": "softmax" in loss.sub("classification_loss").choice().name,
        "background_is_target": not model.get("encode_background_as_zeros", False),
        "forces_matches": matcher.get("force_match_for_each_row", False),
        "huber_delta": loss.sub("localization_loss", "weighted_smooth_l1").get("delta", 1.0),
        "loss_per_match": model.get("normalize_loss_by_num_matches", True),
        "box_loss_per_value": model.get("normalize_loc_loss_by_codesize", False),
        "hard_examples": hard_examples,
    }
