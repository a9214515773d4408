"""Take flags out of a command line, for the modules that rewrite other programs' flags."""

from collections import deque
from collections.abc import Container, Sequence

from steadydet.core.errors import InputError

VERBS = ("train", "plan", "eval", "config")  # The commands that take other programs' flags.
_ONLY_FOR_TRAINING = (
    *("--data", "--val", "--val-split", "--model", "--weights", "--batch", "--steps", "--epochs"),
    *("--seed", "--out", "--eval-share", "--eval-every", "--patience", "--metric", "--eval-subset"),
    "--set",
)


def take(
    arguments: Sequence[str],
    valued: Container[str],
    switches: Container[str] = (),
    *,
    listing: Container[str] = (),
) -> tuple[list[tuple[str, str]], list[str]]:
    """Split `arguments` into the named flags, each with its value, and all other arguments.

    A switch has a value only after `=`. A flag in `listing` also takes each KEY=VALUE after it.
    """
    taken, rest, pending = [], [], deque(arguments)
    while pending:
        argument = pending.popleft()
        flag, has_value, value = argument.partition("=")
        if flag not in valued and flag not in switches:
            rest.append(argument)
            continue
        if flag in valued and not has_value:
            if not pending:
                raise InputError(f"{flag} needs a value.")
            value = pending.popleft()
        taken.append((flag, value))
        while flag in listing and pending and "=" in pending[0] and pending[0][0] != "-":
            taken.append((flag, pending.popleft()))
    return taken, rest


def values_of(arguments: Sequence[str], option: str) -> list[str]:
    return [value for _, value in take(arguments, [option])[0] if value]


def value_of(arguments: Sequence[str], option: str) -> str | None:
    return next(iter(values_of(arguments, option)), None)


def take_positional(arguments: list[str], default: str | None) -> tuple[str | None, list[str]]:
    """The first argument, unless that is a flag, and the remaining arguments."""
    if arguments and not arguments[0].startswith("-"):
        return arguments[0], arguments[1:]
    return default, arguments


def for_eval(arguments: Sequence[str], scored_option: str) -> list[str]:
    """Rewrite `train`'s options for `eval`, dropping the settings that a run folder stores."""
    from steadydet.config.options import EvalOptions  # Imported late, to keep --help quick.

    taken, rest = take(arguments, _ONLY_FOR_TRAINING, ["--as-written"])
    renamed = {scored_option: "--data", "--eval-subset": "--subset"}
    return rest + [
        f"{renamed.get(option, option)}={value}"
        for option, value in taken
        if option in renamed
        or (option == "--set" and value.partition("=")[0] in EvalOptions.model_fields)
    ]
