"""Find a YOLO data set's splits and class names: by its settings, or else by its folders."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from steadydet.core.errors import InputError, listing
from steadydet.formats import yolo_settings
from steadydet.formats.format import Match
from steadydet.formats.pairing import entries, image_folders, names_in, relocations
from steadydet.formats.readers.yolo import labels as yolo
from steadydet.formats.sources import LabelSet, Splits
from steadydet.formats.split_names import UNNAMED, less_split, split_of
from steadydet.formats.splits import by_path
from steadydet.formats.survey import Folder, is_for_tools, survey

_CLASS_FILE = re.compile(r"(_|predefined_)?classes\.txt|.*\.(labels|names|ya?ml|data)", re.I)
_INNER_FOLDER = re.compile(r"labels|images|obj(_\*_data)?|\*\d*")
_FOLDERS_UP = 3


def has_configs(folders: Sequence[Folder]) -> bool:
    """Whether settings lie in the top folder, or in one directly inside it."""
    return any(
        _configs(folder.files)
        for folder in folders
        if folders[0].path in (folder.path, folder.path.parent)
    )


def from_configs(
    given: Path, folders: Sequence[Folder], is_labels: Callable[[Path], object]
) -> Splits:
    """The splits in the settings file at the top, or else in the only inner folder with labels."""
    top = folders[0].path
    inner = [folder for folder in folders if folder.path.parent == top]
    if len(inner) > 1 and any(_configs(folder.files) for folder in inner):
        labelled = [folder.path for folder in folders if any(map(is_labels, folder.files))]
        inner = [
            folder
            for folder in inner
            if len(_configs(folder.files)) == 1
            and all(path.is_relative_to(folder.path) for path in labelled)
        ]
    for folder in [folders[0], *inner * (len(inner) == 1)]:
        for file in _configs(folder.files):
            try:
                return from_config(given / file.relative_to(top), folders)
            except _NoLabelsError:  # The settings may be a leftover beside another format's labels.
                continue
    return {}


class _NoLabelsError(InputError):
    pass


def from_config(given: Path, folders: Sequence[Folder]) -> Splits:
    file = Path(os.path.abspath(given))
    config = yolo_settings.read_config(file)
    nearby: dict[str, list[Path]] = {}
    for folder in _label_folders(folders, list(filter(yolo.holds_rows, _texts(folders)))):
        nearby.setdefault(split_of(os.path.relpath(folder, file.parent)), []).append(folder)
    splits, notes = {}, []
    for split, paths in config.splits.items():
        found = [_parts(written, config.bases) for written in paths]
        if all(found):
            splits[split] = [part for parts in found for part in parts]
        elif any(found):
            lost = paths[[bool(parts) for parts in found].index(False)]
            raise InputError(f"{given}: {lost}, a part of {split}, is not there. Correct the path.")
        elif split in nearby:
            splits[split] = nearby[split]
            notes.append(f"{split} is not at {listing(paths)}, so {listing(nearby[split])} is used")
        else:
            notes.append(f"there is no {split} split at {listing(paths)}")
    if splits and config.other_lists:
        notes.append(f"lists of no known split are passed over ({listing(config.other_lists)})")
    splits = splits or nearby
    if not nearby and not any(map(_has_labels, (p for parts in splits.values() for p in parts))):
        raise _NoLabelsError(
            f"{given} leads to no YOLO label files. Correct its path, train and val, or name the "
            "data set's folder. A training config goes first, without --data."
        )
    return {
        split: [
            LabelSet(
                "yolo",
                f"{given} ({split})" if split != UNNAMED else str(given),
                next(iter(config.bases)),
                tuple(dict.fromkeys(parts)),
                class_file=file if config.names else class_file(parts[0], file.parent),
                keypoints=config.keypoints,
                notes=tuple(notes),
            )
        ]
        for split, parts in splits.items()
    }


def _label_folders(folders: Sequence[Folder], labels: Sequence[Path]) -> list[Path]:
    """The folders of these label files, and the label folders whose files are all empty."""
    filled = {file.parent for file in labels}
    return [
        folder.path
        for folder in folders
        if folder.path in filled or (filled and not folder.images and _mirrors_images(folder))
    ]


def find_splits(match: Match) -> Splits:
    """By folder names, or else by Darknet's train.txt and valid.txt, which split one folder."""
    found = by_path(match, _label_folders(match.folders, match.files))
    lists = [file for file in _texts(match.folders[:1]) if split_of(file.stem) != UNNAMED]
    if list(found) != [UNNAMED] or not (lists := list(filter(yolo.is_image_list, lists))):
        return found
    listed: Splits = {}
    for file in lists:
        source = replace(found[UNNAMED][0], name=str(match.given / file.name), parts=(file,))
        listed.setdefault(split_of(file.stem), []).append(source)
    return listed


def class_file(part: Path, top: Path) -> Path | None:
    """The nearest list of classes. Settings come first, since a classes.txt is often stale."""
    start = part if part.is_dir() else part.parent
    folders = [start, *start.parents[:_FOLDERS_UP]]
    for folder in folders:
        names = sorted(entry.name for entry in entries(folder) if _CLASS_FILE.fullmatch(entry.name))
        files = [folder / name for name in names]
        texts = [file for file in files if file.suffix.lower() in (".txt", ".labels")]
        texts.sort(key=lambda file: len(file.name))
        lists = [file for file in files if file.suffix.lower() == ".names"]
        found = [*_configs(files), *texts, *lists * (len(lists) == 1)]
        if file := next(filter(None, found), None):
            return file
        # A list above the data set's folder may belong to another data set.
        if top not in folder.parents and not _INNER_FOLDER.fullmatch(less_split(folder.name)):
            break
    return None


def _configs(files: Sequence[Path]) -> list[Path]:
    found = [f for f in files if f.suffix.lower() in yolo_settings.SUFFIXES]
    usual = ("data", "dataset", "obj")
    return sorted(filter(yolo_settings.is_config, found), key=lambda f: f.stem.lower() not in usual)


def _texts(folders: Sequence[Folder]) -> Iterator[Path]:
    return (file for folder in folders for file in folder.files if file.suffix.lower() == ".txt")


def _mirrors_images(folder: Folder) -> bool:
    is_labels = "labels" in map(str.lower, folder.path.parts[-2:])
    mirrors = image_folders(folder.path) if is_labels else []
    return any(mirror.is_dir() for mirror in mirrors) and any(
        file.stat().st_size == 0 for file in _texts([folder]) if file.is_file()
    )


def _parts(written: str, bases: Sequence[Path]) -> list[Path]:
    """What a split's path in the settings leads to: a list of images, or label folders."""
    is_here = not written.strip("./\\")
    for path in relocations(written, bases):
        if path in bases and not is_here:
            continue
        if os.path.isfile(path):
            return [path]
        parts: list[Path] = []
        for top in filter(os.path.isdir, dict.fromkeys([path, yolo.labels_of(path)])):
            for folder in survey(top, lambda inner: not (is_here and is_for_tools(inner))):
                if folder.images:
                    parts.append(yolo.labels_of(folder.path))
                elif any(map(yolo.holds_rows, _texts([folder]))):
                    parts.append(folder.path)
        if parts:
            return parts
    return []


def _has_labels(part: Path) -> bool:
    return part.is_file() or bool(names_in(part, (".txt",)))
