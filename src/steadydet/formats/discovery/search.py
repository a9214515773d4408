"""Find the splits of a data set in a format other than COCO and TFRecord."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from steadydet.core.errors import InputError, listing
from steadydet.formats import splits, yolo_settings
from steadydet.formats.format import Format, Match
from steadydet.formats.parsing.text import head_lines
from steadydet.formats.parsing.xml_stream import root_tag
from steadydet.formats.readers.voc.labels import annotations_of
from steadydet.formats.readers.yolo.labels import is_image_list, labels_of
from steadydet.formats.readers.yolo.splits import from_config, from_configs, has_configs
from steadydet.formats.sources import Splits
from steadydet.formats.split_names import UNNAMED, less_split, split_of
from steadydet.formats.survey import Folder, survey
from steadydet.formats.table import CSV, FORMATS, VOC, YOLO, recognise


def in_folder(
    given: Path, folders: Sequence[Folder], wanted: Format | None
) -> dict[Format, Callable[[], Splits]]:
    """A search for each format that has files here. YOLO comes first if it has its settings."""
    top, matches = folders[0].path, _matches(given, folders, wanted)
    if not matches and (labels := labels_of(top)) != top:
        return {
            row: partial(_splits, match)
            for row, match in _matches(given, list(survey(labels)), wanted).items()
        }
    searches: dict[Format, Callable[[], Splits]] = {
        row: partial(_splits_with_siblings, match, top) for row, match in matches.items()
    }
    if not has_configs(folders):
        return searches
    by_folders = searches.pop(YOLO, dict)
    return {YOLO: lambda: from_configs(given, folders, recognise) or by_folders(), **searches}


def in_files(files: Sequence[Path], name: str, wanted: Format | None) -> Splits:
    """The splits of files that were named one by one, or by a pattern."""
    paths = [Path(os.path.abspath(file)) for file in files]
    if len(paths) == 1 and paths[0].suffix.lower() in yolo_settings.SUFFIXES:
        return from_config(files[0], list(survey(paths[0].parent)))
    formats = {path: _named_format(path, wanted, alone=len(paths) == 1) for path in paths}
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
    others = [path.name for path in paths if formats[path] not in (None, chosen)]
    root = Path(os.path.commonpath([part.parent for part in parts]))
    match = Match(chosen, root, root, parts)
    if len(parts) > 1 and not chosen.file_per_image:
        return splits.by_path(match)
    groups: dict[str, list[Path]] = {}
    for part in parts:
        groups.setdefault(split_of(part.parent.relative_to(root)), []).append(part)
    if len(groups) > 1 and UNNAMED not in groups:
        return splits.with_peers(splits.label_sets(match, groups))
    notes = (f"labels of other formats are passed over ({listing(others)})",) * bool(others)
    source = replace(splits.label_set(match, name, parts), notes=notes)
    return _with_siblings(splits.by_subset(match, UNNAMED, source), parts[0])


def _preferred(formats: dict[Path, Format | None]) -> Format | None:
    """The format of most files. The table's order breaks a tie."""
    counts = Counter(formats.values())
    return max(
        (row for row in FORMATS.values() if counts[row]), key=counts.__getitem__, default=None
    )


def _named_format(file: Path, wanted: Format | None, *, alone: bool) -> Format | None:
    """A file that is named `alone` is read even if it looks wrong, so that its fault is shown."""
    suffix = file.suffix.lower()
    if wanted:
        return wanted if wanted.reader and (alone or recognise(file, wanted)) else None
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
            f"{file} is not labels in a known format, nor a list of images. "
            "Name the data set's folder instead."
        )
    claimants = [row for row in FORMATS.values() if suffix in row.suffixes]
    return claimants[-1] if claimants and suffix not in (".json", ".txt") else None


def _matches(given: Path, folders: Sequence[Folder], wanted: Format | None) -> dict[Format, Match]:
    files: dict[Format | None, list[Path]] = {}
    for file in (file for folder in folders for file in folder.files):
        files.setdefault((wanted and recognise(file, wanted)) or recognise(file), []).append(file)
    rows = (row for row in FORMATS.values() if row in files)
    return {row: Match(row, given, folders[0].path, files[row], folders) for row in rows}


def _splits(match: Match) -> Splits:
    return (match.format.find_splits or splits.by_path)(match)


def _splits_with_siblings(match: Match, top: Path) -> Splits:
    return _with_siblings(_splits(match), top)


def _is_in_another_split(pattern: str, inner: Path) -> bool:
    """Whether a folder is, or lies directly in, one whose name differs only in its split."""
    return less_split(inner.parts[0]) == pattern and len(inner.parts) <= 2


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
            top, *inner = survey(named.parent, partial(_is_in_another_split, pattern))
            files, row = (
                [file for file in top.files if less_split(file.name) == pattern],
                FORMATS[source.format],
            )
            try:
                match = _matches(named.parent, [top._replace(files=files), *inner], row).get(row)
                siblings = _splits(match) if match else {}
            except InputError:  # A sibling's fault is shown when that split is read.
                break
            for sources in siblings.values():
                if source in sources:
                    return {UNNAMED: [replace(source, peers=sources[sources.index(source)].peers)]}
    return found
