"""The verdict of `monitor`, in sentences."""

from collections.abc import Mapping
from typing import Any

from steadydet.core.sizes import MIB, format_bytes
from steadydet.memory.timeline import RAM, SHM, SHORTEST_SECONDS
from steadydet.report.text import duration, printable, table

_MOST_SHOWN = 8
_DAY = 86_400
_NEAR_LIMIT = 0.85
_CAUSES = {
    "copy-on-write": "This is copy-on-write: reading Python objects in a fork copies the parent's "
    "pages. Keep the data set's lists and dicts in numpy arrays.",
    "shared memory": "Most of it is shared memory. Batches from a DataLoader's workers live there: "
    "keep a clone of what is needed, and let the batch go.",
}


def describe(result: Mapping[str, Any]) -> str:
    peaks = [
        f"{kind} {format_bytes(own['peak_bytes'])} of {format_bytes(own['limit_bytes'])}"
        for kind, own in result["memory"].items()
    ]
    rows = [
        [own["process"], str(own["pid"]), f"{own['lives']:,}", format_bytes(own["peak_bytes"])]
        for own in result["processes"][:_MOST_SHOWN]
    ]
    parts = [_ending(result), verdict(result)]
    if rows:
        parts += [f"Peaks: {', '.join(peaks)}.", ""]
        parts += [table([["process", "last pid", "starts", "peak RAM"], *rows]), ""]
    return printable("\n".join([*parts, f"The timeline and its picture: {result['out']}"]))


def verdict(result: Mapping[str, Any]) -> str:
    if result["verdict"] == "too-short":
        return f"Too short to judge: that takes at least {SHORTEST_SECONDS:.0f} s."
    if result["verdict"] == "flat":
        return "Memory is flat: after start-up, no process keeps growing."
    growing = result["growing"]
    lines = [_finding(own) for own in growing[:_MOST_SHOWN]]
    if len(growing) > _MOST_SHOWN:
        lines.append(f"So do {len(growing) - _MOST_SHOWN} more, which summary.json lists.")
    lines += [text for cause, text in _CAUSES.items() if any(g["cause"] == cause for g in growing)]
    for kind, own in result["memory"].items():
        limit = f"the limit of {format_bytes(own['limit_bytes'])} ({own['limit']})"
        if own["seconds_to_limit"] == 0:
            lines.append(f"{kind} has reached {limit}.")
        elif seconds := own["seconds_to_limit"]:
            left = f"{seconds / _DAY:,.0f} days" if seconds > 3 * _DAY else duration(seconds)
            lines.append(f"At this rate {kind} reaches {limit} in about {left}.")
        elif own["bytes_per_second"]:
            lines.append(f"The copying ends before {kind} reaches {limit}.")
    if result["verdict"] == "sawtooth":
        lines.append(
            "The peak does not rise. It would with longer epochs, or with persistent workers."
        )
    return "\n".join(lines)


def _finding(own: Mapping[str, Any]) -> str:
    kind, speed = own["memory"], _speed(own["bytes_per_second"])
    if own["process"] is None:
        doubt = {
            RAM: "No single process accounts for it: see whether processes pile up.",
            SHM: "That counts all programs, and files left there.",
        }.get(kind, "The driver does not say in which process, so that counts all programs.")
        return f"{kind} grows by {speed}. {doubt}"
    line = f"{own['process']} (pid {own['pid']}) grows by {speed} of {kind}"
    if own["freed_on_exit"]:
        return f"{line}, which is freed {'each time' if own['lives'] > 1 else 'when'} it ends."
    most = own["at_most_bytes"]
    return f"{line}." if most is None else f"{line}, for at most {format_bytes(most)} more."


def _speed(rate: float) -> str:
    for unit, seconds in (("s", 1), ("min", 60), ("h", 3600)):
        if rate * seconds >= MIB:
            return f"{rate * seconds / MIB:,.1f} MiB/{unit}"
    return f"{rate * _DAY / MIB:.1f} MiB/day"


def _ending(result: Mapping[str, Any]) -> str:
    took = duration(result["seconds"])
    if not result["signal"]:
        return f"The command ended with status {result['exit_status']} after {took}."
    line, ram = (
        f"The command was ended by {result['signal']} after {took}",
        result["memory"].get(RAM),
    )
    if result["signal"] != "SIGKILL" or not ram:
        return f"{line}."
    line += f", holding {format_bytes(ram['last_bytes'])}"
    if ram["last_bytes"] >= _NEAR_LIMIT * ram["limit_bytes"]:
        return f"{line}: most likely it ran out of memory."
    return f"{line}. That is below the limit, but a sudden burst can fall between two readings."
