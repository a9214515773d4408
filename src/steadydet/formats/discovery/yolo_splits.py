"""Find a YOLO data set's splits and class names: by its settings, or else by its folders."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from steadydet.core.errors import InputError
from steadydet.formats.discovery.shards import listing
from steadydet.formats.discovery.survey import Folder, format_of, survey
from steadydet.formats.pairing import entries, image_folders, names_in, relocations
from steadydet.formats.readers import yolo, yolo_config
from steadydet.formats.sources import LabelSet
from steadydet.formats.split_names import UNNAMED, less_split, split_of

_CLASS_FILE = re.compile(r"(_|predefined_)?classes\.txt|.*\.(labels|names|ya?ml|data)", re.I)
_INNER_FOLDER = re.compile(r"labels|images|obj(_\*_data)?|\*\d*")
_FOLDERS_UP = 3


def from_configs(given: Path, folders: Sequence[Folder]) -> dict[str, list[LabelSet]]:
    """By the settings at the top of a folder, or else in the one inner folder with labels."""
    top = folders[0].path
    inner = [folder for folder in folders if folder.path.parent == top]
    if len(inner) > 1 and any(_configs(folder.files) for folder in inner):
        labelled = [own.path for own in folders if any(map(format_of, own.files))]
        inner = [own for own in inner if all(at.is_relative_to(own.path) for at in labelled)]
        inner = [own for own in inner if len(_configs(own.files)) == 1]
    for folder in [folders[0], *inner * (len(inner) == 1)]:
        for file in _configs(folder.files):
            try:
                found = from_config(given / file.relative_to(top), folders)
            except _NoLabelsError:  # It may have been left beside labels of another format.
                continue
            return found
    return {}


class _NoLabelsError(InputError):
    pass


def from_config(given: Path, folders: Sequence[Folder]) -> dict[str, list[LabelSet]]:
    file = Path(os.path.abspath(given))
    config = yolo_config.read_config(file)
    nearby: dict[str, list[Path]] = {}
    for folder in label_folders(folders, list(filter(yolo.holds_rows, _texts(folders)))):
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
    if "train" in config.splits and "train" not in splits and UNNAMED not in splits:
        notes.append("for lack of a train split, training would use another")
    return {
        split: [
            LabelSet(
                "yolo",
                f"{given} ({split})" if split != UNNAMED else str(given),
                next(iter(config.bases)),
                tuple(dict.fromkeys(parts)),
                class_file=file if config.names else class_file_near(parts[0], file.parent),
                keypoints=config.keypoints,
                notes=tuple(notes),
            )
        ]
        for split, parts in splits.items()
    }


def label_folders(folders: Sequence[Folder], labels: Sequence[Path]) -> list[Path]:
    """The folders of these label files, and those beside them that hold only empty ones."""
    filled = {file.parent for file in labels}
    return [
        folder.path
        for folder in folders
        if folder.path in filled or (filled and not folder.has_images and _mirrors_images(folder))
    ]


def with_lists(
    found: dict[str, list[LabelSet]], given: Path, top: Folder
) -> dict[str, list[LabelSet]]:
    """Darknet's train.txt and valid.txt split one folder of images."""
    lists = [file for file in _texts([top]) if split_of(file.stem) != UNNAMED]
    if list(found) != [UNNAMED] or not (lists := list(filter(yolo.is_image_list, lists))):
        return found
    listed: dict[str, list[LabelSet]] = {}
    for file in lists:
        source = replace(found[UNNAMED][0], name=str(given / file.name), parts=(file,))
        listed.setdefault(split_of(file.stem), []).append(source)
    return listed


def class_file_near(part: Path, top: Path) -> Path | None:
    """Settings come first, since a stray classes.txt is often an older one."""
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
        # Above the data set lie other data sets' lists.
        if top not in folder.parents and not _INNER_FOLDER.fullmatch(less_split(folder.name)):
            break
    return None


def has_keypoints(class_file: Path | None) -> bool:
    """Whether these are the settings of a pose data set. A fault is shown when classes are read."""
    with suppress(InputError):
        if class_file and class_file.suffix.lower() in yolo_config.SUFFIXES:
            return yolo_config.read_config(class_file).keypoints
    return False


def _configs(files: Sequence[Path]) -> list[Path]:
    found = [f for f in files if f.suffix.lower() in yolo_config.SUFFIXES]
    usual = ("data", "dataset", "obj")
    return sorted(filter(yolo_config.is_config, found), key=lambda f: f.stem.lower() not in usual)


def _texts(folders: Sequence[Folder]) -> Iterator[Path]:
    return (file for folder in folders for file in folder.files if file.suffix.lower() == ".txt")


def _mirrors_images(folder: Folder) -> bool:
    is_labels = "labels" in map(str.lower, folder.path.parts[-2:])
    mirrors = image_folders(folder.path) if is_labels else []
    return any(mirror.is_dir() for mirror in mirrors) and any(
        file.stat().st_size == 0 for file in _texts([folder]) if file.is_file()
    )


def _parts(written: str, bases: Sequence[Path]) -> list[Path]:
    """A list of images, or else the label folders of a folder of images."""
    is_here = not written.strip("./\\")
    for path in relocations(written, bases):
        if path in bases and not is_here:
            continue
        if os.path.isfile(path):
            return [path]
        parts: list[Path] = []
        for top in filter(os.path.isdir, dict.fromkeys([path, yolo.labels_of(path)])):
            for folder in survey(top):
                if folder.has_images:
                    parts.append(yolo.labels_of(folder.path))
                elif any(map(yolo.holds_rows, _texts([folder]))):
                    parts.append(folder.path)
        if parts:
            return parts
    return []


def _has_labels(part: Path) -> bool:
    return part.is_file() or bool(names_in(part, (".txt",)))
