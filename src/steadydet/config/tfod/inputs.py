"""Translate the input readers and eval_config."""

import os

from steadydet.config.blocks import Block
from steadydet.config.paths import PathFinder, is_placeholder

_OTHER_TASKS = {
    "num_keypoints": ("keypoints", 0),
    "num_additional_channels": ("more than three channels", 0),
    "load_context_features": ("context features", False),
    "load_dense_pose": ("dense poses", False),
    "load_track_id": ("tracking", False),
}
_QUEUES = (
    *("name", "num_readers", "queue_capacity", "min_after_dequeue", "shuffle_buffer_size"),
    *("filenames_shuffle_buffer_size", "prefetch_size", "num_prefetch_batches", "drop_remainder"),
    *("num_parallel_batches", "num_parallel_map_calls", "read_block_length", "use_display_name"),
)
_PICTURES = (
    *("num_visualizations", "min_score_threshold", "max_num_boxes_to_visualize", "keypoint_edge"),
    *("visualize_groundtruth_boxes", "groundtruth_box_visualization_color", "skip_scores"),
    *("skip_labels", "visualization_export_dir", "keep_image_id_for_visualization_export"),
)
_METRICS = {  # The metric sets that we compute exactly, with their IoU types.
    "coco_detection_metrics": "bbox",
    "coco_mask_metrics": "segm",
    "pascal_voc_detection_metrics": "bbox",
    "pascal_voc_instance_segmentation_metrics": "segm",
}


def translate_readers(training: Block, evaluation: list[Block]) -> None:
    scored = evaluation[0] if evaluation else training.sub("")
    for other in evaluation[1:]:
        other.mark("unsupported", "only the first reader is scored; `steadydet eval` takes others.")
    _translate_paths(training, scored)
    for reader in (training, scored):
        for field, (task, off) in _OTHER_TASKS.items():
            if reader.get(field, off):
                reader.refuse_task(task, field)
        if reader.get("input_type", "TF_EXAMPLE") != "TF_EXAMPLE":
            reader.refuse_task("sequences of images", "input_type")
        reader.mark("not-needed", "this is off, or the default.", *_OTHER_TASKS, "input_type")
        reader.mark("not-needed", "the loader is planned from the memory budget.", *_QUEUES)
        note = "masks of either type are read, if the model has a mask head."
        reader.mark("not-needed", note, "load_instance_masks", "mask_type")
        reader.mark("substituted", "steadydet never drops boxes.", "max_number_of_boxes")
        if reader.get("sample_1_of_n_examples", 1) <= 1:
            reader.mark("kept", "every image is used.", "sample_1_of_n_examples")
    if (every := scored.get("sample_1_of_n_examples", 1)) > 1:
        scored.put("eval_subset", 1 / every, "sample_1_of_n_examples")
    scored.mark("not-needed", "every image is scored once.", "shuffle", "num_epochs")
    training.expect("shuffle", True, "each epoch has a new order.")
    if (epochs := training.get("num_epochs", 0)) and not training.settings.get("steps"):
        training.put("epochs", epochs, "num_epochs", kept=True)
    training.mark("substituted" if epochs else "kept", "num_steps sets the length.", "num_epochs")


def translate_evaluation(evaluation: Block) -> None:
    note = "every evaluation covers every image, and evaluations continue until the run ends."
    evaluation.mark("substituted", note, "num_examples", "max_evals")
    if evaluation.has("eval_interval_secs"):
        if {"eval_share", "eval_every"} & evaluation.overrides.keys():
            evaluation.mark("not-needed", "an option sets the interval.", "eval_interval_secs")
        else:
            evaluation.carry("eval_interval_secs", "eval_pause", 300.0)
    note = "this changes no score."
    evaluation.mark("not-needed", note, "batch_size", "save_graph", "retain_original_images")
    evaluation.mark("not-needed", note, "eval_master", "use_dummy_loss_in_eval")
    evaluation.mark("kept", "each class gets its AP.", "include_metrics_per_category")
    evaluation.mark("kept", "masks are scored if there are any.", "eval_instance_masks")
    note = "TensorBoard gets the first 4 images, at the best-F1 threshold."
    evaluation.mark("substituted", note, *_PICTURES)
    if names := evaluation.all("metrics_set", str):
        _translate_metrics(evaluation, names)


def _translate_metrics(evaluation: Block, names: list[str]) -> None:
    protocols = {name: "coco" if name.startswith(("coco", "lvis")) else "voc" for name in names}
    protocol = protocols[names[0]]
    if others := [name for name in names if name not in _METRICS or protocols[name] != protocol]:
        note = f"--protocol {protocol} stands in for {', '.join(others)}."
        evaluation.mark("substituted", note, "metrics_set")
    evaluation.put("protocol", protocol, "metrics_set")
    if "segm" not in map(_METRICS.get, names):
        evaluation.settings["metric"] = "bbox.AP"


def _translate_paths(training: Block, scored: Block) -> None:
    finder = training.path_finder()
    records, val_records = (reader.sub("tf_record_input_reader") for reader in (training, scored))
    is_replaced, written = "data" in training.overrides, val_records.paths("input_path")
    for path in (*records.paths("input_path"), *written):
        finder.reserve(path)
    _translate_path(finder, records, "input_path", "data", required=True)
    _translate_path(finder, training, "label_map_path", "labels", required=not is_replaced)
    given = training.overrides.get("data") or ()
    is_folder = any(map(os.path.isdir, given if isinstance(given, list | tuple) else [given]))
    if is_folder or "val_split" in training.overrides:
        val_records.mark("not-needed", "--data or --val-split decides.", "input_path")
    elif is_replaced and records.paths("input_path") == written != []:
        val_records.put("val", given, "input_path")
    else:
        # TensorFlow trains without the evaluation reader, so real projects leave its placeholder.
        required = not (is_replaced or any(map(is_placeholder, written)))
        _translate_path(finder, val_records, "input_path", "val", required=required)
    if scored.paths("label_map_path") in ([], training.paths("label_map_path")):
        scored.mark("kept", "the training reader has the same label map.", "label_map_path")
    elif "labels" in training.overrides or not training.setting("val"):
        scored.mark("not-needed", "the training set's label map is used.", "label_map_path")
    else:
        _translate_path(finder, scored, "label_map_path", "val_labels", required=not is_replaced)


def _translate_path(
    finder: PathFinder, block: Block, field: str, setting: str, *, required: bool
) -> None:
    written = block.paths(field)
    if setting in block.overrides or not written:
        note = f"an option sets {setting}." if written else "this is empty."
        block.mark("not-needed", note, field)
        return
    is_list = field == "input_path"  # A repeated label_map_path keeps only its last value.
    paths = written if is_list else written[-1:]
    located = [finder.find(path, required=required) for path in paths]
    if None not in located:
        block.put(setting, located if is_list else located[0], field, kept=located == written)
    elif required:
        block.mark("translated", f"the file was not found; use --{setting} or --remap.", field)
        block.put(setting, paths if is_list else paths[0], field)
        missing = paths[located.index(None)]
        moved = finder.remapped(missing)
        place = f"at {moved}, where --remap puts it" if moved else "there or beside the config"
        advice = " Or hold out training images with --val-split 0.1." * (setting == "val")
        block.translation.problems.append(
            f"{block.file}: {field} {missing} was not found {place}. Name it with "
            f"--{setting.removeprefix('val_')}, or rewrite its start with --remap OLD=NEW.{advice}"
        )
    else:
        block.mark("substituted", "the file was not found, so the run does without it.", field)
