"""The command that writes a model for other runtimes."""

from typing import Annotated, Any

import typer

import steadydet
from steadydet.cli import options as shared
from steadydet.cli.app import run_verb, verb_command
from steadydet.cli.options import MODEL, option
from steadydet.core.errors import plural
from steadydet.core.sizes import format_bytes
from steadydet.report.text import printable


@verb_command()
def export(
    model: shared.Model,
    out: Annotated[str, typer.Argument(metavar="OUT.onnx", help="The file to write.")],
    size: shared.Size = None,
    max_dets: Annotated[
        int | None, option("N", "Detections kept in an image. Default: the model's.", MODEL)
    ] = None,
    threshold: Annotated[
        float | None, option("T", "The least score kept. Default: as in `eval`.", MODEL)
    ] = None,
    ram: shared.Ram = None,
    vram: Annotated[shared.Text, typer.Option(hidden=True)] = None,
    device: Annotated[shared.Text, typer.Option(hidden=True)] = None,
    set: shared.FileSettings = None,
    as_json: shared.Json = False,
) -> None:
    """Write a model as one ONNX file for images of any size, and check it in onnxruntime."""
    run_verb(steadydet.export, locals(), _describe)


def _describe(result: dict[str, Any]) -> str:
    trials = result["check"]
    agreeing, count = (sum(own[key] for own in trials) for key in ("agreeing", "detections"))
    replacing = ", in place of an earlier export" * result["replaced"]
    return printable(
        f"Wrote {result['file']} ({format_bytes(result['bytes'])}){replacing}: {result['model']}, "
        f"{plural(len(result['classes']), 'class')}.\n"
        f"In: image, uint8 RGB [height, width, 3]. Out: {', '.join(result['outputs'])}.\n"
        f"On {len(trials)} pictures of different sizes, onnxruntime gives {agreeing:,} of "
        f"PyTorch's {count:,} detections, within "
        f"{max(own['box_error'] for own in trials):.2g} pixels and "
        f"{max(own['score_error'] for own in trials):.1g} in score."
    )
