"""The typer program: how a command is added to it, and how help and results are printed."""

import json
import sys
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import steadydet
from steadydet.cli.options import JSON
from steadydet.core.host_settings import making_lasting_objects
from steadydet.core.urls import without_secrets
from steadydet.report.terminal import write
from steadydet.report.text import printable
from steadydet.runtime.ranks import Ranks

Describe = Callable[[dict[str, Any]], str]  # Turns a result into text for people.
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_help(context: typer.Context, wanted: bool) -> None:
    """Replaces typer's --help, which fails when a reader such as `head` has closed the pipe."""
    if wanted:
        write(sys.stdout, context.get_help() + "\n")
        raise typer.Exit


_HELP = typer.Option(
    False, "-h", "--help", help="Show this help.", callback=_show_help, is_eager=True
)


class _Command(TyperCommand):
    """Plain help, with the options under headings. Loading rich would double the wait for help."""

    def get_short_help_str(self, limit: int = 0) -> str:
        return self.help or ""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [param for param in self.params if param.param_type_name == "argument"]
        names = (str(arg.metavar) if arg.required else f"[{arg.metavar}]" for arg in arguments)
        return ["[OPTIONS]", *names]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if parameter.param_type_name == "argument":
                row = parameter.metavar or "", getattr(parameter, "help", "")
                sections.setdefault("Arguments", []).append(row)
            elif record := parameter.get_help_record(ctx):
                heading = getattr(parameter, "rich_help_panel", None) or "Options"
                sections.setdefault(heading, []).append(record)
        for heading in sorted(sections, key=lambda heading: heading == "Options"):
            with formatter.section(heading):
                formatter.write_dl(sections[heading])


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    show_help: bool = _HELP,
) -> None:
    """Train and evaluate detectors and instance segmenters inside a stated memory budget."""
    if version:
        write(sys.stdout, f"steadydet {steadydet.__version__}\n")
        raise typer.Exit
    _show_help(context, wanted=context.invoked_subcommand is None)


def add_command(
    name: str, summary: str, action: Callable[..., None], *parameters: Parameter, **settings: Any
) -> None:
    """Add a command that calls `action` with `as_json` and each of `parameters` as keywords."""

    def command(show_help: bool, **arguments: Any) -> None:
        action(**arguments)

    # Typer finds a command's parameters in its signature.
    help_flag = Parameter("show_help", Parameter.KEYWORD_ONLY, default=_HELP, annotation=bool)
    command.__signature__ = Signature([*parameters, JSON, help_flag])  # type: ignore[attr-defined]
    app.command(name, cls=_Command, help=summary, **settings)(command)


def calls(function: str, describe: Describe, *, on_ranks: bool = False) -> Callable[..., None]:
    """An action that prints the result of a public function, which is imported only when it runs.

    If the function works `on_ranks`, only the first rank prints.
    """

    def action(as_json: bool, **arguments: Any) -> None:
        with making_lasting_objects():
            verb = getattr(steadydet, function)
        result = verb(**arguments)
        if not on_ranks or Ranks.from_environment().leads:
            print_result(result, describe, as_json)

    return action


def print_result(result: dict[str, Any], describe: Describe, as_json: bool) -> None:
    result = without_secrets(result)
    write(sys.stdout, (json.dumps(result) if as_json else printable(describe(result))) + "\n")
