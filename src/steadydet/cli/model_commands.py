"""The commands that put a trained model to use."""

from typing import Annotated, Any

import typer

import steadydet
from steadydet.cli import options as shared
from steadydet.cli.app import run_verb, verb_command
from steadydet.cli.options import MODEL, Text, option, switch
from steadydet.core.errors import plural
from steadydet.report import text

_OUTPUT = "Output"
_CLASSES_SHOWN = 30


@verb_command()
def predict(
    model: shared.Model,
    images: Annotated[
        list[str], typer.Argument(metavar="IMAGE_OR_FOLDER...", help="Files, folders or patterns.")
    ],
    out: Annotated[
        Text, option("DIR", "Default: predictions, or predictions-2 and so on.", _OUTPUT)
    ] = None,
    overwrite: Annotated[
        bool, switch("--overwrite", "Replace earlier predictions in that folder.", _OUTPUT)
    ] = False,
    pictures: Annotated[
        bool, switch("--pictures/--no-pictures", "Draw the objects over each image.", _OUTPUT)
    ] = True,
    threshold: Annotated[
        float | None, option("T", "The least score that is kept. Default: 0.5.", MODEL)
    ] = None,
    tile: shared.Tile = None,
    size: shared.Size = None,
    max_dets: Annotated[
        int | None, option("N", "The most objects in an image, or in each tile.", MODEL)
    ] = None,
    ram: shared.Ram = None,
    vram: shared.Vram = None,
    device: shared.Device = None,
    precision: shared.Precision = None,
    set: shared.FileSettings = None,
    as_json: shared.Json = False,
) -> None:
    """Find objects in images, and save pictures, COCO results and a CSV table."""
    run_verb(steadydet.predict, locals(), _predictions)


def _predictions(result: dict[str, Any]) -> str:
    classes, lines = result["per_class"], []
    if classes:
        rows = [[own["name"], f"{own['detections']:,}"] for own in classes[:_CLASSES_SHOWN]]
        if rest := classes[_CLASSES_SHOWN:]:
            rows.append([f"{len(rest):,} more", f"{sum(own['detections'] for own in rest):,}"])
        lines += [text.table([["class", "objects"], *rows]), ""]
    lines.append(
        f"Found {plural(result['detections'], 'object')} in {plural(result['images'], 'image')}, "
        f"at scores of {result['threshold']:g} or more."
    )
    if not classes and result["threshold"]:
        lines.append(
            "A lower --threshold keeps less certain ones (a run's report.html names the best); "
            "--tile finds smaller ones."
        )
    if result["unreadable_images"]:
        lines.append(
            f"images.json names {plural(result['unreadable_images'], 'unreadable image')}."
        )
    kinds = "Pictures, COCO results" if result["pictures"] else "COCO results"
    return "\n".join([*lines, text.printable(f"{kinds} and a CSV table: {result['out']}")])
