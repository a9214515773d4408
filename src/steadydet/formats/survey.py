"""List what the folders under a data set hold."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from steadydet.formats.pairing import IMAGE_SUFFIXES, entries, suffix_of

_DEPTH = 4
_SAMPLED = 48  # How many of a folder's files with one suffix are opened to tell their format.
_TOOLS = re.compile(r"node_modules|site-packages|__pycache__|venv|runs")  # `runs` has predictions.


class Folder(NamedTuple):
    path: Path
    files: list[Path]  # A sample, where there are many.
    has_images: bool


def survey(top: Path, enter: Callable[[str], bool] = bool, depth: int = _DEPTH) -> Iterator[Folder]:
    """Yields `top` and the folders under it. `enter` filters the folders directly in `top`."""
    names: dict[str, list[str]] = defaultdict(list)
    inner, has_images = [], False
    for entry in entries(top):
        suffix = suffix_of(entry.name)
        if suffix in IMAGE_SUFFIXES and not entry.is_dir(follow_symlinks=False):
            has_images = True
        elif not os.path.isdir(entry):
            names[suffix].append(entry.name)
            if len(names[suffix]) > 2 * _SAMPLED:
                names[suffix] = _sample(names[suffix])
        elif depth and enter(entry.name):
            inner.append(entry.name)
    files = sorted(top / name for kind in names.values() for name in _sample(kind))
    yield Folder(top, files, has_images)
    for name in sorted(inner):
        if not _TOOLS.fullmatch(name):
            yield from survey(top / name, depth=depth - 1)


def _sample(names: list[str]) -> list[str]:
    """Prefers names with no digits, so that classes.txt is seen among numbered label files."""
    return sorted(names, key=lambda name: (any(map(str.isdigit, name)), name))[:_SAMPLED]
