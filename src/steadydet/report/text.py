"""Results as plain text. Names from users' files are escaped, so they cannot act as commands."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from steadydet.core.errors import plural
from steadydet.core.sizes import format_bytes

IOU_LABELS = {"bbox": "box", "segm": "mask"}
_CLASS_ROWS_SHOWN = 100
_FEW_OBJECTS = 30
_BIDI_CONTROLS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: str, keep: str = "\n") -> str:
    """Spell out control characters, which could otherwise drive the terminal."""
    return "".join(
        ascii(character)[1:-1]
        if character not in keep
        and (unicodedata.category(character) in ("Cc", "Cs") or character in _BIDI_CONTROLS)
        else character
        for character in text
    )


def one_line(text: str) -> str:
    return printable(text, keep="")


def capitalised(text: str) -> str:
    """Unlike `str.capitalize`, this keeps later capitals, such as those of "AP"."""
    return text[:1].upper() + text[1:]


def shortened(name: object, longest: int) -> str:
    """A name from a user's file, on one line of at most `longest` characters."""
    text = one_line(str(name)[: longest + 1])
    return text if len(text) <= longest else text[: longest - 3] + "..."


def spreadsheet_cell(cell: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe precedes it."""
    if not isinstance(cell, str):
        return cell
    text = one_line(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.2g} s" if seconds < 1 else f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Align the first column to the left, and the others to the right."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        others = (gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True))
        lines.append("  ".join([row[0] + gaps[0], *others]).rstrip())
    return "\n".join(lines)


def headline(result: Mapping[str, Any]) -> str:
    parts = []
    for kind, figures in result["metrics"].items():
        spread = f"{_span(result['intervals'][kind]['AP'])}; " if "intervals" in result else ""
        ap, ap50 = figure(figures["AP"]), figure(figures["AP50"])
        parts.append(f"{IOU_LABELS[kind]} AP {ap} ({spread}AP50 {ap50})")
    images = f"{result['images']:,}"
    if result["estimate"]:
        return f"an estimate, {', '.join(parts)} on {images} of {result['total_images']:,} images"
    return f"{', '.join(parts)} on {images} images"


def overall_rows(result: Mapping[str, Any]) -> list[list[str]]:
    """The headings, then a row of figures for each IoU type."""
    metrics, max_dets = result["metrics"], result.get("max_dets", 100)
    # The key AR100 holds the recall at --max-dets, whatever that is set to.
    recall = "ARmax" if max_dets in (1, 10) else f"AR{max_dets}"
    names = [recall if name == "AR100" else name for name in next(iter(metrics.values()))]
    rows = [[IOU_LABELS[kind], *map(figure, row.values())] for kind, row in metrics.items()]
    return [["", *names], *rows]


def class_rows(iou_types: Iterable[str], classes: Iterable[Mapping[str, Any]]) -> list[list[Any]]:
    """The headings, then a row for each class."""
    columns = [(kind, name) for kind in iou_types for name in ("AP", "AP50")]
    headings = ["class", "objects", *(f"{IOU_LABELS[kind]} {name}" for kind, name in columns)]
    rows = [
        [entry["name"], f"{entry['objects']:,}", *(figure(entry[k][n]) for k, n in columns)]
        for entry in classes
    ]
    return [headings, *rows]


def scores(result: Mapping[str, Any]) -> str:
    """The overall and the per-class table of a `score`, `eval` or `train` result."""
    if not result["metrics"]:
        return ""
    present = [entry for entry in result["per_class"] if entry["objects"]]
    classes = class_rows(result["metrics"], present[:_CLASS_ROWS_SHOWN])
    hidden = len(present) - _CLASS_ROWS_SHOWN
    more = f"\n... and {hidden:,} more classes, which --json lists." if hidden > 0 else ""
    tables = [table(overall_rows(result)), table(classes) + more]
    if intervals := result.get("intervals"):
        spans = [[IOU_LABELS[kind], *map(_span, row.values())] for kind, row in intervals.items()]
        tables.insert(1, table([["95% interval", *next(iter(intervals.values()))], *spans]))
    if result.get("estimate"):
        note = (
            f"These are estimates, from {result['images']:,} of {result['total_images']:,} images."
        )
        if 2 * sum(entry["objects"] < _FEW_OBJECTS for entry in present) > len(present):
            note += " Most classes have few objects in those images, so AP is likely too high."
        tables.append(note)
    return "\n\n".join(tables)


def holders(parts: Mapping[str, int]) -> str:
    """List what holds memory, and how much each part holds."""
    return ", ".join(f"{name} {format_bytes(size)}" for name, size in parts.items() if size)


def memory_use(event: Mapping[str, Any], kind: str) -> str:
    """For example "1.00 GiB of 2.00 GiB". `kind` is "ram" or "vram"."""
    used, budget = event[f"{kind}_bytes"], event[f"{kind}_budget_bytes"]
    return f"{format_bytes(used)} of {format_bytes(budget)}"


def plan(event: Mapping[str, Any]) -> str:
    recomputing = ", activation checkpointing" if event["activation_checkpointing"] else ""
    graphs = ", CUDA graphs" if event.get("cuda_graphs") else ""
    ranks = f"{event['ranks']} ranks of " if event["ranks"] > 1 else ""
    lines = [
        f"Plan: {plural(event['steps'], 'step')} of batch {event['batch']} in micro-batches of "
        f"{event['micro_batch']}, on {ranks}{event['device']} in {event['precision']}"
        f"{recomputing}{graphs}; workers {event['workers']}, "
        f"prefetch {format_bytes(event['prefetch_bytes'])}."
    ]
    for label, kind in (("RAM", "ram"), ("GPU", "vram")):
        if event[f"{kind}_bytes"]:
            parts = holders(event[f"{kind}_parts"])
            lines.append(f"  {label}   {memory_use(event, kind)}: {parts}")
    evaluation = f"{duration(event['eval_seconds'])} an evaluation, " * bool(event["eval_seconds"])
    lines.append(
        f"  Time  about {duration(event['step_seconds'])} a step, {evaluation}"
        f"{duration(event['total_seconds'])} in all"
    )
    return "\n".join(lines)


def figure(value: float) -> str:
    """COCO marks an undefined figure with -1, which is shown as a dash."""
    return "-" if value < 0 else f"{value:.3f}"


def _span(interval: Sequence[float]) -> str:
    return "-" if interval[1] < 0 else f"{interval[0]:.3f} to {interval[1]:.3f}"
