"""Translate a whole pipeline.config."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steadydet.config.blocks import Block, Ledger
from steadydet.config.tfod.augmentation import translate_augmentation
from steadydet.config.tfod.freezing import translate_freezing
from steadydet.config.tfod.inputs import translate_evaluation, translate_readers
from steadydet.config.tfod.model import translate_model
from steadydet.config.tfod.optimizer import translate_optimizer
from steadydet.config.translation import Translation
from steadydet.core.errors import InputError
from steadydet.core.sizes import MIB
from steadydet.core.text import file_head
from steadydet.core.text_proto import Entry, parse_text_proto

_BLOCKS = ("model", "train_config", "train_input_reader", "eval_config", "eval_input_reader")
_OPENS_A_BLOCK = re.compile(rf"^\s*({'|'.join(_BLOCKS)})\s*:?\s*[{{<]", re.MULTILINE)
_TENSORFLOWS_OWN = (
    *("sync_replicas", "replicas_to_aggregate", "startup_delay_steps", "batch_queue_capacity"),
    *("num_batch_queue_threads", "prefetch_queue_capacity", "unpad_groundtruth_tensors"),
    *("retain_original_images", "summarize_gradients"),
)


def is_pipeline(file: Path) -> bool:
    if file.suffix.lower() in (".yaml", ".yml", ".json"):
        return False
    if (text := file_head(file)) is None:
        return False
    return file.suffix.lower() in (".config", ".pbtxt") or bool(_OPENS_A_BLOCK.search(text))


def translate_pipeline(
    files: Mapping[str, Path], overrides: Mapping[str, Any], *, as_written: bool
) -> Translation:
    """`files` has the whole config under "", or as the old scripts allow, a file for each block."""
    ledger, entries, blocks = Ledger(overrides), [], dict[str, Block]()
    for name, file in files.items():
        own = [Entry(name, _read(file), 1)] if name else _read(file)
        entries += own
        root = Block([Entry("", own, 1)], file, ledger)
        blocks |= {block: root for block in (*_BLOCKS, "graph_rewriter") if root.has(block)}
    nothing = Block([], file, ledger)
    model, training, reader, evaluation = (blocks.get(n, nothing).sub(n) for n in _BLOCKS[:4])
    if not model.choice():
        raise InputError(
            f"{file} has no model {{ ... }} block, so it is not a pipeline.config. "
            "A label map goes after --labels."
        )
    own_recipe = translate_model(model.choice(), training, as_written=as_written)
    _translate_training(training)
    translate_optimizer(training, model.choice(), evaluation, own_recipe=own_recipe)
    translate_freezing(training)
    translate_augmentation(training)
    readers = blocks.get("eval_input_reader", nothing).each("eval_input_reader")
    translate_readers(reader, readers)
    translate_evaluation(evaluation)
    rewriter = blocks.get("graph_rewriter", nothing).sub("graph_rewriter")
    rewriter.mark("unsupported", "training is not quantisation-aware.")
    return ledger.close(entries)


def _translate_training(training: Block) -> None:
    training.carry("batch_size", "batch", 32)
    if training.get("num_steps", 0):
        training.carry("num_steps", "steps", 0)
    note = "a run needs an end: the reader's num_epochs, or else the default length."
    training.mark("substituted", note, "num_steps")
    training.mark("not-needed", "no box is ever cut.", "max_number_of_boxes")
    training.mark("not-needed", "--precision auto uses what the hardware has.", "use_bfloat16")
    training.mark("not-needed", "it concerns TensorFlow's own machinery.", *_TENSORFLOWS_OWN)
    note = "the newest checkpoints and the best are kept."
    training.mark("substituted", note, "keep_checkpoint_every_n_hours")
    for name in ("merge_multiple_label_boxes", "use_multiclass_scores"):
        if training.get(name, False):
            training.mark("unsupported", "each object has one class.", name)
        training.mark("not-needed", "it is off.", name)


def _read(file: Path) -> list[Entry]:
    try:
        if file.stat().st_size > MIB:
            raise InputError(f"{file} is over 1 MiB, the limit for a config file.")
        return parse_text_proto(file.read_bytes(), file)
    except OSError as error:
        raise InputError(f"{file}: cannot read it ({error.strerror}). Check the path.") from error
