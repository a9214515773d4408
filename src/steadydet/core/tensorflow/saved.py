"""Find the file of weights that a training folder, an export or a prefix stands for."""

import os
import re
from pathlib import Path

from steadydet.core.errors import InputError, listing
from steadydet.core.tensorflow.bundle import open_bundle
from steadydet.core.tensorflow.graph import open_graph
from steadydet.core.tensorflow.variables import Variables
from steadydet.core.text import file_head

_PART = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
_LATEST = re.compile(r'^model_checkpoint_path: *"(?:.*[/\\])?(.*)"', re.M)
_FOLDERS_UP = 3  # From saved_model/variables to the folder above the export.


def is_saved_by_tensorflow(file: Path) -> bool:
    return file.suffix in (".index", ".pb")


def open_variables(file: Path) -> Variables:
    return open_bundle(file) if file.suffix == ".index" else open_graph(file)


def find_saved(source: Path) -> Path | None:
    """An index or a graph. Of several forms of one model, the first that can be read."""
    candidates = _candidates(source)
    for file in candidates if len(candidates) > 1 else ():
        try:
            return open_variables(file).file
        except InputError:
            continue
    return next(iter(candidates), None)


def find_saved_inside(folder: Path) -> Path | None:
    """Like `find_saved`, for the folder above a model's."""
    inner = sorted(each for each in folder.iterdir() if os.path.isdir(each) and _candidates(each))
    if len(inner) > 1:
        raise InputError(f"{folder} holds several TensorFlow models: {listing(inner)}. Name one.")
    return find_saved(inner[0]) if inner else None


def latest_checkpoint(folder: Path) -> Path | None:
    """The index that the folder's `checkpoint` file names, or else the one numbered highest."""
    named = _LATEST.search(file_head(folder / "checkpoint") or "")
    if named and os.path.isfile(index := folder / f"{named[1]}.index"):
        return index

    def numbers(file: Path) -> list[int]:
        return list(map(int, re.findall(r"\d+", file.name)))

    return max(folder.glob("*.index"), key=numbers, default=None)


def graphs_of(file: Path) -> list[Path]:
    """The exported graphs of the same model as `file`, which may be one itself."""
    if file.suffix == ".pb":
        return [file]
    return [*sorted(file.parent.glob("*.pb")), *file.parent.glob("saved_model/saved_model.pb")]


def folders_near(file: Path) -> list[Path]:
    return list(Path(os.path.abspath(file)).parents[: _FOLDERS_UP + 1])


def _candidates(source: Path) -> list[Path]:
    if source.name in ("checkpoint", "saved_model.pb") and os.path.isfile(source):
        variables = source.parent / "variables" / "variables.index"
        if source.name == "checkpoint" or variables.exists():
            return _candidates(source.parent)
    if not os.path.isdir(source):
        index = Path(f"{_PART.sub('', str(source))}.index")
        is_prefix = _PART.search(source.name) or not os.path.exists(source)
        file = index if is_prefix else source
        return [file] if is_saved_by_tensorflow(file) and os.path.isfile(file) else []
    indexes = ("", "checkpoint", "variables", "saved_model/variables")
    graphs = ("frozen_inference_graph.pb", "saved_model.pb", "saved_model/saved_model.pb")
    found = [latest_checkpoint(source / name) for name in indexes if os.path.isdir(source / name)]
    found += [source / name for name in graphs if os.path.isfile(source / name)]
    if not any(found) and len(renamed := list(source.glob("*.pb"))) == 1:
        return renamed
    return list(filter(None, found))


def refuse_lone_shard(folder: Path) -> None:
    if shard := next(folder.glob("*.data-*-of-*"), None):
        raise InputError(
            f"{shard.with_suffix('.index')} is missing, and it says what {shard.name} holds. "
            "Copy it here."
        )
