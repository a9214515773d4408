"""The commands that work on a data set alone."""

from typing import Annotated

import typer

import steadydet
from steadydet.cli import options as shared
from steadydet.cli.app import run_verb, verb_command
from steadydet.cli.options import DATA, MODEL, Text, option, switch
from steadydet.report import data_text

_Data = Annotated[str, typer.Argument(metavar="DATA", help="A label file, a folder or a pattern.")]


@verb_command()
def check(
    data: _Data,
    labels: shared.Labels = None,
    images: shared.Images = None,
    remap: shared.Remap = None,
    cache_dir: shared.CacheDir = None,
    model: Annotated[
        Text, option("NAME", "Object sizes are given at this model's resolution.", MODEL)
    ] = None,
    size: shared.Size = None,
    sheet: Annotated[
        Text, option("FILE.png", "Where the pictures go. Default: the cache.", None, "--sheet")
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Count a data set, list its problems, and draw some of its labels."""
    run_verb(steadydet.check, locals(), data_text.check)


@verb_command()
def convert(
    data: _Data,
    out: Annotated[str, typer.Argument(metavar="OUT", help="A new or empty folder.")],
    to: Annotated[str, option("coco|voc|yolo|tfrecord", "The format to write.")],
    labels: shared.Labels = None,
    images: shared.Images = None,
    remap: shared.Remap = None,
    crowds_are_objects: Annotated[
        bool, switch("--crowds-are-objects", "Write crowds as ordinary objects.", DATA)
    ] = False,
    cache_dir: shared.CacheDir = None,
    as_json: shared.Json = False,
) -> None:
    """Write a data set, with its images, in another format."""
    run_verb(steadydet.convert, locals(), data_text.conversion)
