"""The tables and the page that `eval --out` writes about a model's errors."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from steadydet.core.errors import explained
from steadydet.core.files import make_folder, whole_file
from steadydet.core.reporter import Reporter
from steadydet.core.urls import without_secrets
from steadydet.data.store import Store
from steadydet.metrics.analysis import Analysis
from steadydet.metrics.label_errors import Suspect
from steadydet.report.text import spreadsheet_cell

PAGE, IMAGES, LABEL_ERRORS = "report.html", "images.csv", "label_errors.csv"
_IMAGE_COLUMNS = ("image_id", "image", "objects", "hits", "misses", "false_alarms", "label_doubt")
_ERROR_COLUMNS = ("image_id", "image", "doubt", "kind", "labelled", "predicted")
_MEANINGS = {
    "missing": "The model sees {predicted} where there is no label.",
    "class": "This is labelled {labelled}, and the model sees {predicted}.",
    "location": "The model puts this {labelled} in another place.",
    "unseen": "The model sees nothing at this {labelled}.",
}


def analysis_folder(out: Path, reporter: Reporter) -> Path:
    """`out`, or a subfolder if the analysis would replace a run's report or someone's table."""
    present = [out / name for name in (PAGE, IMAGES, LABEL_ERRORS) if (out / name).exists()]
    if (out / "events.jsonl").exists() or (present and not _lists_errors(out / LABEL_ERRORS)):
        reporter.note(f"{out} holds other results, so the analysis goes in a subfolder.")
        return analysis_folder(out / "analysis", reporter)
    make_folder(out, "--out")
    for path in present:  # A spreadsheet on Windows locks its file. Say so before the long work.
        with explained(path, "cannot replace it", "Close it, or choose another --out."):
            path.open("ab").close()
    return out


def _lists_errors(path: Path) -> bool:
    """Whether we wrote this table. A spreadsheet may have saved it again, without the quotes."""
    with suppress(OSError), path.open("rb") as file:
        return ",".join(_ERROR_COLUMNS).encode() in file.read(200).replace(b'"', b"")
    return False


def write_tables(folder: Path, analysis: Analysis, store: Store, threshold: float) -> None:
    def named(image: int) -> list[Any]:
        return [store.image_id(image), without_secrets(store.image_name(image))]

    def error_row(image: int, suspect: Suspect) -> list[Any]:
        x, y, width, height = suspect.xywh
        corners = (round(value, 2) for value in (x, y, x + width, y + height))
        classes = _class_names(suspect, store).values()
        return [*named(image), round(suspect.doubt, 3), suspect.kind, *classes, *corners]

    errors = (error_row(*pair) for pair in analysis.suspects())
    _write(folder / LABEL_ERRORS, (*_ERROR_COLUMNS, "x0", "y0", "x1", "y1"), errors)
    counts = analysis.image_counts(threshold)
    rows = ([*named(row.image), *row[1:-1], round(row.label_doubt, 3)] for row in counts)
    _write(folder / IMAGES, _IMAGE_COLUMNS, rows)


def meaning(suspect: Suspect, store: Store) -> str:
    names = {role: f"“{name}”" for role, name in _class_names(suspect, store).items()}
    return _MEANINGS[suspect.kind].format_map(names)


def _class_names(suspect: Suspect, store: Store) -> Mapping[str, str]:
    labels = {"labelled": suspect.labelled, "predicted": suspect.predicted}
    return {role: str(store.classes[label]) if label >= 0 else "" for role, label in labels.items()}


def _write(path: Path, columns: Sequence[str], rows: Iterable[list[Any]]) -> None:
    with whole_file(path) as file:
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        table.writerow(columns)
        table.writerows(map(spreadsheet_cell, row) for row in rows)
