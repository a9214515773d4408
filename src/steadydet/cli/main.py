"""The entry point: run a command, and turn its failure into a message and an exit status."""

import gc
import io
import json
import os
import sys
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import typer

from steadydet.cli import commands as commands  # Importing this module adds the commands.
from steadydet.cli import results, rtdetr_flags, tfod_flags
from steadydet.cli.app import app, print_result
from steadydet.core.errors import DoesNotFitError, SteadydetError
from steadydet.core.host_settings import dedicate_process
from steadydet.core.urls import without_secrets
from steadydet.report.events import Events
from steadydet.report.terminal import write
from steadydet.report.text import printable
from steadydet.runtime.ranks import Ranks
from steadydet.runtime.stop import Interrupted


def run(arguments: Sequence[str]) -> int:
    # What follows "--" belongs to the command that `monitor` runs.
    leads, as_json = True, "--json" in takewhile("--".__ne__, arguments)
    command = typer.main.get_command(app)
    try:
        leads = Ranks.from_environment().leads
        as_json &= leads  # Only the first rank writes to standard output.
        reporter = Events(quiet=not leads)
        arguments = tfod_flags.rewrite(rtdetr_flags.rewrite(arguments, reporter), reporter)
        with command.make_context("steadydet", arguments) as context:
            command.invoke(context)
    except typer.Exit as stop:
        return stop.exit_code
    except typer.TyperException as error:
        verb = f" {arguments[0]}" if arguments[0] in getattr(command, "commands", ()) else ""
        hint = f"`steadydet{verb} --help` shows the usage."
        return _fail(f"{error.format_message()}\n{hint}", 2, as_json, {})
    except DoesNotFitError as error:
        return _fail(str(error), error.exit_status, as_json, {"fits": False, **error.facts})
    except SteadydetError as error:
        return _fail(str(error), error.exit_status, as_json, {})
    except KeyboardInterrupt as interruption:
        if not isinstance(interruption, Interrupted) or interruption.summary is None:
            return _fail("Interrupted.", 130, as_json, {"status": "interrupted"})
        if leads:
            print_result(interruption.summary, results.training, as_json)
        return interruption.exit_status
    return 0


def main() -> None:
    dedicate_process()
    _write_utf8()
    try:
        sys.exit(run(sys.argv[1:]))
    finally:
        _drop_unwritable_output()
        gc.freeze()  # At exit, Python would spend a second looking for garbage in torch's objects.


def _write_utf8() -> None:
    """On Windows, Python writes redirected output in a legacy code page that lacks most scripts."""
    if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING"):
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)


def _drop_unwritable_output() -> None:
    """Python flushes again at exit, and a failure there would change the exit status."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _fail(message: str, status: int, as_json: bool, facts: dict[str, Any]) -> int:
    message = without_secrets(message)
    write(sys.stderr, f"Error: {printable(message)}\n")
    if as_json:
        write(sys.stdout, json.dumps({"status": "failed", "error": message} | facts) + "\n")
    return status
