"""Find out from a few of a split's files whether it holds poses, and whose class lists differ."""

import os
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from steadydet.core.errors import InputError
from steadydet.core.geometry.instances import Floats
from steadydet.core.problems import Problems
from steadydet.formats import yolo_settings
from steadydet.formats.class_lists import read_class_list
from steadydet.formats.pairing import Finder
from steadydet.formats.parsing.text import filled_lines, head
from steadydet.formats.readers.yolo import labels
from steadydet.formats.readers.yolo.splits import class_file
from steadydet.formats.sheets import Reading
from steadydet.formats.sources import LabelSet

_FILES_SAMPLED, _ROWS_SAMPLED = 64, 8
_SLACK = 0.02  # How far a keypoint may lie outside its box, as a share of the image.


def inspected(source: LabelSet) -> LabelSet:
    with suppress(InputError, ValueError):  # A fault is shown when the labels are read.
        source = _with_part_lists(source)
    with suppress(InputError, ValueError):
        source = replace(source, keypoints=source.keypoints or _holds_poses(source))
    return source


def _with_part_lists(source: LabelSet) -> LabelSet:
    """labelImg writes a classes.txt into each folder, in the order that classes were first used."""
    found = {part: class_file(part, source.root) for part in source.parts if part.is_dir()}
    lists = {part: file for part, file in found.items() if file}
    if not source.class_file or set(lists.values()) <= {source.class_file}:
        return source
    names = {file: _names(file) for file in {source.class_file, *lists.values()}}
    stated = names[source.class_file]
    if all(listed == stated[: len(listed)] for listed in names.values()):
        return source
    if source.class_file.suffix.lower() not in yolo_settings.SUFFIXES:
        return replace(source, part_lists=tuple(lists.items()))
    other = next(file for file, listed in names.items() if listed != stated[: len(listed)])
    note = (
        f"its classes come from {source.class_file.name}, and "
        f"{os.path.relpath(other, source.root)} lists others"
    )
    return replace(source, notes=(*source.notes, note))


def _names(file: Path) -> list[str]:
    return [item.shown for item in read_class_list(file).items]


def _holds_poses(source: LabelSet) -> bool:
    """A pose row is a box and then points, as many in every row. A polygon's row is only points."""
    items = labels.READER.items(Reading(source, Finder(), Problems()))
    rows: list[list[float]] = []
    for file in islice((item.label for item in items if item.label), _FILES_SAMPLED):
        lines = (line for _, line in filled_lines(file) if not line.startswith("#"))
        rows += (labels.numbers(line)[1:] for line in islice(lines, _ROWS_SAMPLED))
        if any(len(row) != len(rows[0]) or len(row) < 6 for row in rows):
            return False
    if not rows:
        return False
    values = np.array(rows)
    is_stated = bool(source.class_file and "flip_idx" in head(source.class_file, 1 << 16))
    for width in (3, 2):  # A point may have a visibility.
        if (values.shape[1] - 4) % width == 0:
            points = values[:, 4:].reshape(len(values), -1, width)
            has_flags = width == 3 and bool(np.isin(points[..., 2], (0, 1, 2)).all())
            with np.errstate(all="ignore"):
                if _are_keypoints(values[:, :4], points[..., :2], is_stated or has_flags):
                    return True
    return False


def _are_keypoints(boxes: Floats, points: Floats, is_likely: bool) -> bool:
    centres, sides = boxes[:, None, :2], boxes[:, None, 2:]
    is_inside = (np.abs(points - centres) <= sides / 2 + _SLACK).all(axis=2) | ~points.any(axis=2)
    if is_inside.mean() < 0.9 or (np.abs(centres - 0.5) + sides / 2 > 0.5 + _SLACK).mean() > 0.1:
        return False
    # Read as a box, a small polygon's first two points also enclose the rest. But they lie on its
    # outline, where a pose's centre lies amid its points and its sides lie anywhere.
    shown = np.where(points.any(axis=2, keepdims=True), points, centres)
    low, high = shown.min(axis=1), shown.max(axis=1)
    middle, extent = (low + high) / 2, high - low
    sides_lie_apart = (np.abs(boxes[:, 2:] - middle) > 2.5 * extent.max(axis=1, keepdims=True)).any(
        axis=1
    )
    fills_box = (extent > 0.6 * boxes[:, 2:]).any(axis=1) & (
        np.abs(boxes[:, :2] - middle) < extent / 4
    ).all(axis=1)
    return is_likely or (len(boxes) > 1 and (sides_lie_apart | fills_box).mean() > 0.5)
