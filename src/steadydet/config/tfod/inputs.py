"""The input readers, and eval_config."""

import os

from steadydet.config.blocks import Block
from steadydet.config.paths import PathFinder, is_placeholder
from steadydet.config.translation import Status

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
_METRICS = {  # The protocol, the IoU type, and whether it is the same measure.
    "coco_detection_metrics": ("coco", "bbox", True),
    "coco_mask_metrics": ("coco", "segm", True),
    "pascal_voc_detection_metrics": ("voc", "bbox", True),
    "pascal_voc_instance_segmentation_metrics": ("voc", "segm", True),
}


def translate_readers(training: Block, evaluation: list[Block]) -> None:
    ledger, scored = training.ledger, evaluation[0] if evaluation else training.sub("")
    for other in evaluation[1:]:
        other.mark("unsupported", "only the first reader is scored; `steadydet eval` takes others.")
    _translate_paths(training, scored)
    for reader in (training, scored):
        for field, (task, off) in _OTHER_TASKS.items():
            if reader.get(field, off):
                reader.refuse(task, field)
        if reader.get("input_type", "TF_EXAMPLE") != "TF_EXAMPLE":
            reader.refuse("sequences of images", "input_type")
        reader.mark("not-needed", "it is off, or the default.", *_OTHER_TASKS, "input_type")
        reader.mark("not-needed", "the loader is planned from the memory budget.", *_QUEUES)
        note = "masks of either type are read, if the model has a mask head."
        reader.mark("not-needed", note, "load_instance_masks", "mask_type")
        reader.mark("substituted", "no box is ever cut.", "max_number_of_boxes")
    if (every := scored.get("sample_1_of_n_examples", 1)) > 1:
        scored.put("eval_subset", 1 / every, "sample_1_of_n_examples")
    for reader in (training, scored):
        if reader.get("sample_1_of_n_examples", 1) <= 1:
            reader.mark("kept", "every image is used.", "sample_1_of_n_examples")
    scored.mark("not-needed", "every image is scored once.", "shuffle", "num_epochs")
    status: Status = "kept" if training.get("shuffle", True) else "substituted"
    training.mark(status, "each epoch has a new order.", "shuffle")
    if (epochs := training.get("num_epochs", 0)) and not ledger.result.settings.get("steps"):
        training.put("epochs", epochs, "num_epochs", kept=True)
    training.mark("substituted" if epochs else "kept", "num_steps sets the length.", "num_epochs")


def translate_evaluation(evaluation: Block) -> None:
    note = "every evaluation covers every image, and they go on to the end of the run."
    evaluation.mark("substituted", note, "num_examples", "max_evals")
    if evaluation.has("eval_interval_secs"):
        if {"eval_share", "eval_every"} & evaluation.ledger.overrides.keys():
            evaluation.mark("not-needed", "an option sets the interval.", "eval_interval_secs")
        else:
            evaluation.carry("eval_interval_secs", "eval_pause", 300.0)
    note = "it changes no score."
    evaluation.mark("not-needed", note, "batch_size", "save_graph", "retain_original_images")
    evaluation.mark("not-needed", note, "eval_master", "use_dummy_loss_in_eval")
    evaluation.mark("kept", "each class gets its AP.", "include_metrics_per_category")
    evaluation.mark("kept", "masks are scored if there are any.", "eval_instance_masks")
    evaluation.mark(
        "substituted", "TensorBoard gets the first 4 images, at the best-F1 threshold.", *_PICTURES
    )
    if names := evaluation.all("metrics_set", str):
        _translate_metrics(evaluation, names)


def _translate_metrics(evaluation: Block, names: list[str]) -> None:
    def nearest(name: str) -> tuple[str, str, bool]:
        protocol = "coco" if name.startswith(("coco", "lvis")) else "voc"
        return _METRICS.get(name, (protocol, "bbox", False))

    protocol = nearest(names[0])[0]
    if others := [name for name in names if not nearest(name)[2] or nearest(name)[0] != protocol]:
        note = f"--protocol {protocol} stands in for {', '.join(others)}."
        evaluation.mark("substituted", note, "metrics_set")
    evaluation.put("protocol", protocol, "metrics_set")
    if all(nearest(name)[1] == "bbox" for name in names):
        evaluation.ledger.put("metric", "bbox.AP")


def _translate_paths(training: Block, scored: Block) -> None:
    ledger = training.ledger
    finder = PathFinder(training.file, ledger.overrides.get("remap") or (), ledger.result.notes)
    records, val_records = (reader.sub("tf_record_input_reader") for reader in (training, scored))
    is_replaced, written = "data" in ledger.overrides, val_records.paths("input_path")
    for path in (*records.paths("input_path"), *written):
        finder.reserve(path)
    _translate_path(finder, records, "input_path", "data", required=True)
    _translate_path(finder, training, "label_map_path", "labels", required=not is_replaced)
    given = ledger.overrides.get("data") or ()
    is_folder = any(map(os.path.isdir, given if isinstance(given, list | tuple) else [given]))
    if is_folder or "val_split" in ledger.overrides:
        val_records.mark("not-needed", "--data or --val-split decides.", "input_path")
    elif is_replaced and records.paths("input_path") == written != []:
        val_records.put("val", given, "input_path")
    else:
        # TensorFlow trains without opening this reader, so working projects leave it unfilled.
        required = not (is_replaced or any(map(is_placeholder, written)))
        _translate_path(finder, val_records, "input_path", "val", required=required)
    if scored.paths("label_map_path") in ([], training.paths("label_map_path")):
        scored.mark("kept", "it is the training reader's.", "label_map_path")
    elif "labels" in ledger.overrides or not ledger.value("val"):
        scored.mark("not-needed", "the training set's label map serves.", "label_map_path")
    else:
        _translate_path(finder, scored, "label_map_path", "val_labels", required=not is_replaced)


def _translate_path(
    finder: PathFinder, block: Block, field: str, setting: str, *, required: bool
) -> None:
    ledger, written = block.ledger, block.paths(field)
    if setting in ledger.overrides or not written:
        block.mark("not-needed", f"an option sets {setting}." if written else "it is empty.", field)
        return
    found = [
        finder.find(path, required=required)
        for path in (written if field == "input_path" else written[-1:])
    ]
    if None not in found:
        block.put(
            setting, found if field == "input_path" else found[0], field, kept=found == written
        )
    elif required:
        block.mark(
            "translated", f"it was not found; --{setting} or --remap can say where it is.", field
        )
        block.put(setting, written if field == "input_path" else written[-1], field)
        missing = written[found.index(None)]
        moved = finder.remapped(missing)
        where = f"at {moved}, where --remap puts it" if moved else "there or beside the config"
        without = " Or hold out training images with --val-split 0.1." * (setting == "val")
        ledger.result.problems.append(
            f"{block.file}: {field} {missing} was not found, {where}. Name it with "
            f"--{setting.removeprefix('val_')}, or rewrite its start with --remap OLD=NEW.{without}"
        )
    else:
        block.mark("substituted", "it was not found, so the run does without it.", field)
