"""What the folders under a data set hold, and the format of one file."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from steadydet.formats.pairing import IMAGE_SUFFIXES, entries, suffix_of
from steadydet.formats.parsing.text import head, head_lines
from steadydet.formats.parsing.xml_stream import root_tag
from steadydet.formats.readers import csv_boxes, via, voc, widerface, yolo
from steadydet.formats.readers.coco import looks_like_coco
from steadydet.formats.readers.label_studio import looks_like_label_studio
from steadydet.formats.readers.labelme import looks_like_labelme

_DEPTH = 4
_SAMPLED = 24  # Of a folder's files of one kind. A folder of one file an image is told by these.
_SUFFIXES = (".xml", ".json", ".txt", ".csv", ".tsv", ".yaml", ".yml", ".data", ".names")
_TOOLS = re.compile(r"node_modules|site-packages|__pycache__|venv|runs")  # `runs` has predictions.


class Folder(NamedTuple):
    path: Path
    files: list[Path]  # A sample, where there are many.
    has_images: bool


def survey(top: Path, enter: Callable[[str], bool] = bool, depth: int = _DEPTH) -> Iterator[Folder]:
    """The folder and those under it, in order. `enter` picks among those just inside it."""
    names: dict[str, list[str]] = {suffix: [] for suffix in _SUFFIXES}
    inner, has_images = [], False
    for entry in entries(top):
        suffix = suffix_of(entry.name)
        if suffix in IMAGE_SUFFIXES and not entry.is_dir(follow_symlinks=False):
            has_images = True
        elif suffix in names and not entry.is_dir(follow_symlinks=False):
            names[suffix].append(entry.name)
            if len(names[suffix]) > 4 * _SAMPLED:
                names[suffix] = _sample(names[suffix])
        elif depth and enter(entry.name) and os.path.isdir(entry):
            inner.append(entry.name)
    files = sorted(top / name for kind in names.values() for name in _sample(kind))
    yield Folder(top, files, has_images)
    for name in sorted(inner):
        if not _TOOLS.fullmatch(name):
            yield from survey(top / name, depth=depth - 1)


def _sample(names: list[str]) -> list[str]:
    """Names with no digits first, such as classes.txt among a million numbered label files."""
    return sorted(names, key=lambda name: (any(map(str.isdigit, name)), name))[: 2 * _SAMPLED]


def format_of(file: Path) -> str | None:
    """By its content. None also for COCO and TFRecord, and for YOLO's lists and settings."""
    suffix = file.suffix.lower()
    if suffix == ".xml":
        return {"annotation": "voc", "annotations": "cvat"}.get(root_tag(file))
    if suffix == ".json" and not looks_like_coco(file):
        start = head(file, 1 << 18)
        if via.looks_like_via(start):
            return "via"
        if looks_like_label_studio(start):
            return "labelstudio"
        return "labelme" if looks_like_labelme(start) else None
    if suffix == ".txt":
        if any(map(voc.is_pair, head_lines(file)[:3])):
            return "voc"
        if widerface.holds_faces(file):
            return "widerface"
        if yolo.holds_rows(file):
            return "yolo"
    if suffix in (".csv", ".tsv"):
        return "via" if via.csv_header(file) else "csv" if csv_boxes.holds_boxes(file) else None
    return None
