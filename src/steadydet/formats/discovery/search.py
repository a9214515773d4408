"""Find the splits of a data set in a format other than COCO and TFRecord."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from steadydet.core.errors import InputError
from steadydet.formats import splits
from steadydet.formats.format import Format, Match
from steadydet.formats.parsing.text import head_lines
from steadydet.formats.parsing.xml_stream import root_tag
from steadydet.formats.readers.voc.labels import annotations_of
from steadydet.formats.readers.yolo import settings as yolo_settings
from steadydet.formats.readers.yolo.labels import is_image_list, labels_of
from steadydet.formats.readers.yolo.splits import from_config, from_configs
from steadydet.formats.sources import Splits
from steadydet.formats.split_names import UNNAMED, less_split, split_of
from steadydet.formats.survey import Folder, survey
from steadydet.formats.table import CSV, FORMATS, VOC, YOLO, recognise


def in_folder(given: Path) -> Splits:
    top = Path(os.path.abspath(given))
    folders = list(survey(top))
    if configured := from_configs(given, folders, recognise):
        return configured
    found = _search(given, folders)
    if not found and (labels := labels_of(top)) != top:
        return _search(given, list(survey(labels)))
    return _with_siblings(found, top)


def in_files(files: Sequence[Path], name: str) -> Splits:
    """The splits of files that were named one by one, or by a pattern."""
    paths = [Path(os.path.abspath(file)) for file in files]
    if len(paths) == 1 and paths[0].suffix.lower() in yolo_settings.SUFFIXES:
        return from_config(files[0], list(survey(paths[0].parent)))
    formats = {path: _named_format(path, alone=len(paths) == 1) for path in paths}
    if not (chosen := _preferred(formats)):
        return {}
    # An empty YOLO file is an image with no objects, and an empty XML file is a fault to show.
    suffixes = {path.suffix.lower() for path in paths if formats[path] is chosen}
    parts = [
        path
        for path in paths
        if formats[path] is chosen
        or (chosen.file_per_image and path.suffix.lower() in suffixes and not head_lines(path))
    ]
    root = Path(os.path.commonpath([part.parent for part in parts]))
    match = Match(chosen, root, root, parts)
    if len(parts) > 1 and not chosen.file_per_image:
        return splits.by_path(match)
    source = splits.label_set(match, name, parts)
    return _with_siblings(splits.by_subset(match, UNNAMED, source), parts[0])


def _preferred(formats: dict[Path, Format | None]) -> Format | None:
    return next((row for row in FORMATS.values() if row in formats.values()), None)


def _named_format(file: Path, *, alone: bool) -> Format | None:
    """A file that is named `alone` is read even if it looks wrong, so that its fault is shown."""
    suffix = file.suffix.lower()
    if suffix == ".txt" and annotations_of(file):
        return VOC
    if (recognised := recognise(file)) or not alone:
        return recognised
    if suffix == ".xml":
        if tag := root_tag(file):
            raise InputError(
                f"{file} starts with <{tag}>, where Pascal VOC has <annotation> and CVAT has "
                "<annotations>. Export the labels in one of those."
            )
        return VOC
    if suffix == ".txt" and CSV.recognises(file):
        return CSV
    if suffix == ".txt" and (is_image_list(file) or not head_lines(file)):
        return YOLO
    if suffix == ".txt" and not head_lines(file)[0].startswith(("{", "[")):
        raise InputError(
            f"{file} is not YOLO or WIDER FACE labels, nor a list of images. "
            "Name the data set's folder instead."
        )
    claimants = [row for row in FORMATS.values() if suffix in row.suffixes]
    return claimants[-1] if claimants and suffix not in (".json", ".txt") else None


def _search(given: Path, folders: Sequence[Folder]) -> Splits:
    formats = {file: recognise(file) for folder in folders for file in folder.files}
    if not (chosen := _preferred(formats)):
        return {}
    files = [file for file in formats if formats[file] is chosen]
    match = Match(chosen, given, folders[0].path, files, folders)
    return (chosen.find_splits or splits.by_path)(match)


def _is_like(pattern: str, name: str) -> bool:
    return less_split(name) == pattern


def _with_siblings(found: Splits, path: Path) -> Splits:
    """Gives a split that was named alone its peers, so that its class ids agree with theirs."""
    if list(found) != [UNNAMED] or len(found[UNNAMED]) > 1 or found[UNNAMED][0].format == YOLO.name:
        return found
    (source,) = found[UNNAMED]
    if annotations := annotations_of(path):
        return {UNNAMED: [replace(source, peers=(replace(source, parts=(annotations,)),))]}
    for named in (path, path.parent):
        if split_of(named.name) != UNNAMED:
            pattern = less_split(named.name)
            top, *inner = survey(named.parent, partial(_is_like, pattern), 2)
            files = [file for file in top.files if _is_like(pattern, file.name)]
            try:
                siblings = _search(named.parent, [top._replace(files=files), *inner])
            except InputError:  # A sibling's fault is shown when that split is read.
                break
            for sources in siblings.values():
                if source in sources:
                    return {UNNAMED: [replace(source, peers=sources[sources.index(source)].peers)]}
    return found
