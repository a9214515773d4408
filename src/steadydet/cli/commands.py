"""Every command: its name, its summary, the public function that it calls, and its parameters."""

import sys
from typing import Any

import typer

import steadydet
from steadydet.cli import options as shared
from steadydet.cli import results
from steadydet.cli.app import add_command, calls, print_result
from steadydet.cli.options import DATA, EVALUATION, MODEL, RUN, argument, option, switch
from steadydet.report import data_text, text
from steadydet.report.terminal import write

_OUTPUT = "Output"
_WRITTEN_FORMATS = "coco, voc, yolo, tfrecord, labelme, labelstudio or cvat"
_FOREIGN_FLAGS = (
    "The flags of the TF Object Detection API's scripts and of RT-DETR's tools/train.py work too: "
    "see docs/tensorflow.md and docs/rtdetr.md."
)
_SUBSET = "Estimate the scores from this many images, or from this share of them."
_THRESHOLD = "The lowest score that is kept, or each class's best."
_FOR_TRAINING = (
    argument("config", "CONFIG", "Our YAML, a pipeline.config, or RT-DETR's YAML.", default=None),
    option(
        "--data DATA",
        "A label file, a folder or a pattern. Repeat it to join sets.",
        DATA,
        list[str],
    ),
    option("--val DATA", "The validation set, if --data has none.", DATA, list[str]),
    option(
        "--val-split SHARE", "Held out if there is no validation set. Default: 0.1.", DATA, float
    ),
    *shared.FOR_READING_DATA,
    *shared.FOR_EDITING_CLASSES,
    option("--model NAME", "mask-rcnn-nano, faster-rcnn-r50, rtdetr-r18, ...", MODEL),
    option("--weights W", "coco, imagenet, none, a file, a run or a hub name.", MODEL),
    switch("--as-written", "Build the architecture that a pipeline.config describes.", MODEL),
    option("--config-part BLOCK=FILE", "", None, list[str]),  # Written by tfod_flags.
    option("--update KEY=VALUE", "", None, list[str]),  # Written by rtdetr_flags.
    shared.SIZE,
    option("--tile N", "Train on N x N pixels at a time, for small objects.", MODEL, int),
    option("--batch N", "Images in a step. Default: 4.", RUN, int),
    option("--steps N", "The run's length in steps.", RUN, int),
    option("--epochs N", "The run's length in epochs.", RUN, int),
    option("--time T", "The run's length in time, like 30m or 8h.", RUN),
    switch("--balance", "Show images with rare classes more often.", RUN, default=None),
    option("--seed N", "The random seed. Default: 0.", RUN, int),
    option("--out RUN", "The run folder. Default: runs/DATA-MODEL.", RUN),
    option(
        "--eval-share SHARE",
        "The most of a run's time to spend evaluating. Default: 0.1.",
        EVALUATION,
        float,
    ),
    option("--eval-every STEPS|epoch", "A fixed interval, in place of --eval-share.", EVALUATION),
    option("--patience N", "Stop after N evaluations with no gain.", EVALUATION, int),
    shared.METRIC,
    option("--eval-subset N|SHARE", _SUBSET, EVALUATION, float),
    *shared.FOR_SCORING,
    *shared.FOR_RUNNING_A_MODEL,
    shared.SET,
)


def _monitor(as_json: bool, **arguments: Any) -> None:
    from steadydet.report.monitor.text import describe

    result = steadydet.monitor(**arguments, stdout_to_stderr=as_json)
    if as_json:
        print_result(result, describe, as_json)
    else:  # Standard output belongs to the monitored command.
        write(sys.stderr, f"\n{describe(result)}\n")
    raise typer.Exit(result["exit_status"])


add_command(
    "demo",
    "Generate a small data set, train on it, and save pictures of the predictions.",
    calls("demo", results.training),
    option("--out RUN", "The run folder. Default: runs/demo."),
    shared.CACHE_DIR,
    shared.RAM,
    shared.VRAM,
    shared.DEVICE,
)
add_command(
    "train",
    "Train a model. The same command again resumes its run.",
    calls("train", results.training, on_ranks=True),
    *_FOR_TRAINING,
    epilog=_FOREIGN_FLAGS,
)
add_command(
    "plan",
    "Say what `train` will need in memory and time, before it runs.",
    calls("plan", text.plan, on_ranks=True),
    *_FOR_TRAINING,
)
add_command(
    "config",
    "Show how a config is translated, field by field.",
    calls("translate", results.translation),
    *_FOR_TRAINING,
)
add_command(
    "eval",
    "Score a model on a data set: COCO box and mask AP at the original resolution.",
    calls("evaluate", results.scores, on_ranks=True),
    shared.TRAINED_MODEL,
    option("--data DATA", "Default: the run's validation images.", DATA, list[str]),
    option("--split NAME", "train, val or test. Default: val, or else test.", DATA),
    *shared.FOR_READING_DATA,
    *shared.FOR_EDITING_CLASSES,
    shared.SIZE,
    shared.TILE,
    switch("--watch", "Score each newest checkpoint until the run ends.", EVALUATION),
    option("--subset N|SHARE", _SUBSET, EVALUATION, float),
    shared.INTERVAL,
    option("--save-detections FILE", "Write the detections as COCO results.", EVALUATION),
    option("--out DIR", "Write the scores and an analysis of the errors here.", EVALUATION),
    *shared.FOR_SCORING,
    *shared.FOR_RUNNING_A_MODEL,
    shared.SET,
    epilog=_FOREIGN_FLAGS,
)
add_command(
    "score",
    "Score a file of detections.",
    calls("score", results.scores),
    argument("data", "DATA", "The labels. Images are needed only if they lack sizes."),
    argument("detections", "DETECTIONS", "A COCO results .json file."),
    *shared.FOR_READING_DATA,
    shared.IOU_TYPE,
    *shared.FOR_SCORING,
    shared.INTERVAL,
)
add_command(
    "compare",
    "Test whether one model is really better than another, on the same images.",
    calls("compare", results.comparison),
    argument("a", "A", "A model, or a COCO results .json file."),
    argument("b", "B", "The model or the results to compare with A."),
    option("--data DATA", "Default: the validation images that two runs share.", DATA),
    *shared.FOR_READING_DATA,
    *shared.FOR_EDITING_CLASSES,
    shared.METRIC,
    shared.IOU_TYPE,
    *shared.FOR_SCORING,
    *shared.FOR_RUNNING_A_MODEL,
    shared.SET,
)
add_command(
    "doctor",
    "Show RAM, limits and GPUs, and whether this torch build can use the GPUs.",
    calls("doctor", results.machine),
)
add_command(
    "check",
    "Count a data set, list its problems, and draw some of its labels.",
    calls("check", data_text.check),
    shared.DATA_SET,
    *shared.FOR_READING_DATA,
    *shared.FOR_EDITING_CLASSES,
    option("--model NAME", "Give object sizes at this model's resolution.", MODEL),
    shared.SIZE,
    option("--sheet FILE.png", "Where the pictures go. Default: the cache."),
)
add_command(
    "convert",
    "Write a data set, with its images, in another format.",
    calls("convert", data_text.conversion),
    shared.DATA_SET,
    argument("out", "OUT", "A new or empty folder."),
    option("--to FORMAT", f"The format to write: {_WRITTEN_FORMATS}.", default=...),
    *shared.FOR_READING_DATA,
    *shared.FOR_EDITING_CLASSES,
    switch("--crowds-are-objects", "Write crowds as ordinary objects.", DATA),
)
add_command(
    "export",
    "Write a model as one ONNX file, and check it in onnxruntime.",
    calls("export", results.export),
    shared.TRAINED_MODEL,
    argument("out", "OUT.onnx", "The file to write."),
    option("--batch N|dynamic", "Take N images at once, or any number.", _OUTPUT),
    switch("--half", "Keep the weights in float16, for a GPU.", _OUTPUT),
    switch("--int8", "Quantize it, calibrated and scored on --data.", _OUTPUT),
    switch("--nms/--no-nms", "Suppress overlapping boxes in the file.", _OUTPUT, default=True),
    option("--for tensorrt", "Use only TensorRT's operators.", _OUTPUT, keyword="runtime"),
    option("--data DATA", "For --int8. Default: a run's validation set.", DATA, list[str]),
    *shared.FOR_READING_DATA,
    *shared.FOR_EDITING_CLASSES,
    shared.SIZE,
    option("--max-dets N", "The most detections in an image. Default: the model's.", MODEL, int),
    option("--threshold T|best", f"{_THRESHOLD} Default: as in `eval`.", MODEL),
    shared.RAM,
    option("--vram SIZE", ""),  # Accepted but hidden, since exporting uses no GPU.
    option("--device NAME", ""),
    shared.SET_FOR_PTH,
)
add_command(
    "predict",
    "Find objects in images or videos, and save pictures, COCO results and a CSV table.",
    calls("predict", results.predictions),
    shared.TRAINED_MODEL,
    argument("images", "IMAGE_OR_FOLDER...", "Images, videos, folders or patterns.", list[str]),
    option("--out DIR", "Default: predictions, or predictions-2 and so on.", _OUTPUT),
    option("--to FORMAT", f"Write a data set to correct instead: {_WRITTEN_FORMATS}.", _OUTPUT),
    switch("--overwrite", "Replace earlier predictions in that folder.", _OUTPUT),
    switch("--pictures/--no-pictures", "Draw the objects over each image.", _OUTPUT, default=True),
    switch("--track", "Give each object of a video an id that it keeps.", _OUTPUT),
    option("--threshold T|best", f"{_THRESHOLD} Default: 0.5.", MODEL),
    shared.LABEL_MAP,
    shared.TILE,
    shared.SIZE,
    option("--max-dets N", "The most detections in an image, or in each tile.", MODEL, int),
    *shared.FOR_RUNNING_A_MODEL,
    shared.SET_FOR_PTH,
)
add_command(
    "monitor",
    "Run any command, and say which process's memory grows, how fast, and when it will run out.",
    _monitor,
    argument("command", "-- COMMAND...", "Such as: -- python train.py", list[str]),
    option("--out DIR", "The folder for the timeline. Default: runs/monitor-TIME."),
    option("--limit SIZE", "The RAM to forecast against. Default: what is available."),
    context_settings={"allow_interspersed_args": False},
)
add_command(
    "report",
    "Draw a run as one offline page, also while it runs or after a crash.",
    calls("write_report", results.report),
    argument("run", "RUN", "A run folder."),
    option("--out FILE", "The page to write. Default: RUN/report.html."),
)
