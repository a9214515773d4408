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
from steadydet.formats.parsing.text import filled_lines, head, is_comment
from steadydet.formats.readers.yolo import labels
from steadydet.formats.readers.yolo.splits import class_file
from steadydet.formats.sheets import Reading
from steadydet.formats.sources import LabelSet

_FILES_SAMPLED, _ROWS_SAMPLED = 64, 8
_COULD_BE_POSES = (
    "its rows are read as polygons, but could be poses; if so, give it a data.yaml with kpt_shape"
)
_SLACK = 0.02  # How far a keypoint may lie outside its box, as a share of the image.


def inspected(source: LabelSet) -> LabelSet:
    with suppress(InputError, ValueError):  # A fault is shown when the labels are read.
        source = _with_part_lists(source)
    with suppress(InputError, ValueError), np.errstate(all="ignore"):
        source = _with_row_kind(source)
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


def _with_row_kind(source: LabelSet) -> LabelSet:
    """A pose row is a box and then points, as many in every row. A polygon's row is only points."""
    rows = _long_rows(source)
    if source.keypoints or not rows:
        return source
    boxes, rest = np.hsplit(np.array(rows), [4])
    is_stated = bool(source.class_file and "flip_idx" in head(source.class_file, 1 << 16))
    notes = source.notes
    for width in (3, 2):  # A point may have a visibility.
        if rest.shape[1] % width:
            continue
        points = rest.reshape(len(rest), -1, width)
        has_flags = width == 3 and np.isin(points[..., 2], (0, 1, 2)).all()
        # Exporters write 0 or -1 for a hidden point. It is moved to the box's centre here.
        is_hidden = np.all(points[..., :2] <= 0, axis=2, keepdims=True)
        points = np.where(is_hidden, boxes[:, None, :2], points[..., :2])
        if _lie_inside(boxes, points):
            if is_stated or has_flags or _form_no_outline(boxes, points):
                return replace(source, keypoints=True)
            notes = (*source.notes, _COULD_BE_POSES)
    return replace(source, notes=notes)


def _long_rows(source: LabelSet) -> list[list[float]]:
    """Some rows that are more than a box, without their class. Empty if their lengths differ."""
    items = labels.READER.items(Reading(source, Finder(), Problems()))
    rows: list[list[float]] = []
    for file in islice((item.label for item in items if item.label), _FILES_SAMPLED):
        lines = (line for _, line in filled_lines(file) if not is_comment(line))
        values = (labels.numbers(line)[1:] for line in islice(lines, _ROWS_SAMPLED))
        rows += (row for row in values if len(row) > 5)
        if any(len(row) != len(rows[0]) for row in rows):
            return []
    return rows


def _lie_inside(boxes: Floats, points: Floats) -> bool:
    """Whether nearly all points lie in their box, and nearly all boxes in the image."""
    centres, halves = boxes[:, None, :2], boxes[:, None, 2:] / 2
    in_box = np.all(np.abs(points - centres) <= halves + _SLACK, axis=2)
    in_image = np.abs(centres - 0.5) + halves <= 0.5 + _SLACK
    return bool(in_box.mean() >= 0.9 and in_image.mean() >= 0.9)


def _form_no_outline(boxes: Floats, points: Floats) -> bool:
    """Read as a box, a small polygon's first two points also enclose the rest. But they lie on its
    outline, where a pose's centre lies amid its points and its sides lie anywhere.
    """
    centres, sides, has_many = boxes[:, :2], boxes[:, 2:], points.shape[1] > 2
    low, high = points.min(axis=1), points.max(axis=1)
    middle, reach = (low + high) / 2, np.maximum(high, centres) - np.minimum(low, centres)
    far = reach.max(axis=1) * (1.5 if has_many else 2.5)
    sides_lie_apart = np.abs(sides - middle).max(axis=1) > far
    centre_is_amid = (np.abs(centres - middle) < (high - low) / 4).all(axis=1)
    return bool((len(boxes) > 1 or has_many) and (sides_lie_apart | centre_is_amid).mean() > 0.5)
