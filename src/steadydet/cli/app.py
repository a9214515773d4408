"""The program that the commands are added to, and how each prints its verb's result."""

import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import steadydet
from steadydet.report.terminal import write
from steadydet.runtime.ranks import Ranks


def _show_help(context: Any, _option: Any, wanted: bool) -> None:
    """Through `write`, since the reader, such as `head`, may have left."""
    if wanted and not context.resilient_parsing:
        write(sys.stdout, context.get_help() + "\n")
        raise typer.Exit


def _with_our_help(option: Any) -> Any:
    option.callback = _show_help
    return option


class _Program(TyperGroup):
    def get_help_option(self, ctx: Any) -> Any:
        return _with_our_help(super().get_help_option(ctx))


class _Command(TyperCommand):
    """Plain help, with the options under headings. Loading rich would double the wait for it."""

    def get_help_option(self, ctx: Any) -> Any:
        return _with_our_help(super().get_help_option(ctx))

    def get_short_help_str(self, limit: int = 0) -> str:
        return self.help or ""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [own for own in self.params if own.param_type_name == "argument"]
        names = (str(own.metavar) if own.required else f"[{own.metavar}]" for own in arguments)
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


app = typer.Typer(
    cls=_Program, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.info.context_settings = {"help_option_names": ["-h", "--help"]}
verb_command = partial(app.command, cls=_Command)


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
        write(sys.stdout, context.get_help() + "\n")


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
