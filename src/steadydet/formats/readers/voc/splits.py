"""Find a Pascal VOC data set's splits, which lists in ImageSets may define, and its classes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from steadydet.formats import splits
from steadydet.formats.format import Match
from steadydet.formats.pairing import child, names_in
from steadydet.formats.parsing.text import head_lines
from steadydet.formats.readers.voc.labels import annotations_of, listed_stems
from steadydet.formats.sources import Splits
from steadydet.formats.split_names import split_of

_CLASS_FILES = ("labelmap.txt", "label_list.txt")
_OF_ONE_CLASS = re.compile(r".+_(train|val|trainval|test)", re.I)  # Such as aeroplane_val.txt.


def find_splits(match: Match) -> Splits:
    """XML files that are in no list of ImageSets become a split called "unlisted"."""
    groups: dict[str, list[Path]] = {}
    unlisted: dict[Path, list[Path]] = {}
    pair_lists = [file for file in match.files if file.suffix.lower() == ".txt"]
    for part in pair_lists or splits.usual_parts(match):
        lists, annotations = _image_sets(part, match.top)
        for file in splits.without_trainval(lists) or [part]:
            split = split_of(file.stem if lists else file.relative_to(match.top))
            if file not in groups.setdefault(split, []):
                groups[split].append(file)
        if lists and _has_unlisted(annotations, lists):
            unlisted[annotations] = lists
    if not unlisted:
        return splits.with_peers(splits.label_sets(match, groups))
    note = f"some XML files in {match.shown(unlisted)} are in no list of ImageSets"
    rest = splits.label_set(match, f"the rest of {match.shown(unlisted)}", list(unlisted))
    rest = replace(rest, without=tuple(file for files in unlisted.values() for file in files))
    return splits.with_peers(splits.label_sets(match, groups, [note]) | {"unlisted": [rest]})


def class_file(part: Path, top: Path) -> Path | None:
    root = (annotations_of(part) or part).parent
    near = (part, root, root.parent) if part.suffix.lower() == ".xml" else (part, root)
    files = (folder / name for folder in near for name in names_in(folder, (".txt",)))
    return next((file for file in files if file.name.lower() in _CLASS_FILES), None)


def _image_sets(part: Path, top: Path) -> tuple[list[Path], Path]:
    """The ImageSets lists for a folder of XML files, and the Annotations folder they refer to."""
    for folder in (part, *part.parents):
        if folder.name.lower() == "annotations" and folder != top and folder.is_relative_to(top):
            if not (sets := child(folder.parent, "imagesets")):
                break
            for inner in (child(sets, "main"), sets, child(sets, "segmentation")):
                files = [inner / name for name in names_in(inner, (".txt",))] if inner else []
                ends = tuple(f"_{file.stem}" for file in files)
                files = [
                    file
                    for file in files
                    if not (_OF_ONE_CLASS.fullmatch(file.stem) or file.stem.endswith(ends))
                    and head_lines(file)
                ]
                if files:
                    return files, folder
    return [], part


def _has_unlisted(annotations: Path, lists: Sequence[Path]) -> bool:
    listed = {stem for file in splits.without_trainval(lists) for stem in listed_stems(file)}
    return any(name[:-4] not in listed for name in names_in(annotations, (".xml",)))
