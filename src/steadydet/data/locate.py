"""Find where a label file's images are, also when it was written on another machine."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from steadydet.core.errors import InputError

_FOREIGN_ROOT = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:/+|/+")
_IMAGE_FOLDERS = ("images", "Images", "JPEGImages", "img", "data")
_BASE_NAME = -1


class ImageLocator(NamedTuple):
    """One rule for the whole set: rewrite the name, drop its first folders, look under `root`."""

    root: Path
    dropped: int
    remap: tuple[tuple[str, str], ...]

    def path(self, name: str) -> Path:
        name = _rewrite(name, self.remap)
        if self.dropped == 0:
            return self.root / name
        foreign_root = _FOREIGN_ROOT.match(name)
        parts = name[foreign_root.end() if foreign_root else 0 :].split("/")
        kept = parts[min(self.dropped, len(parts) - 1) :]
        return self.root.joinpath(*kept)


def parse_remap(rules: Sequence[str]) -> tuple[tuple[str, str], ...]:
    pairs = []
    for rule in rules:
        old, equals, new = rule.replace("\\", "/").partition("=")
        if not (old and equals):
            raise InputError(f"--remap {rule}: write it as OLD=NEW, two path prefixes.")
        pairs.append((old, Path(new).absolute().as_posix() + "/"))
    return tuple(pairs)


def find_images(
    source: Path, names: Sequence[str], folder: Path | None, remap: tuple[tuple[str, str], ...]
) -> ImageLocator:
    """The rule that finds most of `names`, a sample of the set. The plainest rule wins a tie."""
    if folder and not folder.is_dir():
        raise InputError(f"--images {folder}: no such folder.")
    roots = [folder] if folder else [root for root in _likely_roots(source) if root.is_dir()]
    depth = max(_rewrite(name, remap).count("/") for name in names)
    drops = [0, *range(1, depth), _BASE_NAME] if depth else [0]
    rules = [ImageLocator(root.absolute(), drop, remap) for drop in drops for root in roots]
    # Distinct files are counted, so that dropping folders cannot fold two images into one.
    return max(rules, key=lambda rule: sum(map(_is_file, {rule.path(name) for name in names})))


def _rewrite(name: str, remap: tuple[tuple[str, str], ...]) -> str:
    name = name.replace("\\", "/")
    for old, new in remap:
        if name.startswith(old):
            return new + name[len(old) :].lstrip("/")
    return unquote(name) if "://" in name else name


def _likely_roots(source: Path) -> list[Path]:
    # instances_train2017.json goes with train2017/, and train.json with train/ or images/train/.
    here = source.absolute().parent
    subsets = dict.fromkeys([source.stem.partition("_")[2] or source.stem, source.stem])
    roots = []
    for base in (here, here.parent):
        for images in (base, *(base / name for name in _IMAGE_FOLDERS)):
            roots += [*(images / subset for subset in subsets), images / here.name, images]
    return [here, *roots]


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:
        return False
