"""How a command's parameters are declared, and the parameters that several commands share.

Typer only converts the values. The public functions check them, for Python callers too.
"""

from inspect import Parameter
from typing import Any

import typer

# The headings of `--help`.
DATA, MODEL, RUN, EVALUATION, RESOURCES = "Data", "Model", "Run", "Evaluation", "Resources"


def argument(name: str, metavar: str, help_text: str, kind: Any = str, **more: Any) -> Parameter:
    return _parameter(name, kind, typer.Argument(metavar=metavar, help=help_text, **more))


def option(
    usage: str,
    help_text: str,
    heading: str | None = None,
    kind: Any = str,
    default: Any = None,
    keyword: str | None = None,
) -> Parameter:
    """`usage` is like "--out DIR". An empty `help_text` hides it; `default=...` requires it.

    `keyword` is its name in Python, where that differs from the flag.
    """
    flag, metavar = usage.split()
    shown: dict[str, Any] = {"metavar": metavar, "hidden": not help_text, "show_default": False}
    declared = typer.Option(default, flag, help=help_text, rich_help_panel=heading, **shown)
    return _parameter(keyword or flag, kind, declared)


def switch(
    flags: str, help_text: str, heading: str | None = None, *, default: bool | None = False
) -> Parameter:
    declared = typer.Option(default, flags, help=help_text, rich_help_panel=heading)
    return _parameter(flags.partition("/")[0], bool, declared)


def _parameter(flag: str, kind: Any, declared: Any) -> Parameter:
    name = flag.removeprefix("--").replace("-", "_")
    return Parameter(name, Parameter.KEYWORD_ONLY, default=declared, annotation=kind)


TRAINED_MODEL = argument(
    "model",
    "MODEL",
    "A run, a checkpoint, a hub name, TensorFlow's folder, or a name like detr-r50.",
)
LABEL_MAP = option("--labels FILE", "The label map of a TensorFlow model.", MODEL)
DATA_SET = argument("data", "DATA", "A label file, a folder or a pattern.")
CACHE_DIR = option("--cache-dir DIR", "Where label indexes are kept; also STEADYDET_CACHE.", DATA)
FOR_READING_DATA = (
    option("--format NAME", "The labels' format, where a folder has several: coco, voc, ...", DATA),
    option("--labels FILE", "Class names: a label map, classes.txt or data.yaml.", DATA),
    option("--images DIR", "Where the images are, if they are not found.", DATA),
    option("--remap OLD=NEW", "Rewrite paths from another machine.", DATA, list[str]),
    CACHE_DIR,
)
FOR_EDITING_CLASSES = (
    option("--keep-class NAME", "Leave out the other classes. May be repeated.", DATA, list[str]),
    option(
        "--rename-class OLD=NEW", "Classes with one name merge. May be repeated.", DATA, list[str]
    ),
)
SIZE = option("--size MIN[,MAX]", "The short side, and the limit of the long side.", MODEL)
TILE = option(
    "--tile N", "See N x N pixels at a time; 0 is whole. Default: as trained.", MODEL, int
)
METRIC = option("--metric NAME", "The deciding figure, like bbox.AP50. Default: AP.", EVALUATION)
IOU_TYPE = option("--iou-type bbox|segm", "Default: each that the detections have.", EVALUATION)
INTERVAL = switch("--interval", "Add 95% bootstrap intervals.", EVALUATION)
FOR_SCORING = (
    option("--protocol coco|voc07|voc", "How AP is computed. Default: coco.", EVALUATION),
    option("--max-dets N", "The most detections in an image. Default: 100.", EVALUATION, int),
)
RAM = option("--ram SIZE", "RAM budget, like 4G. Default: 80% of what is free.", RESOURCES)
VRAM = option("--vram SIZE", "GPU memory budget. Default: most of what is free.", RESOURCES)
DEVICE = option("--device NAME", "auto, cpu, cuda, cuda:N or mps.", RESOURCES)
FOR_RUNNING_A_MODEL = (
    RAM,
    VRAM,
    DEVICE,
    option("--precision P", "auto, fp32, bf16 or fp16.", RESOURCES),
)
SET = option("--set KEY=VALUE", "Any other setting, like optimizer.lr=1e-4.", None, list[str])
SET_FOR_PTH = option(
    "--set KEY=VALUE",
    "A model's setting, like rcnn.nms_iou=0.6 or detr.class_ids=raw.",
    None,
    list[str],
)
JSON = switch("--json", "Print one JSON object on standard output.").replace(name="as_json")
