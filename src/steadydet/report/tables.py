"""The report's tables, as rows of text that stay few however many classes there are."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from steadydet.report.text import KINDS, figure

_MOST_CLASSES, _MOST_CONFUSED = 2000, 15


class Table(NamedTuple):
    heads: list[str]
    rows: list[list[Any]]  # The first cell names the row.
    note: str = ""


class Cell(NamedTuple):
    number: int
    share: float  # Of its row.
    is_right: bool


def overall(scored: Mapping[str, Any]) -> Table:
    cap = scored.get("max_dets", 100)
    at_cap = "ARmax" if cap in (1, 10) else f"AR{cap}"
    names = [at_cap if n == "AR100" else n for n in next(iter(scored["metrics"].values()))]
    rows = [[KINDS[kind], *map(figure, own.values())] for kind, own in scored["metrics"].items()]
    return Table(["", *names], rows)


def per_class(scored: Mapping[str, Any], found: Mapping[str, Any] | None) -> Table:
    """Weakest first. `found` has the diagnostics, where they are of the same evaluation."""
    kinds = list(scored["metrics"])
    columns = [(kind, name) for kind in kinds for name in ("AP", "AP50")]
    heads = ["class", "objects", *(f"{KINDS[kind]} {name}" for kind, name in columns)]
    present = [(label, own) for label, own in enumerate(scored["per_class"]) if own["objects"]]
    present.sort(key=lambda entry: entry[1][kinds[-1]]["AP"])
    rows, note = [], "The weakest come first."
    for label, own in present[:_MOST_CLASSES]:
        name = own["id"] if own["name"] is None else own["name"]
        rows.append([name, f"{own['objects']:,}", *(figure(own[k][n]) for k, n in columns)])
        if found:
            counts = found["classes"][label]
            rows[-1] += [_ratio(counts["correct"], counts[of]) for of in ("detections", "objects")]
            rows[-1].append("-" if counts["threshold"] is None else f"{counts['threshold']:.2f}")
    if found:
        heads += ["precision", "recall", "best threshold"]
        note += f" Precision and recall are of boxes that score {found['threshold']:.2f} or more."
    if (hidden := len(present) - _MOST_CLASSES) > 0:
        note += f" The {hidden:,} strongest are left out; events.jsonl has them."
    return Table(heads, rows, note)


def confusion(found: Mapping[str, Any]) -> Table:
    """A row adds up to its class's objects, and a column to its class's detections."""
    classes, trouble = found["classes"], Counter[int]()
    for truth, taken_for, count in found["confusions"]:
        trouble.update({truth: count, taken_for: count})
    present = [label for label, own in enumerate(classes) if own["objects"] or own["detections"]]
    ranked = sorted(present, key=lambda label: (-trouble[label], -classes[label]["objects"]))
    shown = sorted(ranked[:_MOST_CONFUSED])
    names = [found["names"][label] for label in shown]
    names += ["(other classes)"] * (len(present) > len(shown))
    places, rest, nothing = {label: n for n, label in enumerate(shown)}, len(shown), len(names)
    cells = [[0] * (nothing + 1) for _ in range(nothing + 1)]
    for label in present:
        own, place = classes[label], places.get(label, rest)
        cells[place][place] += own["correct"]
        cells[place][nothing] += own["objects"] - own["correct"]
        cells[nothing][place] += own["detections"] - own["correct"]
    for truth, taken_for, count in found["confusions"]:
        row, column = places.get(truth, rest), places.get(taken_for, rest)
        cells[row][column] += count
        cells[row][nothing] -= count
        cells[nothing][column] -= count
    rows = [
        [name, *(Cell(n, n / max(sum(own), 1), row == column) for column, n in enumerate(own))]
        for row, (name, own) in enumerate(zip([*names, "(no object)"], cells, strict=True))
    ]
    note = "Rows are the true classes, and columns what the model said."
    if len(present) > len(shown):
        note += f" These are the {len(shown)} most confused of {len(present):,} classes."
        note += " The others count as one class, so confusions among them lie on the diagonal."
    return Table(["", *names, "(not found)"], rows, note)


def _ratio(part: int, whole: int) -> str:
    return figure(part / whole if whole else -1)
