"""List what the folders under a data set hold, at any depth."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from steadydet.formats.pairing import IMAGE_SUFFIXES, entries, suffix_of

_SAMPLED = 48  # How many of a folder's files with one suffix are opened to tell their format.
_MASKS_SAMPLED = 3
_LIBRARIES = re.compile(r"node_modules|site-packages|__pycache__|venv")
_RESULTS = re.compile(r"runs|predict(ions?|\d*)|preds?", re.I)
_DATA_FOLDER = re.compile(r"images|labels|annotations", re.I)
MASK_SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".gif")  # JPEG would blur a mask's values.
MASK_WORD = re.compile(
    r"mask|segm|instance|annot|label|ground.?truth|(?<![a-z])gts?(?![a-z])", re.I
)


class Folder(NamedTuple):
    path: Path
    files: list[Path]  # A sample, where there are many. The only images here may be masks.
    images: int  # How many image files it holds.


def is_for_tools(relative: Path) -> bool:
    """Whether a folder holds libraries, or a model's predictions."""
    is_among_data = any(map(_DATA_FOLDER.fullmatch, relative.parts[:-1]))
    holds_results = _RESULTS.fullmatch(relative.name) and not is_among_data
    return bool(holds_results or _LIBRARIES.fullmatch(relative.name))


def survey(
    top: Path, enter: Callable[[Path], bool] = lambda inner: not is_for_tools(inner)
) -> Iterator[Folder]:
    """Yields `top` and the folders under it that `enter` accepts, given their paths from `top`."""
    pending = [top]
    while pending:
        folder, inner = _listed(path := pending.pop(), top)
        yield folder
        wanted = (path / name for name in sorted(inner, reverse=True))
        pending += (
            each for each in wanted if enter(each.relative_to(top)) and not leads_back(each)
        )


def leads_back(folder: Path) -> bool:
    """Whether a folder is a link to one above it, which a search would follow without end."""
    if not folder.is_symlink():
        return False
    target = Path(os.path.realpath(folder))
    return any(Path(os.path.realpath(above)).is_relative_to(target) for above in folder.parents)


def _listed(path: Path, top: Path) -> tuple[Folder, list[str]]:
    names: dict[str, list[str]] = defaultdict(list)
    inner, masks, images = [], list[str](), 0
    may_hold_masks = bool(MASK_WORD.search(str(path.relative_to(top))))
    for entry in entries(path):
        suffix = suffix_of(entry.name)
        if suffix in IMAGE_SUFFIXES and not entry.is_dir(follow_symlinks=False):
            images += 1
            if suffix in MASK_SUFFIXES and (may_hold_masks or "mask" in entry.name.lower()):
                masks = sorted([*masks, entry.name])[:_MASKS_SAMPLED]
        elif os.path.isdir(entry):
            inner.append(entry.name)
        else:
            names[suffix].append(entry.name)
            if len(names[suffix]) > 2 * _SAMPLED:
                names[suffix] = _sample(names[suffix])
    files = sorted(path / name for kind in (*names.values(), masks) for name in _sample(kind))
    return Folder(path, files, images), inner


def _sample(names: list[str]) -> list[str]:
    """Prefers names with no digits, so that classes.txt is seen among numbered label files."""
    return sorted(names, key=lambda name: (any(map(str.isdigit, name)), name))[:_SAMPLED]
