"""The command that watches another program."""

import json
import sys
from typing import Annotated

import typer

import steadydet
from steadydet.cli import options as shared
from steadydet.cli.app import verb_command
from steadydet.cli.options import Text, option
from steadydet.report.terminal import write


@verb_command(context_settings={"allow_interspersed_args": False})
def monitor(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="Such as: -- python train.py")
    ],
    out: Annotated[Text, option("DIR", "For the timeline. Default: runs/monitor-TIME.")] = None,
    limit: Annotated[
        Text, option("SIZE", "The RAM to forecast against. Default: what is available.")
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Run any command, and say which process's memory grows, how fast, and until when."""
    from steadydet.report.monitor_text import describe

    result = steadydet.monitor(command, out=out, limit=limit, stdout_to_stderr=as_json)
    if as_json:
        write(sys.stdout, json.dumps(result) + "\n")
    else:  # Standard output is the command's.
        write(sys.stderr, f"\n{describe(result)}\n")
    raise typer.Exit(result["exit_status"])
