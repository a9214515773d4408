"""Read a config file and parse YAML, with errors that give the place and the fix."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import yaml

from steadydet.core.errors import InputError, first_line, reading
from steadydet.core.sizes import MIB
from steadydet.core.text import decoded
from steadydet.core.yaml_limits import TOO_DEEP, within_limits

Parsed = TypeVar("Parsed")
MAX_VALUES = 10_000  # Aliases can make a small file huge.
WINDOWS_PATHS = "In YAML, a Windows path goes in single quotes, or has / in place of each \\."
_PLAIN_SPACES = "Text copied from a web page often has no-break spaces; type plain ones instead."
# YAML reads a no-break space in these places as part of the key, which changes the settings.
_NO_BREAK_SPACE = re.compile(r"^[ -]*([\w.]+:)?\xa0", re.MULTILINE)


def read_config_file(file: Path) -> bytes:
    with reading(file):
        if file.is_dir() or file.stat().st_size > MIB:
            raise InputError(
                f"{file} is not a config file (text, at most 1 MiB). A data set goes after --data."
            )
        return file.read_bytes()


def parse_yaml(file: Path, parse: Callable[[str], Parsed]) -> Parsed:
    try:
        return parse_yaml_text(decoded(read_config_file(file)), file, parse)
    except UnicodeError as error:
        raise _not_text(file, error) from None


def parse_yaml_text(text: str, source: object, parse: Callable[[str], Parsed]) -> Parsed:
    def refusal(cause: str) -> InputError:
        return InputError(f"{source}: {cause}. Look for stray brackets, or an alias that repeats.")

    if match := _NO_BREAK_SPACE.search(text):
        line = text.count("\n", 0, match.start()) + 1
        raise InputError(
            f"{source}, line {line}: YAML cannot use a no-break space. {_PLAIN_SPACES}"
        )
    try:
        for _ in within_limits(yaml.parse(text, yaml.SafeLoader), MAX_VALUES, refusal):
            pass
        return parse(text)
    except yaml.MarkedYAMLError as error:
        if "nesting" in str(error.problem):  # Newer versions of PyYAML have a depth limit too.
            raise refusal(TOO_DEEP) from None
        mark = error.problem_mark
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise InputError(
            f"{source}{place}: broken YAML ({error.problem}). {_fix(text, error)}"
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        raise _not_text(source, error) from None


def _fix(text: str, error: yaml.MarkedYAMLError) -> str:
    at = error.problem_mark.index if error.problem_mark else 0
    line = text[:at].rpartition("\n")[2] + text[at:].partition("\n")[0]
    if "double-quoted" in str(error.context) or re.search(r'"[^"]*\\"', line):
        return WINDOWS_PATHS
    if text[at : at + 1] == "\t":
        return "YAML takes no tab there; use spaces."
    return _PLAIN_SPACES if "\xa0" in line else "Correct that place."


def _not_text(source: object, error: Exception) -> InputError:
    return InputError(
        f"{source}: not UTF-8 YAML ({first_line(error)}). Save it as plain UTF-8 text."
    )
