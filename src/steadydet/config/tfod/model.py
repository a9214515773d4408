"""Translate the model block: which model to build, its input size, and what it returns."""

from contextlib import suppress

from steadydet.config.blocks import Block
from steadydet.config.tfod.heads import translate_rcnn, translate_ssd
from steadydet.config.tfod.network import UnbuildableError, read_network
from steadydet.config.tfod.relatives import Relative, nearest_relative
from steadydet.config.tfod.start import Start, find_start, own_checkpoint, restored_part
from steadydet.config.tfod.true_heads import translate_true_heads
from steadydet.config.translation import Status
from steadydet.core.errors import brief
from steadydet.families.family import ModelName
from steadydet.families.names import coco_source, parse_name
from steadydet.families.tensorflow_network import TensorflowNetwork

_OTHER_TASKS = {
    "keypoints": ("keypoint_estimation_task", "keypoint_label_map_path"),
    "context features": ("context_config",),
    "dense poses": ("densepose_estimation_task",),
    "tracking": ("track_estimation_task", "temporal_offset_task"),
}
_CHECKPOINT = (
    *("fine_tune_checkpoint", "fine_tune_checkpoint_type", "from_detection_checkpoint"),
    *("fine_tune_checkpoint_version", "load_all_detection_checkpoint_vars"),
    "run_fine_tune_checkpoint_dummy_computation",
)
_FOR_TPUS = (
    *("use_static_shapes", "use_static_shapes_for_eval", "use_static_balanced_label_sampler"),
    *("use_matmul_crop_and_resize", "use_matmul_gather_in_matcher", "inplace_batchnorm_update"),
    *("parallel_iterations", "resize_masks", "add_summaries", "use_combined_nms"),
    *("use_partitioned_nms", "use_partitioned_nms_in_first_stage", "use_cpu_nms"),
)
_MASK_TASKS = ("mask_estimation_task", "deepmac_mask_estimation")
_MODEL_SPECIFIC = (
    *("first_stage_", "second_stage_", "initial_crop_size", "maxpool_", "clip_anchors_to_image"),
    *("feature_extractor", "anchor_generator", "box_coder", "box_predictor", "matcher", "loss"),
    *("similarity_calculator", "normalize_", "encode_background_as_zeros", "add_background_class"),
    *("freeze_batchnorm", "negative_class_weight", "hard_example_miner", "object_", *_MASK_TASKS),
)


def translate_model(model: Block, training: Block, evaluation: Block, *, as_written: bool) -> bool:
    """Return whether the model uses its stock anchors, heads and rate instead of the config's."""
    if model.name not in ("faster_rcnn", "ssd", "center_net"):
        raise model.error("this kind of model is unknown. Use faster_rcnn, ssd or center_net.")
    for task, names in _OTHER_TASKS.items():
        model.refuse_task(task, *names)
    if model.get("number_of_stages", 2) == 1 or model.get("first_stage_only", False):
        model.refuse_task("region proposals alone", "number_of_stages", "first_stage_only")
    model.mark("not-needed", "the classes are the label map's.", "num_classes")
    model.mark("not-needed", "this only tunes how TensorFlow runs.", *_FOR_TPUS)
    if _translate_true_model(model, training, evaluation, as_written):
        return False
    chosen = model.overrides.get("model")
    wants_coco = model.overrides.get("weights") == "coco"
    stock_recipe = not as_written and (
        bool(chosen) or wants_coco or _fine_tunes_a_detector(training)
    )
    name = _choose_model(model, chosen, stock_recipe)
    _choose_weights(training, name, stock_recipe)
    _translate_resizer(model.sub("image_resizer").choice(), name)
    _translate_output(model, name)
    if not stock_recipe and model.name == "faster_rcnn" and name.is_rcnn:
        translate_rcnn(model, name)
    elif not stock_recipe and model.name == "ssd" and not name.is_rcnn:
        translate_ssd(model, name)
    note = f"{name.text} keeps its default for this."
    if stock_recipe:
        note = f"{name.text} uses its stock recipe. --as-written builds this config's model."
    model.mark_rest("substituted", note, _MODEL_SPECIFIC)
    return stock_recipe


def translate_network(model: Block, name: str, network: TensorflowNetwork) -> None:
    """Translate the model block for `network`, which `read_network` has just given."""
    extractor, resizer = model.sub("feature_extractor"), model.sub("image_resizer").choice()
    extractor.put("model", name, "type")
    model.settings["tf_network"] = network.model_dump_json(exclude_defaults=True)
    if resizer.name == "keep_aspect_ratio_resizer":
        mode = "fit-square" if resizer.get("pad_to_max_dimension", False) else "fit"
        resizer.put("resize", mode, "pad_to_max_dimension")
    translate_true_heads(model, parsed := parse_name(name))
    output = model.sub("post_processing") or model.sub("second_stage_post_processing")
    note = f"{name} is built as TensorFlow builds it."
    output.mark("kept", note, "score_converter")
    output.sub("batch_non_max_suppression").mark("kept", note, "max_detections_per_class")
    model.mark("kept", note, "number_of_stages")
    _translate_resizer(resizer, parsed)
    _translate_output(model, parsed)
    model.mark("translated", note)
    model.mark_rest("substituted", f"{name} keeps its default for this.", _MODEL_SPECIFIC)


def _translate_true_model(
    model: Block, training: Block, evaluation: Block, as_written: bool
) -> bool:
    """Build TensorFlow's own network, if its checkpoint is found or an option asks for it."""
    options, began = model.overrides, model.translation.began_as
    chosen, own = options.get("model") or began.get("model"), own_checkpoint(training)
    is_asked_for = parse_name(chosen).is_tensorflows if chosen else None
    start = None if is_asked_for is False else find_start(training)
    if (
        start
        or is_asked_for
        or (as_written and not chosen and options.get("weights") in (None, "none"))
    ):
        try:
            name, network = read_network(model)
        except UnbuildableError as lack:
            cause = f"its config has {lack}, so TensorFlow's network cannot be built here"
            if is_asked_for or (start and options.get("weights")):
                raise model.error(f"{cause}. Choose another --model and --weights.") from None
            model.translation.notes.append(f"A substitute is trained: {cause}.")
            start = None
        else:
            if is_asked_for and parse_name(chosen or "")[2:] != parse_name(name)[2:]:
                raise model.error(f"this is {name}, and --model is {chosen}. Leave out --model.")
            changes: dict[str, object] = {"averaged": evaluation.get("use_moving_averages", False)}
            changes |= {"restored": start.restored} if start else {}
            translate_network(model, name, network.model_copy(update=changes))
            _translate_start(training, start)
    if own and not began and not (start and start.step is not None):
        model.translation.notes.append(
            f"Warning: {own} is not continued, and this run starts at step 0. Its files are kept."
        )
    return "tf_network" in model.settings


def _translate_start(training: Block, start: Start | None) -> None:
    began, settings = training.translation.began_as, training.settings
    if began.get("tf_network"):  # Its checkpoint may have moved since.
        began_on = TensorflowNetwork.model_validate_json(began["tf_network"]).restored
        network = TensorflowNetwork.model_validate_json(settings["tf_network"])
        network = network.model_copy(update={"restored": began_on})
        settings.update({key: began[key] for key in ("weights", "first_step")})
        settings["tf_network"] = network.model_dump_json(exclude_defaults=True)
        training.mark("not-needed", "the run has its own checkpoints.", *_CHECKPOINT)
    elif start is None:
        settings["weights"] = "none"
        note = f"no checkpoint is found, so --weights is {training.setting('weights')}."
        training.mark("substituted", note, _CHECKPOINT[0])
    elif start.step is None:
        training.put("weights", str(start.file), _CHECKPOINT[0])
    else:
        settings.update({"weights": str(start.file), "first_step": start.step})
        training.mark("not-needed", "the run's folder has a later checkpoint.", *_CHECKPOINT)
        training.translation.notes.append(
            f"TensorFlow's run goes on from {start.file}, at step {start.step:,}. The optimizer's "
            "state and the order of the images start anew, and batch norm is frozen from here on."
        )
    parts = {
        "all": "the whole model",
        "features": "the feature extractor",
        "backbone": "the backbone",
    }
    if start:
        training.mark("kept", f"the checkpoint fills {parts[start.restored]}.", *_CHECKPOINT)
    training.mark("not-needed", "this describes the TensorFlow checkpoint.", *_CHECKPOINT)


def _fine_tunes_a_detector(training: Block) -> bool:
    return bool(training.paths("fine_tune_checkpoint")) and restored_part(training) != "backbone"


def _choose_model(model: Block, chosen: str | None, stock_recipe: bool) -> ModelName:
    extractor = model.sub("feature_extractor")
    kind = extractor.get("type", "")
    predictor = model.sub("second_stage_box_predictor", "mask_rcnn_box_predictor")
    masks = predictor.get("predict_instance_masks", False) or any(map(model.has, _MASK_TASKS))
    pyramid = "fpn" in kind or model.sub("anchor_generator").has("multiscale_anchor_generator")
    family = "mask-rcnn" if masks else "faster-rcnn" if model.name == "faster_rcnn" else None
    family = family or ("fcos" if model.name == "center_net" else "retinanet" if pyramid else "ssd")
    if chosen:
        text, note = chosen, f"--model chooses {chosen}."
    elif stock_recipe:
        text = "ssdlite-mobilenetv3" if family == "ssd" else f"{family}-r50"
        note = f"{text} is the nearest model with published COCO weights, in place of {kind}."
    elif relative := nearest_relative(kind):
        text = _written_model(model, family, relative, pyramid)
        differences = "; ".join(relative.differences)
        note = f"the model is {text}: {differences}." if differences else ""
        with suppress(UnbuildableError):
            note = f"the model is {text}. --as-written builds {read_network(model)[0]}, untrained."
    else:
        raise extractor.error(f"the type {brief(kind)} is unknown. Correct it, or give --model.")
    name = parse_name(text)
    if note:
        extractor.mark("substituted", note, "type")
    extractor.put("model", text, "type")
    for block, field in ((predictor, "predict_instance_masks"), (model, "number_of_stages")):
        block.mark(
            "translated" if masks == name.family.masks else "substituted", f"model = {text}", field
        )
    return name


def _written_model(model: Block, family: str, relative: Relative, pyramid: bool) -> str:
    extractor, variant = model.sub("feature_extractor"), ""
    if model.name == "center_net":
        relative.differences.append(f"{family} stands in for CenterNet")
    elif model.name == "faster_rcnn" and not pyramid:
        wants_atrous = extractor.get("first_stage_features_stride", 16) == 8
        variant = "-atrous" if wants_atrous and relative.is_resnet else "-c4"
        if model.sub("second_stage_box_predictor").has("rfcn_box_predictor"):
            relative.differences.append("Faster R-CNN stands in for R-FCN")
        if not relative.is_resnet:
            relative.differences.append("the second stage is two dense layers")
    elif model.name == "ssd" and family != "mask-rcnn":
        parts = extractor, model.sub("box_predictor").choice()
        if any(part.get("use_depthwise", False) for part in parts):
            family, variant = (family, "-lite") if pyramid else ("ssdlite", "")
            for part in parts:
                part.mark("translated", "the heads are separable.", "use_depthwise")
    return f"{family}-{relative.backbone}{variant}"


def _choose_weights(training: Block, name: ModelName, stock_recipe: bool) -> None:
    training.settings["weights"] = "coco" if stock_recipe and coco_source(name) else "imagenet"
    start = f"the run starts from --weights {training.setting('weights')}."
    note = f"this checkpoint is not found or not used, so {start}"
    if not training.paths("fine_tune_checkpoint"):
        note = f"though the config names no checkpoint, {start}"
        if not training.has("fine_tune_checkpoint"):
            training.translation.add_absent("train_config.fine_tune_checkpoint", note)
    training.mark("substituted", note, _CHECKPOINT[0])
    training.mark("not-needed", "this describes the TensorFlow checkpoint.", *_CHECKPOINT)


def _translate_resizer(resizer: Block, name: ModelName) -> None:
    if resizer.name == "keep_aspect_ratio_resizer":
        sides = resizer.get("min_dimension", 600), resizer.get("max_dimension", 1024)
        if name.is_ssd:
            sides = sides[0], sides[0]
            resizer.mark("substituted", f"SSD needs one shape, so images become {sides[0]} square.")
        resizer.put("size", (min(sides), sides[1]), "min_dimension", "max_dimension")
    elif resizer.name == "fixed_shape_resizer":
        height, width = resizer.get("height", 300), resizer.get("width", 300)
        resizer.put("size", sorted((height, width)), "height", "width")
        resizer.settings["resize"] = "stretch-tall" if height > width else "stretch"
    else:
        resizer.mark("substituted", "images are resized to the model's usual --size.")
    padding = ("pad_to_max_dimension", "per_channel_pad_value")
    resizer.mark("not-needed", "batches are padded to a few shapes.", *padding)
    resizer.expect("resize_method", "BILINEAR", "resizing is bilinear.")
    if not resizer.get("convert_to_grayscale", False):
        resizer.mark("not-needed", "this is off.", "convert_to_grayscale")
    resizer.mark_if_empty("translated", f"size = {resizer.setting('size')}")


def _translate_output(model: Block, name: ModelName) -> None:
    output = model.sub("post_processing") or model.sub("second_stage_post_processing")
    if suppression := output.sub("batch_non_max_suppression"):
        total = suppression.carry("max_total_detections", "max_dets", 100)
        suppression.carry("score_threshold", f"{name.family.section}.score_threshold", 0.0)
        suppression.carry("iou_threshold", f"{name.family.section}.nms_iou", 0.6)
        per_class = suppression.get("max_detections_per_class", 100)
        status: Status = "not-needed" if per_class >= total else "substituted"
        suppression.mark(status, "only the total is capped.", "max_detections_per_class")
        suppression.mark("not-needed", "this only tunes how TensorFlow runs.", *_FOR_TPUS)
    converter = "SOFTMAX" if name.is_rcnn or name.is_ssd else "SIGMOID"
    status = "kept" if output.get("score_converter", "") == converter else "substituted"
    output.mark(status, f"{name.text} scores by {converter.lower()}.", "score_converter")
    if centres := model.sub("object_center_params"):
        centres.carry("max_box_predictions", "max_dets", 100)
