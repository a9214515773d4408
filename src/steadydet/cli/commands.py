"""The commands. Each passes its options to the public function of the same name."""

from typing import Annotated

import typer

import steadydet
from steadydet.cli import options as shared
from steadydet.cli import results
from steadydet.cli.app import run_verb, verb_command
from steadydet.cli.options import DATA, EVALUATION, MODEL, RUN, Text, option, switch

_FLAGS = (
    "The flags of the TF Object Detection API's scripts and of RT-DETR's tools/train.py work too: "
    "see docs/tensorflow.md and docs/rtdetr.md."
)


@verb_command()
def demo(
    out: Annotated[Text, option("RUN", "The run folder. Default: runs/demo.")] = None,
    cache_dir: shared.CacheDir = None,
    ram: shared.Ram = None,
    vram: shared.Vram = None,
    device: shared.Device = None,
    as_json: shared.Json = False,
) -> None:
    """Generate a small data set, train on it, and save pictures of the predictions."""
    run_verb(steadydet.demo, locals(), results.training)


@verb_command("config", help="Show how a config is translated, field by field.")
@verb_command("plan", help="Say what `train` will need in memory and time, before it runs.")
@verb_command("train", help="Train a model. The same command again resumes its run.", epilog=_FLAGS)
def train(
    context: typer.Context,
    config: Annotated[
        Text,
        typer.Argument(metavar="CONFIG", help="Our YAML, a pipeline.config, or RT-DETR's YAML."),
    ] = None,
    data: Annotated[
        list[str] | None,
        option("DATA", "A label file, a folder or a pattern, in any format.", DATA, "--data"),
    ] = None,
    val: Annotated[
        list[str] | None, option("DATA", "The validation set, if not in --data.", DATA)
    ] = None,
    labels: shared.Labels = None,
    val_split: Annotated[
        float | None, option("SHARE", "Held out if there is no validation set. Default: 0.1.", DATA)
    ] = None,
    images: shared.Images = None,
    remap: shared.Remap = None,
    cache_dir: shared.CacheDir = None,
    model: Annotated[
        Text, option("NAME", "mask-rcnn-nano, faster-rcnn-r50, rtdetr-r18, ...", MODEL)
    ] = None,
    weights: Annotated[
        Text, option("W", "coco, imagenet, none, a file, a run or a hub name.", MODEL)
    ] = None,
    as_written: Annotated[
        bool, switch("--as-written", "Build a pipeline.config's own architecture.", MODEL)
    ] = False,
    config_part: Annotated[list[str] | None, typer.Option(hidden=True)] = None,
    update: Annotated[list[str] | None, typer.Option(hidden=True)] = None,
    size: shared.Size = None,
    batch: Annotated[int | None, option("N", "Images in a step. Default: 4.", RUN)] = None,
    steps: Annotated[int | None, option("N", "The run's length in steps.", RUN)] = None,
    epochs: Annotated[int | None, option("N", "The run's length in epochs.", RUN)] = None,
    seed: Annotated[int | None, option("N", "Default: 0.", RUN)] = None,
    out: Annotated[Text, option("RUN", "The run folder. Default: runs/DATA-MODEL.", RUN)] = None,
    eval_share: Annotated[
        float | None, option("SHARE", "Of the clock, at most. Default: 0.1.", EVALUATION)
    ] = None,
    eval_every: Annotated[
        Text, option("STEPS|epoch", "A fixed interval, in place of the share.", EVALUATION)
    ] = None,
    patience: Annotated[
        int | None, option("N", "Stop after N evaluations with no gain.", EVALUATION)
    ] = None,
    metric: Annotated[
        Text, option("NAME", "Picks the best checkpoint, like bbox.AP50. Default: AP.", EVALUATION)
    ] = None,
    protocol: shared.Protocol = None,
    eval_subset: shared.Subset = None,
    max_dets: shared.MaxDets = None,
    ram: shared.Ram = None,
    vram: shared.Vram = None,
    device: shared.Device = None,
    precision: shared.Precision = None,
    set: shared.Set = None,
    as_json: shared.Json = False,
) -> None:
    if context.info_name == "plan":
        run_verb(steadydet.plan, locals(), results.plan, on_ranks=True)
    elif context.info_name == "config":
        run_verb(steadydet.translate, locals(), results.translation)
    else:
        run_verb(steadydet.train, locals(), results.training, on_ranks=True)


@verb_command("eval", epilog=_FLAGS)
def evaluate(
    model: shared.Model,
    data: Annotated[
        list[str] | None, option("DATA", "Default: a run's validation images.", DATA, "--data")
    ] = None,
    labels: shared.Labels = None,
    images: shared.Images = None,
    remap: shared.Remap = None,
    cache_dir: shared.CacheDir = None,
    size: shared.Size = None,
    tile: shared.Tile = None,
    watch: Annotated[
        bool, switch("--watch", "Score a run's newest checkpoint until it ends.", EVALUATION)
    ] = False,
    subset: shared.Subset = None,
    interval: shared.Interval = False,
    protocol: shared.Protocol = None,
    save_detections: Annotated[
        Text, option("FILE", "Write the detections as COCO results.", EVALUATION)
    ] = None,
    max_dets: shared.MaxDets = None,
    ram: shared.Ram = None,
    vram: shared.Vram = None,
    device: shared.Device = None,
    precision: shared.Precision = None,
    set: shared.Set = None,
    as_json: shared.Json = False,
) -> None:
    """Score a model on a data set: COCO box and mask AP at the original resolution."""
    run_verb(steadydet.evaluate, locals(), results.scores, on_ranks=True)


@verb_command()
def score(
    data: Annotated[str, typer.Argument(metavar="DATA", help="The labels. No images are needed.")],
    detections: Annotated[str, typer.Argument(metavar="DETECTIONS", help="COCO results JSON.")],
    labels: shared.Labels = None,
    iou_type: shared.IouType = None,
    max_dets: shared.MaxDets = None,
    protocol: shared.Protocol = None,
    interval: shared.Interval = False,
    cache_dir: shared.CacheDir = None,
    as_json: shared.Json = False,
) -> None:
    """Score a file of detections."""
    run_verb(steadydet.score, locals(), results.scores)


@verb_command()
def compare(
    a: Annotated[str, typer.Argument(metavar="A", help="A model, or a COCO results .json file.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another.")],
    data: Annotated[
        Text, option("DATA", "Default: two runs' validation images.", DATA, "--data")
    ] = None,
    labels: shared.Labels = None,
    images: shared.Images = None,
    remap: shared.Remap = None,
    cache_dir: shared.CacheDir = None,
    metric: Annotated[
        Text, option("NAME", "The verdict's figure, like bbox.AP50. Default: AP.", EVALUATION)
    ] = None,
    iou_type: shared.IouType = None,
    protocol: shared.Protocol = None,
    max_dets: shared.MaxDets = None,
    ram: shared.Ram = None,
    vram: shared.Vram = None,
    device: shared.Device = None,
    precision: shared.Precision = None,
    set: shared.Set = None,
    as_json: shared.Json = False,
) -> None:
    """Test whether one model is really better than another, on the same images."""
    run_verb(steadydet.compare, locals(), results.comparison)


@verb_command()
def doctor(as_json: shared.Json = False) -> None:
    """Show RAM, limits and GPUs, and whether this torch build can drive them."""
    run_verb(steadydet.doctor, locals(), results.machine)
