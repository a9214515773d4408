"""Find the TensorFlow checkpoint that a run starts from, and how much of it counts."""

import os
from pathlib import Path
from typing import Literal, NamedTuple

from steadydet.config.blocks import Block
from steadydet.core.errors import InputError
from steadydet.core.tensorflow.saved import find_saved, latest_checkpoint, open_variables

Restored = Literal["all", "features", "backbone"]


class Start(NamedTuple):
    file: Path
    restored: Restored = "all"
    step: int | None = None  # Set if TensorFlow's own run is continued.


def find_start(training: Block) -> Start | None:
    """As in TensorFlow, a checkpoint in the run's folder comes before fine_tune_checkpoint."""
    options, notes = training.overrides, training.translation.notes
    if weights := options.get("weights"):
        file = find_saved(Path(weights).expanduser())
        return Start(file) if file else None
    own = own_checkpoint(training)
    try:
        if own:
            return Start(own, "all", open_variables(own).step)
    except InputError as error:
        notes.append(f"Warning: TensorFlow's run is not continued. {error}")
    for written in training.paths("fine_tune_checkpoint")[-1:]:
        try:
            if file := _located(written, training):
                return Start(open_variables(file).file, restored_part(training))
        except InputError as error:
            notes.append(f"Warning: fine_tune_checkpoint is not used. {error}")
    return None


def own_checkpoint(training: Block) -> Path | None:
    """The last one that TensorFlow saved in the run's folder."""
    folder = training.overrides.get("out")
    return latest_checkpoint(Path(folder).expanduser()) if folder else None


def restored_part(training: Block) -> Restored:
    default = "detection" if training.get("from_detection_checkpoint", False) else "classification"
    kind = training.get("fine_tune_checkpoint_type", "") or default
    if kind == "full" or (
        kind == "detection" and training.get("load_all_detection_checkpoint_vars", False)
    ):
        return "all"
    return "backbone" if kind == "classification" else "features"


def _located(written: str, training: Block) -> Path | None:
    """Every model's checkpoint is called ckpt-0 or the like, so a guess needs its folder's name."""
    prefix = written.removesuffix(".index")
    found = training.path_finder().find(f"{prefix}.index", required=False, by_name_alone=False)
    return Path(found) if found and os.path.isfile(found) else None
