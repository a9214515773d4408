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
    "shared memory": "Most of the growth is shared memory, which holds the batches of a "
    "DataLoader's workers. Keep a clone of what you need, and let the batch go.",
}


def describe(result: Mapping[str, Any]) -> str:
    peaks = [
        f"{kind} {format_bytes(entry['peak_bytes'])} of {format_bytes(entry['limit_bytes'])}"
        for kind, entry in result["memory"].items()
    ]
    rows = [
        [row["process"], str(row["pid"]), f"{row['lives']:,}", format_bytes(row["peak_bytes"])]
        for row in result["processes"][:_MOST_SHOWN]
    ]
    parts = [_ending(result), verdict(result)]
    if rows:
        parts += [f"Peaks: {', '.join(peaks)}.", ""]
        parts += [table([["process", "last pid", "starts", "peak RAM"], *rows]), ""]
    return printable("\n".join([*parts, f"The timeline and its picture: {result['out']}"]))


def verdict(result: Mapping[str, Any]) -> str:
    if result["verdict"] == "too-short":
        return f"Too short to judge: the command must run for at least {SHORTEST_SECONDS:.0f} s."
    if result["verdict"] == "flat":
        return "Memory is flat: after start-up, no process keeps growing."
    growing = result["growing"]
    lines = [_finding(entry) for entry in growing[:_MOST_SHOWN]]
    if len(growing) > _MOST_SHOWN:
        lines.append(f"{len(growing) - _MOST_SHOWN} more processes grow. summary.json lists them.")
    lines += [text for cause, text in _CAUSES.items() if any(g["cause"] == cause for g in growing)]
    for kind, entry in result["memory"].items():
        limit = f"the limit of {format_bytes(entry['limit_bytes'])} ({entry['limit']})"
        if entry["seconds_to_limit"] == 0:
            lines.append(f"{kind} has reached {limit}.")
        elif seconds := entry["seconds_to_limit"]:
            left = f"{seconds / _DAY:,.0f} days" if seconds > 3 * _DAY else duration(seconds)
            lines.append(f"At this rate {kind} reaches {limit} in about {left}.")
        elif entry["bytes_per_second"]:
            lines.append(f"The copying ends before {kind} reaches {limit}.")
    if result["verdict"] == "sawtooth":
        lines.append("The peak does not rise, but would with longer epochs or persistent workers.")
    return "\n".join(lines)


def _finding(finding: Mapping[str, Any]) -> str:
    kind, speed = finding["memory"], _speed(finding["bytes_per_second"])
    if finding["process"] is None:
        caveat = {
            RAM: "No single process accounts for it: see whether processes pile up.",
            SHM: "This figure includes other programs, and files left there.",
        }.get(kind, "The driver names no process, so this figure includes other programs.")
        return f"{kind} grows by {speed}. {caveat}"
    line = f"{finding['process']} (pid {finding['pid']}) grows by {speed} of {kind}"
    if finding["freed_on_exit"]:
        return f"{line}, which is freed {'each time' if finding['lives'] > 1 else 'when'} it ends."
    bound = finding["at_most_bytes"]
    return f"{line}." if bound is None else f"{line}, for at most {format_bytes(bound)} more."


def _speed(rate: float) -> str:
    for unit, seconds in (("s", 1), ("min", 60), ("h", 3600)):
        if rate * seconds >= MIB:
            return f"{rate * seconds / MIB:,.1f} MiB/{unit}"
    return f"{rate * _DAY / MIB:.1f} MiB/day"


def _ending(result: Mapping[str, Any]) -> str:
    took = duration(result["seconds"])
    if not result["signal"]:
        return f"The command ended with status {result['exit_status']} after {took}."
    line = f"The command was ended by {result['signal']} after {took}"
    ram = result["memory"].get(RAM)
    if result["signal"] != "SIGKILL" or not ram:
        return f"{line}."
    line += f", holding {format_bytes(ram['last_bytes'])}"
    if ram["last_bytes"] >= _NEAR_LIMIT * ram["limit_bytes"]:
        return f"{line}: most likely it ran out of memory."
    return f"{line}. That is below the limit, but a sudden burst can fall between two readings."
