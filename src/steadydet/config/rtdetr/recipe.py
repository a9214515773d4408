"""Translate a whole RT-DETR YAML."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from steadydet.config.blocks import Block, list_fields
from steadydet.config.rtdetr.document import INCLUDE, read_document
from steadydet.config.rtdetr.loaders import translate_loaders
from steadydet.config.rtdetr.model import translate_model
from steadydet.config.rtdetr.optimizer import translate_optimizer
from steadydet.config.rtdetr.transforms import translate_transforms
from steadydet.config.translation import Translation
from steadydet.core.errors import InputError
from steadydet.core.text import file_head
from steadydet.core.text_proto import Entry

_RTDETR_KEYS = re.compile(
    r"""^[\ufeff{]?\s?["']?(__include__|epoches|(train|val)_dataloader|RTDETR\w*|task|use_ema)\b""",
    re.MULTILINE,
)
_LOGS = ("print_freq", "log_step", "summary_dir", "print_method", "print_rank")


def is_rtdetr_yaml(file: Path) -> bool:
    return bool(_RTDETR_KEYS.search(file_head(file) or ""))


def translate_rtdetr(
    file: Path, overrides: Mapping[str, Any], updates: Sequence[str], ranks: int
) -> Translation:
    translation = Translation(overrides)
    entries = read_document(file, updates, translation.notes)
    root = Block([Entry("", entries, 1)], file, translation)
    if not (root.has("model") and root.has("train_dataloader")):
        raise InputError(
            f"{file} is only a part of an RT-DETR config: it has no "
            f"{'train_dataloader' if root.has('model') else 'model'}. Name the file that includes "
            "it, such as rtdetr_r18vd_6x_coco.yml."
        )
    root.mark("kept", "the files are merged.", INCLUDE)
    if root.get("task", "detection") != "detection":
        root.refuse_task("other tasks than detection", "task")
    root.mark("kept", "the task is detection.", "task")
    model = translate_model(root)
    translate_loaders(root, ranks)
    translate_transforms(root, model)
    translate_optimizer(root, model)
    _translate_run(root)
    return list_fields(entries, translation)


def _translate_run(root: Block) -> None:
    if root.has("epoches") and not root.overrides.keys() & {"steps", "time"}:
        root.carry("epoches", "epochs", 72)
    root.mark("not-needed", "an option sets the length.", "epoches")
    if root.has("epochs"):
        root.mark("unsupported", "RT-DETR ignores this key too. Its spelling is epoches.", "epochs")
    for key, setting in (("output_dir", "out"), ("device", "device")):
        if value := root.get(key, ""):
            root.put(setting, value.replace("\\", "/"), key, kept=True)
    if root.all("seed", int):
        root.carry("seed", "seed", 0)
    if not {"eval_share", "eval_pause"} & root.overrides.keys():
        root.settings["eval_every"] = "epoch"
    root.sub("evaluator").mark("kept", "boxes get COCO's scores, after every epoch.")
    note = "--precision auto uses mixed precision wherever it is faster; fp32 turns that off."
    root.mark("not-needed", note, "use_amp", "scaler")
    root.mark("not-needed", "every step is logged, in the run folder.", *_LOGS)
    note = "each evaluation saves a checkpoint; the newest two and the best are kept."
    root.mark("substituted", note, "checkpoint_freq", "checkpoint_step")
    root.mark("not-needed", "ranks add up all gradients at once.", "find_unused_parameters")
    if root.get("sync_bn", False):
        note = "live batch norm sees one micro-batch; its running statistics are the whole batch's."
        root.mark("substituted", note, "sync_bn")
    root.mark("not-needed", "this is off or empty.", "sync_bn", "output_dir", "device", "seed")
