"""The program that the commands are added to, and how each prints its verb's result."""

import json
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

import steadydet
from steadydet.report.terminal import write
from steadydet.run.ranks import Ranks

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.info.context_settings = {"help_option_names": ["-h", "--help"]}


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Train and evaluate detectors and instance segmenters inside a stated memory budget."""
    if version:
        write(sys.stdout, f"steadydet {steadydet.__version__}\n")
        raise typer.Exit
    if context.invoked_subcommand is None:
        write(sys.stdout, context.get_help())


def run_verb(
    verb: Callable[..., dict[str, Any]],
    arguments: dict[str, Any],
    describe: Callable[[dict[str, Any]], str],
    *,
    on_ranks: bool = False,
) -> None:
    """Of a verb that runs on several ranks, only the first prints."""
    result = verb(**{k: v for k, v in arguments.items() if k not in ("as_json", "context")})
    if not on_ranks or Ranks.from_environment().leads:
        write(sys.stdout, (json.dumps(result) if arguments["as_json"] else describe(result)) + "\n")
