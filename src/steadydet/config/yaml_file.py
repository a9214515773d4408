"""Read a small YAML file, with errors that give the place and the fix."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import yaml

from steadydet.core.errors import InputError, first_line
from steadydet.core.sizes import MIB

Parsed = TypeVar("Parsed")
MAX_VALUES = 10_000  # Aliases can make a small file huge.
WINDOWS_PATHS = "In YAML, a Windows path goes in single quotes, or has / in place of each \\."


def parse_yaml(file: Path, parse: Callable[[bytes], Parsed]) -> Parsed:
    try:
        if file.is_dir() or file.stat().st_size > MIB:
            raise InputError(
                f"{file} is not a config file (YAML, at most 1 MiB). A data set goes after --data."
            )
        return parse(file.read_bytes())
    except OSError as error:
        raise InputError(f"{file}: cannot read it ({error.strerror}). Check the path.") from error
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise InputError(
            f"{file}{place}: broken YAML ({error.problem}). Correct that place. {WINDOWS_PATHS}"
        ) from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(
            f"{file}: not UTF-8 YAML ({first_line(error)}). Save it as plain UTF-8 text."
        ) from None
