"""The errors that users are meant to read, each with its exit status."""

import difflib
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from steadydet.core.urls import without_secrets
from steadydet.core.windows_paths import length_advice


class SteadydetError(Exception):
    """A failure whose message gives the cause and the fix, so it needs no traceback."""

    exit_status = 1

    def __init__(self, message: str) -> None:
        super().__init__(without_secrets(message))


class InputError(SteadydetError):
    """A file or an option is wrong."""

    exit_status = 2


class DoesNotFitError(SteadydetError):
    """The work cannot be done inside the memory budget. `facts` holds any known figures."""

    exit_status = 3

    def __init__(self, message: str, facts: dict[str, int] | None = None) -> None:
        super().__init__(message)
        self.facts = facts or {}


@contextmanager
def explained(place: object, failure: str, fix: str) -> Iterator[None]:
    """Turn an OSError in the block into an InputError: "place: failure (cause). fix"."""
    try:
        yield
    except OSError as error:
        cause, advice = error.strerror or first_line(error), length_advice(error.filename)
        raise InputError(f"{place}: {failure} ({cause}). {fix}{advice}") from error


def reading(place: object) -> AbstractContextManager[None]:
    return explained(place, "cannot read it", "Check the path.")


def pip_install(arguments: str) -> str:
    """The command that installs into this Python. A bare `pip` may belong to another."""
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return f"{python} -m pip install {arguments}"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no choice is close."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def brief(value: object, limit: int = 80) -> str:
    """A value from a user's file, short enough to quote."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def listing(items: Sequence[object], limit: int = 4) -> str:
    return ", ".join(map(str, items[:limit])) + (", ..." if len(items) > limit else "")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def plural(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith(("s", "x")) else "s"
    return f"{count:,} {noun}{ending}"
