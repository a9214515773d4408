"""Each class's best score threshold, from `eval --out` or else from the run's own evaluation."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from steadydet.core.classes import Category, match_classes
from steadydet.core.errors import InputError, listing
from steadydet.core.files import read_versioned_json, write_json
from steadydet.core.geometry.instances import Floats
from steadydet.core.reporter import Reporter
from steadydet.data.dataset import Split
from steadydet.data.indexing.cache import file_digest
from steadydet.run_folder.folder import RunFolder, checkpoint_step


def threshold_obstacle(weights: Path, scored: Split, diagnostics: Mapping[str, Any]) -> str | None:
    """Why this evaluation's thresholds would not suit new images, if there is a reason."""
    if not diagnostics["correct"]:
        return "no detection is correct"
    checkpoint, store = weights.absolute().parent, scored.store
    with suppress(InputError):  # A checkpoint still works when its run's record is damaged.
        record = RunFolder(checkpoint.parent.parent).read() if checkpoint_step(checkpoint) else None
        if record and record.data_digests["data"] == store.digest and len(scored) == len(store):
            return "the model was trained on these images"
    return None


def store_thresholds(
    weights: Path, classes: Sequence[Category], diagnostics: Mapping[str, Any], reporter: Reporter
) -> None:
    """`classes` are those of the scored data. A model in a read-only folder only gets a note."""
    path, pairs = _beside(weights), zip(classes, diagnostics["classes"], strict=True)
    entries = [category._asdict() | {"threshold": row["threshold"]} for category, row in pairs]
    stored = {"threshold": diagnostics["threshold"], "classes": entries}
    try:
        write_json(path, {"version": 1, "weights_digest": file_digest(weights)} | stored)
    except (OSError, InputError):
        reporter.note(f"Cannot write {path}. For --threshold best, score a copy of the model.")
    else:
        reporter.note(f"Stored each class's best threshold in {path}, for --threshold best.")


def best_thresholds(weights: Path, classes: Sequence[Category], reporter: Reporter) -> Floats:
    """A threshold for each of the model's `classes`."""
    if not (source := _from_eval(weights) or _from_training(weights)):
        raise InputError(
            f"No best thresholds are known for {weights}. Score it on labelled images that it was "
            "not trained on, with `steadydet eval MODEL --data DATA --out DIR`, or give a number. "
            "A model with no correct detection on those images needs a number."
        )
    path, stored = source
    try:
        scored = [Category(entry["id"], entry["name"]) for entry in stored["classes"]]
        known = np.array([*(entry["threshold"] for entry in stored["classes"]), None], float)
        overall, thresholds = float(stored["threshold"]), known[match_classes(classes, scored)]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Run `eval --out` again.") from error
    reporter.note(f"Each class has its best threshold, from {path}.")
    unfound = (classes[label] for label in np.flatnonzero(np.isnan(thresholds)).tolist())
    # Models that were trained on COCO have a slot called N/A for each gap in its ids.
    if unknown := [repr(str(category)) for category in unfound if category.name != "N/A"]:
        reporter.note(
            f"That evaluation had no correct detection of {listing(unknown, 8)}, so there the best "
            f"threshold of all classes together is used, {overall:.2f}."
        )
    return np.nan_to_num(thresholds, nan=overall)


def _beside(weights: Path) -> Path:
    return weights.with_suffix(".thresholds.json")


def _from_eval(weights: Path) -> tuple[Path, dict[str, Any]] | None:
    """Thresholds that were chosen for other weights of the same name do not count."""
    if not (path := _beside(weights)).exists():
        return None
    stored = read_versioned_json(path, 1)
    return (path, stored) if stored.get("weights_digest") == file_digest(weights) else None


def _from_training(weights: Path) -> tuple[Path, dict[str, Any]] | None:
    checkpoint = weights.absolute().parent
    if not (path := checkpoint.parent.parent / "diagnostics.json").exists():
        return None
    stored = read_versioned_json(path, 1)
    if stored.get("step") != checkpoint_step(checkpoint) or not stored.get("correct"):
        return None
    pairs = zip(stored.get("names", ()), stored.get("classes", ()), strict=False)
    return path, stored | {"classes": [row | {"id": name, "name": name} for name, row in pairs]}
