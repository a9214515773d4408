"""The errors that users are meant to read, each with its exit status."""

import difflib
from collections.abc import Iterable


class SteadydetError(Exception):
    """A failure whose message gives the cause and the fix, so it needs no traceback."""

    exit_status = 1


class InputError(SteadydetError):
    """A file or an option is wrong."""

    exit_status = 2


class DoesNotFitError(SteadydetError):
    """The work cannot be done inside the memory budget. `facts` has the figures, where known."""

    exit_status = 3

    def __init__(self, message: str, facts: dict[str, int] | None = None) -> None:
        super().__init__(message)
        self.facts = facts or {}


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no choice is close."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def brief(value: object, limit: int = 80) -> str:
    """A value from a user's file, short enough to quote."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def plural(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith(("s", "x")) else "s"
    return f"{count:,} {noun}{ending}"
