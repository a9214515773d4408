"""Find the splits of a data set in a format other than COCO and TFRecord."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from steadydet.core.errors import InputError
from steadydet.formats.discovery import yolo_splits
from steadydet.formats.discovery.shards import listing
from steadydet.formats.discovery.survey import Folder, format_of, survey
from steadydet.formats.pairing import child, names_in
from steadydet.formats.parsing.text import head_lines
from steadydet.formats.parsing.xml_stream import root_tag
from steadydet.formats.readers import csv_boxes, cvat, voc, yolo, yolo_config
from steadydet.formats.sources import LabelSet
from steadydet.formats.split_names import UNNAMED, less_split, split_of

UNLISTED = "unlisted"
Splits = dict[str, list[LabelSet]]  # Several for one split are rivals.
# Where a folder has several, a tool's own format comes before what scripts derive from it.
_FORMATS = ("cvat", "voc", "labelme", "via", "labelstudio", "widerface", "yolo", "csv")
_FILE_AN_IMAGE = ("voc", "labelme", "yolo")
_VOC_CLASS_FILES = ("labelmap.txt", "label_list.txt")
_OF_ONE_CLASS = re.compile(r".+_(train|val|trainval|test)", re.I)  # As VOC's aeroplane_val.txt.


def in_folder(given: Path) -> Splits:
    top = Path(os.path.abspath(given))
    folders = list(survey(top))
    if configured := yolo_splits.from_configs(given, folders):
        return configured
    found = _search(given, folders)
    if not found and (labels := yolo.labels_of(top)) != top:
        return _search(given, list(survey(labels)))
    return _with_relatives(found, top)


def in_files(files: Sequence[Path], name: str) -> Splits:
    """Files that were named one by one, or by a pattern."""
    paths = [Path(os.path.abspath(file)) for file in files]
    first = paths[0]
    if len(paths) == 1 and first.suffix.lower() in yolo_config.SUFFIXES:
        return yolo_splits.from_config(files[0], list(survey(first.parent)))
    kinds = [(path, _named_format(path, alone=len(paths) == 1)) for path in paths]
    kind = next((kind for kind in _FORMATS if any(kind == own for _, own in kinds)), None)
    if kind is None:
        return {}
    # An empty YOLO file is an image with no objects, and a broken XML file should be shown.
    suffixes = {path.suffix.lower() for path, own in kinds if own == kind}
    parts = [
        path
        for path, own in kinds
        if own == kind
        or (kind in _FILE_AN_IMAGE and path.suffix.lower() in suffixes and not head_lines(path))
    ]
    root = Path(os.path.commonpath([part.parent for part in parts]))
    if len(parts) > 1 and kind not in _FILE_AN_IMAGE:
        return _sets(kind, root, root, parts)
    source = _with_classes(LabelSet(kind, name, root, tuple(parts)))
    return _with_relatives(_by_subset(UNNAMED, source), parts[0])


def _named_format(file: Path, *, alone: bool) -> str | None:
    """A file that the user names is read even if it looks wrong, so that the fault is shown."""
    suffix = file.suffix.lower()
    if suffix == ".txt" and voc.annotations_of(file):
        return "voc"
    if (kind := format_of(file)) or not alone:
        return kind
    if suffix == ".xml":
        if tag := root_tag(file):
            raise InputError(
                f"{file} starts with <{tag}>, where Pascal VOC has <annotation> and CVAT has "
                "<annotations>. Export the labels in one of those."
            )
        return "voc"
    if suffix == ".txt" and csv_boxes.holds_boxes(file):
        return "csv"
    if suffix == ".txt" and (yolo.is_image_list(file) or not head_lines(file)):
        return "yolo"
    if suffix == ".txt" and not head_lines(file)[0].startswith(("{", "[")):
        raise InputError(
            f"{file} is not YOLO or WIDER FACE labels, nor a list of images. "
            "Name the data set's folder instead."
        )
    return "csv" if suffix in (".csv", ".tsv") else None


def _search(given: Path, folders: Sequence[Folder]) -> Splits:
    kinds = {file: format_of(file) for folder in folders for file in folder.files}
    for kind in _FORMATS:
        if files := [file for file, own in kinds.items() if own == kind]:
            parts = files
            if kind == "yolo":
                parts = yolo_splits.label_folders(folders, files)
            elif kind in _FILE_AN_IMAGE:
                lists = [file for file in files if file.suffix.lower() == ".txt"]
                parts = lists or list(dict.fromkeys(file.parent for file in files))
            found = _sets(kind, given, folders[0].path, parts)
            return yolo_splits.with_lists(found, given, folders[0]) if kind == "yolo" else found
    return {}


def _sets(kind: str, given: Path, top: Path, parts: Sequence[Path]) -> Splits:
    groups: dict[str, list[Path]] = {}
    unlisted: dict[Path, list[Path]] = {}
    for part in parts:
        lists, annotations = _image_sets(part, top) if kind == "voc" else ([], part)
        for file in _less_trainval(lists) or [part]:
            group = groups.setdefault(split_of(file.stem if lists else file.relative_to(top)), [])
            group += [file] * (file not in group)
        if lists and _has_unlisted(annotations, lists):
            unlisted[annotations] = lists

    def shown(paths: Iterable[Path]) -> str:
        return listing([given / path.relative_to(top) for path in paths])

    notes = []
    if "train" in groups and UNNAMED in groups:  # Tutorials keep the whole beside its splits.
        notes.append(f"labels that name no split are passed over ({shown(groups.pop(UNNAMED))})")
    if unlisted:
        notes.append(f"some XML files in {shown(unlisted)} are in no list of ImageSets")
    found: Splits = {}
    for split, members in groups.items():
        members = _less_trainval(members)
        # Folders of one split are joined. Whole files are not: their images' names could clash.
        for own in [members] if kind in _FILE_AN_IMAGE else [[member] for member in members]:
            source = _with_classes(LabelSet(kind, shown(own), top, tuple(own), notes=tuple(notes)))
            for name, sources in _by_subset(split, source).items():
                found.setdefault(name, []).extend(sources)
    if unlisted:
        lists = [file for files in unlisted.values() for file in files]
        rest = LabelSet(kind, f"the rest of {shown(unlisted)}", top, tuple(unlisted))
        found[UNLISTED] = [_with_classes(replace(rest, without=tuple(lists)))]
    everything = tuple(source for sources in found.values() for source in sources)
    return {
        split: [replace(own, peers=tuple(s for s in everything if s != own)) for own in sources]
        for split, sources in found.items()
    }


def _image_sets(part: Path, top: Path) -> tuple[list[Path], Path]:
    """The lists that split a folder of VOC files, and the folder that their names start from."""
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


def _less_trainval(files: Sequence[Path]) -> list[Path]:
    """trainval.txt is the training split only where there is no train.txt beside it."""
    trains = {file.parent for file in files if file.stem.lower() == "train"}
    return [f for f in files if f.stem.lower() != "trainval" or f.parent not in trains]


def _has_unlisted(annotations: Path, lists: Sequence[Path]) -> bool:
    listed = {stem for file in _less_trainval(lists) for stem in voc.listed_stems(file)}
    return any(name[:-4] not in listed for name in names_in(annotations, (".xml",)))


def _by_subset(split: str, source: LabelSet) -> Splits:
    """A CVAT project keeps all its splits in one file."""
    is_project = source.format == "cvat" and len(source.parts) == 1
    groups: dict[str, list[str]] = {}
    for subset in cvat.subsets_of(source.parts[0]) if is_project else ():
        groups.setdefault(split_of(subset), []).append(subset)
    if not groups:
        return {split: [source]}
    return {
        name: [replace(source, name=f"{source} ({listing(subsets)})", subsets=tuple(subsets))]
        for name, subsets in groups.items()
    }


def _with_classes(source: LabelSet) -> LabelSet:
    file = _class_file(source.format, source.parts[0], source.root)
    return replace(source, class_file=file, keypoints=yolo_splits.has_keypoints(file))


def _class_file(kind: str, part: Path, top: Path) -> Path | None:
    if kind == "yolo":
        return yolo_splits.class_file_near(part, top)
    if kind != "voc":
        return None
    root = (voc.annotations_of(part) or part).parent
    near = (part, root, root.parent) if part.suffix.lower() == ".xml" else (part, root)
    files = (folder / name for folder in near for name in names_in(folder, (".txt",)))
    return next((file for file in files if file.name.lower() in _VOC_CLASS_FILES), None)


def _is_like(pattern: str, name: str) -> bool:
    return less_split(name) == pattern


def _with_relatives(found: Splits, path: Path) -> Splits:
    """One split, named by itself, still numbers its classes together with the others beside it."""
    if list(found) != [UNNAMED] or len(found[UNNAMED]) > 1 or found[UNNAMED][0].format == "yolo":
        return found
    (source,) = found[UNNAMED]
    if annotations := voc.annotations_of(path):
        return {UNNAMED: [replace(source, peers=(replace(source, parts=(annotations,)),))]}
    for own in (path, path.parent):
        if split_of(own.name) != UNNAMED:
            pattern = less_split(own.name)
            top, *inner = survey(own.parent, partial(_is_like, pattern), 2)
            files = [file for file in top.files if _is_like(pattern, file.name)]
            try:
                family = _search(own.parent, [top._replace(files=files), *inner])
            except InputError:  # A fault of theirs is shown when they are read.
                break
            for sources in family.values():
                if source in sources:
                    return {UNNAMED: [replace(source, peers=sources[sources.index(source)].peers)]}
    return found
