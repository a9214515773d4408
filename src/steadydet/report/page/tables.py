"""The report's tables. Their rows are limited, so the page stays small with any class count."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from steadydet.report.text import class_rows, figure, overall_rows

_MOST_CLASSES, _MOST_CONFUSED = 2000, 15


class Table(NamedTuple):
    heads: list[str]
    rows: list[list[Any]]  # The first cell names the row.
    note: str = ""


class Cell(NamedTuple):
    number: int
    share: float  # The cell's share of its row's total.
    is_right: bool


def overall(scored: Mapping[str, Any]) -> Table:
    heads, *rows = overall_rows(scored)
    return Table(heads, rows)


def per_class(scored: Mapping[str, Any], diagnostics: Mapping[str, Any] | None) -> Table:
    """Pass `diagnostics` only if they come from the same evaluation as `scored`."""
    iou_types = list(scored["metrics"])
    present = [pair for pair in enumerate(scored["per_class"]) if pair[1]["objects"]]
    present.sort(key=lambda pair: pair[1][iou_types[-1]]["AP"])
    shown = dict(present[:_MOST_CLASSES])
    named = (e | {"name": e["id"]} if e["name"] is None else e for e in shown.values())
    heads, *rows = class_rows(iou_types, named)
    note = "The weakest classes come first."
    if diagnostics:
        for row, label in zip(rows, shown, strict=True):
            counts = diagnostics["classes"][label]
            row += [_ratio(counts["correct"], counts[of]) for of in ("detections", "objects")]
            row.append("-" if counts["threshold"] is None else f"{counts['threshold']:.2f}")
        heads += ["precision", "recall", "best threshold"]
        threshold = diagnostics["threshold"]
        note += f" Precision and recall count the boxes that score {threshold:.2f} or more."
    if (hidden := len(present) - _MOST_CLASSES) > 0:
        note += f" The {hidden:,} strongest are left out; the JSON scores have them."
    return Table(heads, rows, note)


def confusion(diagnostics: Mapping[str, Any]) -> Table:
    """A row adds up to its class's objects, and a column to its class's detections."""
    classes, mix_ups = diagnostics["classes"], Counter[int]()
    for truth, taken_for, count in diagnostics["confusions"]:
        mix_ups.update({truth: count, taken_for: count})
    present = [label for label, c in enumerate(classes) if c["objects"] or c["detections"]]
    ranked = sorted(present, key=lambda label: (-mix_ups[label], -classes[label]["objects"]))
    shown = sorted(ranked[:_MOST_CONFUSED])
    names = [diagnostics["names"][label] for label in shown]
    names += ["(other classes)"] * (len(present) > len(shown))
    places, others, unmatched = {label: n for n, label in enumerate(shown)}, len(shown), len(names)
    cells = [[0] * (unmatched + 1) for _ in range(unmatched + 1)]
    for label in present:
        counts, place = classes[label], places.get(label, others)
        cells[place][place] += counts["correct"]
        cells[place][unmatched] += counts["objects"] - counts["correct"]
        cells[unmatched][place] += counts["detections"] - counts["correct"]
    for truth, taken_for, count in diagnostics["confusions"]:
        row, column = places.get(truth, others), places.get(taken_for, others)
        cells[row][column] += count
        cells[row][unmatched] -= count
        cells[unmatched][column] -= count
    rows = [
        [name, *(Cell(n, n / max(sum(line), 1), row == column) for column, n in enumerate(line))]
        for row, (name, line) in enumerate(zip([*names, "(no object)"], cells, strict=True))
    ]
    note = "Rows are the true classes, and columns the predicted ones."
    if len(present) > len(shown):
        note += f" These are the {len(shown)} most confused of {len(present):,} classes."
        note += " The others count as one class, so confusions among them lie on the diagonal."
    return Table(["", *names, "(not found)"], rows, note)


def _ratio(part: int, whole: int) -> str:
    return figure(part / whole if whole else -1)
