"""The command that draws a run."""

from typing import Annotated, Any

import typer

import steadydet
from steadydet.cli import options as shared
from steadydet.cli.app import run_verb, verb_command
from steadydet.cli.options import Text, option
from steadydet.report.text import printable


@verb_command()
def report(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder.")],
    out: Annotated[Text, option("FILE", "Default: RUN/report.html.")] = None,
    as_json: shared.Json = False,
) -> None:
    """Draw a run as one offline page, also while it runs or after a crash."""
    run_verb(steadydet.write_report, locals(), _describe)


def _describe(result: dict[str, Any]) -> str:
    lines = [f"{own['topic']}: {own['answer']}. {own['detail']}" for own in result["verdict"]]
    return printable("\n".join([*lines, "", f"The report: {result['report']}"]))
