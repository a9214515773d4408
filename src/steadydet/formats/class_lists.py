"""Files that list classes: label maps, classes.txt, .names, data.yaml and CVAT's labelmap.txt."""

import re
from pathlib import Path
from typing import NamedTuple

from steadydet.core.classes import MAX_CLASSES
from steadydet.core.errors import InputError, brief
from steadydet.core.text_proto import MAX_BYTES
from steadydet.formats import yolo_settings
from steadydet.formats.label_map import Item, parse_label_map
from steadydet.formats.parsing.text import filled_lines, head
from steadydet.formats.remote import read_head

_AN_ITEM = re.compile(r"^\s*item\s*:?\s*[{<\[]", re.M | re.I)
_CVAT_LINE = re.compile(r"([^:]*):[^:]*:[^:]*:[^:\"]*")  # name:colour:parts:actions
_CVAT_HEADER = "# label:color_rgb"


class ClassList(NamedTuple):
    items: list[Item]
    counts_from_one: bool  # As a label map does. The ids of other lists are YOLO's indexes.


def read_class_list(path: Path, origin: object = None, *, may_be_empty: bool = False) -> ClassList:
    """`origin` is the URL that `path` is a copy of."""
    name = str(origin or path).lower()
    is_list = name.endswith((".txt", ".names", ".labels")) and ".pbtxt" not in Path(name).name
    if name.endswith(yolo_settings.SUFFIXES):
        names = yolo_settings.read_config(path).names or {}
        found = _plain_list(names) if isinstance(names, Path) else _indexed(names)
    elif is_list and not _AN_ITEM.search(head(path, 1 << 16)):
        found = _plain_list(path)
    else:
        return ClassList(parse_label_map(read_head(path, MAX_BYTES + 1), origin or path), True)
    if not (found.items or may_be_empty):
        raise InputError(f"{origin or path} lists no classes. Name each class in it.")
    return found


def _indexed(names: dict[int, str]) -> ClassList:
    return ClassList([Item(index, name, "") for index, name in sorted(names.items())], False)


def _plain_list(path: Path) -> ClassList:
    names: list[str] = []
    previous = gap = 0
    for count, line in filled_lines(path):
        if len(names) > MAX_CLASSES:
            raise InputError(f"{path} has over {MAX_CLASSES:,} classes, which is the limit.")
        if names and count > previous + 1:
            gap = gap or previous + 1
        names.append(line)
        previous = count
    coloured = [_CVAT_LINE.fullmatch(line[:999]) for line in names if not line.startswith("#")]
    if coloured and all(coloured):
        names = [match[1] for match in coloured if match]
        names = names[1:] if names[0] == "background" else names
        return ClassList([Item(index, name, "") for index, name in enumerate(names, 1)], True)
    if coloured and any(line.startswith(_CVAT_HEADER) for line in names):
        odd = next(
            line for line in names if not (line[0] == "#" or _CVAT_LINE.fullmatch(line[:999]))
        )
        raise InputError(
            f"{path}: {brief(odd)} is not name:r,g,b:: as in CVAT's list. Correct or remove it."
        )
    if gap and previous < 2 * len(names) - 1:  # A blank after every line is only a line end.
        raise InputError(
            f"{path}, line {gap:,}: a blank line among the names leaves the later classes' "
            "numbers in doubt. Remove it, or give that class a name."
        )
    return _indexed(dict(enumerate(names)))
