"""Translate a whole pipeline.config."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steadydet.config.blocks import Block, list_fields
from steadydet.config.tfod.augmentation import translate_augmentation
from steadydet.config.tfod.freezing import translate_freezing
from steadydet.config.tfod.inputs import translate_evaluation, translate_readers
from steadydet.config.tfod.model import translate_model, translate_network
from steadydet.config.tfod.network import UnbuildableError, read_network
from steadydet.config.tfod.optimizer import translate_optimizer
from steadydet.config.translation import Translation
from steadydet.config.yaml_file import read_config_file
from steadydet.core.errors import InputError
from steadydet.core.text import file_head
from steadydet.core.text_proto import Entry, parse_text_proto
from steadydet.core.urls import is_url

_BLOCKS = ("model", "train_config", "train_input_reader", "eval_config", "eval_input_reader")
_OPENS_A_BLOCK = re.compile(rf"^\s*({'|'.join(_BLOCKS)})\s*:?\s*[{{<]", re.MULTILINE)
_RUNTIME_TUNING = (
    *("sync_replicas", "replicas_to_aggregate", "startup_delay_steps", "batch_queue_capacity"),
    *("num_batch_queue_threads", "prefetch_queue_capacity", "unpad_groundtruth_tensors"),
    *("retain_original_images", "summarize_gradients"),
)


def is_pipeline(file: Path) -> bool:
    if file.suffix.lower() in (".yaml", ".yml", ".json") or (text := file_head(file)) is None:
        return False
    return file.suffix.lower() in (".config", ".pbtxt") or bool(_OPENS_A_BLOCK.search(text))


def translate_pipeline(
    files: Mapping[str, Path],
    overrides: Mapping[str, Any],
    *,
    as_written: bool,
    began_as: Mapping[str, Any] | None = None,
) -> Translation:
    """`files` maps "" to a whole config, or block names to their files, as TensorFlow 1 allows."""
    translation, entries, roots = Translation(overrides, began_as), [], dict[str, Block]()
    for name, file in files.items():
        parsed = parse_text_proto(read_config_file(file), file)
        parsed = [Entry(name, parsed, 1)] if name else parsed
        entries += parsed
        root = Block([Entry("", parsed, 1)], file, translation)
        roots |= {block: root for block in (*_BLOCKS, "graph_rewriter") if root.has(block)}
    nothing = Block([], file, translation)
    model, training, reader, evaluation = (roots.get(n, nothing).sub(n) for n in _BLOCKS[:4])
    if not model.choice():
        raise InputError(
            f"{file} has no model {{ ... }} block, so it is not a pipeline.config. "
            "A label map goes after --labels."
        )
    stock_recipe = translate_model(model.choice(), training, evaluation, as_written=as_written)
    _translate_training(training)
    translate_optimizer(training, model.choice(), evaluation, stock_recipe=stock_recipe)
    translate_freezing(training)
    translate_augmentation(training)
    readers = roots.get("eval_input_reader", nothing).each("eval_input_reader")
    translate_readers(reader, readers)
    translate_evaluation(evaluation)
    rewriter = roots.get("graph_rewriter", nothing).sub("graph_rewriter")
    rewriter.mark("unsupported", "training is not quantisation-aware.")
    return list_fields(entries, translation)


def translate_trained_model(file: Path) -> tuple[Translation, list[Path]]:
    """Only what a trained model needs: its network, and the label maps that can be found."""
    translation = Translation({})
    root = Block([Entry("", parse_text_proto(read_config_file(file), file), 1)], file, translation)
    model = root.sub("model").choice()
    try:
        name, network = read_network(model)
    except UnbuildableError as lack:
        raise InputError(
            f"{file} has {lack}, so its TensorFlow network cannot be built here. "
            "docs/carry-over.md lists those that can."
        ) from None
    averaged = root.sub("eval_config").get("use_moving_averages", False)
    translate_network(model, name, network.model_copy(update={"averaged": averaged}))
    written = root.sub("train_input_reader").paths("label_map_path")[-1:]
    found = (root.path_finder().find(path, required=False) for path in written)
    return translation, [Path(path) for path in found if path and not is_url(path)]


def _translate_training(training: Block) -> None:
    training.carry("batch_size", "batch", 32)
    if "time" in training.overrides:
        training.mark("not-needed", "--time sets the length.", "num_steps")
    elif training.get("num_steps", 0):
        training.carry("num_steps", "steps", 0)
    note = "a run cannot be endless, so it lasts the reader's num_epochs or the default length."
    training.mark("substituted", note, "num_steps")
    training.mark("not-needed", "steadydet never drops boxes.", "max_number_of_boxes")
    training.mark("not-needed", "--precision auto uses what the hardware has.", "use_bfloat16")
    training.mark("not-needed", "this only tunes how TensorFlow runs.", *_RUNTIME_TUNING)
    note = "the newest checkpoints and the best are kept."
    training.mark("substituted", note, "keep_checkpoint_every_n_hours")
    for name in ("merge_multiple_label_boxes", "use_multiclass_scores"):
        if training.get(name, False):
            training.mark("unsupported", "each object has one class.", name)
        training.mark("not-needed", "this is off.", name)
