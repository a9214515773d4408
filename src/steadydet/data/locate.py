"""Find where a label file's images are, also when it was written on another machine."""

import os
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from steadydet.core.errors import InputError
from steadydet.core.reporter import Reporter
from steadydet.core.urls import is_url
from steadydet.data.store import Store
from steadydet.formats.pairing import IMAGE_SUFFIXES, UPLOAD_PREFIX, names_in, suffix_of
from steadydet.formats.split_names import UNNAMED, split_of, split_words

Remap = tuple[tuple[str, str], ...]
_IMAGE_FOLDERS = ("images", "Images", "JPEGImages", "img", "data", "imgs")


class ImageLocator(NamedTuple):
    """One rule for the whole set: drop a name's first `dropped` folders, and look under `root`."""

    root: Path
    dropped: int
    remap: Remap

    def at(self, store: Store, image: int) -> Path:
        return store.image_path(image) or self.path(store.image_name(image))

    def path(self, name: str) -> Path:
        path = self._as_written(name)
        return path if os.path.exists(path) else _respelled(path)

    def _as_written(self, name: str) -> Path:
        if path := remapped(name, self.remap):
            return path
        if self.dropped == 0:
            return self.root / _plain_path(name)
        parts = _plain_path(name).split("/")
        return self.root.joinpath(*parts[min(self.dropped, len(parts) - 1) :])


def parse_remap(rules: Sequence[str]) -> Remap:
    pairs = []
    for rule in rules:
        old, equals, new = rule.replace("\\", "/").partition("=")
        if not (old and equals):
            raise InputError(f"--remap {rule}: write it as OLD=NEW, two path prefixes.")
        new = os.path.expanduser(new)
        pairs.append((old.rstrip("/") + "/", str(Path(new).absolute())))
    return tuple(pairs)


def remapped(name: str, remap: Remap) -> Path | None:
    for old, new in remap:
        for spelling in (_plain_path(name), name.replace("\\", "/")):
            if spelling.startswith(old):
                return Path(new, spelling[len(old) :].lstrip("/"))
    return None


def require_folder(images: Path | None) -> Path | None:
    if images and not os.path.isdir(images):
        raise InputError(f"--images {images}: no such folder. Check the path.")
    return images and images.absolute()


def find_images(
    labels: Path, names: Sequence[str], folder: Path | None, remap: Remap, reporter: Reporter
) -> ImageLocator:
    """The rule that finds most of `names`, a sample of the set. The simplest rule wins a tie.

    Splits often use the same file names, so a folder named after this split is preferred.
    """
    labels, folder = labels.absolute(), require_folder(folder)
    source = labels / labels.name if labels.is_dir() else labels  # Treat a folder as a file in it.
    roots = _likely_roots(source, folder)
    depth = max(_plain_path(name).count("/") for name in names)
    rules = [ImageLocator(root, drop, remap) for drop in range(depth + 1) for root in roots]
    hits = {rule: files for rule in rules if (files := _files_found(rule, names))}
    if not hits:
        return rules[0]

    def count(rule: ImageLocator) -> int:
        return len(set(hits[rule].values()))

    def is_expected_folder(rule: ImageLocator) -> bool:
        path = next(iter(hits[rule].values()))
        if folder:
            return path.is_relative_to(folder)
        return _split_near(path.parent, source) == _split_near(source, source) != UNNAMED

    most_hits = max(hits, key=count)
    rivals = [rule for rule in hits if folder or rule.dropped <= most_hits.dropped]
    chosen = max(filter(is_expected_folder, rivals), key=count, default=most_hits)
    name, path = next(iter(hits[chosen].items()))
    others = (hits[rule].get(name) for rule in hits if rule.dropped <= chosen.dropped)
    namesake = next((other for other in others if other and not other.samefile(path)), None)
    expected = is_expected_folder(chosen) or chosen.root.is_relative_to(source.parent) or remap
    if namesake or chosen.dropped or not expected:
        reporter.note(
            f"{labels}: {name} is read from {path}{f', not {namesake}' if namesake else ''}, "
            "and the other images likewise. --images DIR names another folder."
        )
    return chosen


def _respelled(path: Path) -> Path:
    """Look for a single file that differs from `path` only in its extension's case or presence."""
    try:
        listing = _listing(path.parent, path.parent.stat().st_mtime_ns)
    except (OSError, ValueError):
        return path
    for name in (path.name, UPLOAD_PREFIX.sub("", path.name)):
        stem, suffix = os.path.splitext(name)  # noqa: PTH122 (quicker)
        if suffix.lower() not in IMAGE_SUFFIXES:
            stem, suffix = name, ""
        files = listing.get(unicodedata.normalize("NFC", stem), "").split("/")
        files = [file for file in files if file and suffix.lower() in ("", suffix_of(file))]
        if len(files) == 1:
            return path.with_name(files[0])
    return path


@lru_cache(maxsize=256)
def _listing(folder: Path, modified_ns: int) -> dict[str, str]:
    """Image names by stem, joined by "/". Stems are normalised, as macOS splits off accents."""
    by_stem: dict[str, str] = {}
    for name in names_in(folder, IMAGE_SUFFIXES):
        stem = unicodedata.normalize("NFC", name.rpartition(".")[0])
        by_stem[stem] = f"{by_stem[stem]}/{name}" if stem in by_stem else name
    return by_stem


def _plain_path(name: str) -> str:
    name = name.replace("\\", "/")
    if "/local-files/?d=" in name:  # Label Studio's address for a file on its own disk.
        return unquote(name.partition("?d=")[2]).replace("\\", "/")
    return unquote(name.partition("?")[0]) if is_url(name) else name


def _files_found(rule: ImageLocator, names: Sequence[str]) -> dict[str, Path]:
    paths = {name: rule.path(name) for name in names}
    return {name: path for name, path in paths.items() if os.path.isfile(path)}


def _split_near(path: Path, source: Path) -> str:
    """The split that a path names. Folders far above the labels are ignored."""
    top = source.parent.parent
    return split_of(path.relative_to(top) if path.is_relative_to(top) else Path(path.name))


def _likely_roots(source: Path, folder: Path | None) -> list[Path]:
    # instances_train2017.json goes with train2017/, and train.json with train/ or images/train/.
    here, split = source.parent, _split_near(source, source)
    subsets = [source.stem.partition("_")[2] or source.stem, source.stem, here.name]
    subsets += split_words(split)
    if folder:
        roots = [folder, *(folder / subset for subset in subsets)]
        roots += _split_folders(folder, split)
    else:
        roots = [here]
        for base in (here, here.parent):
            for images in (base, *(base / name for name in _IMAGE_FOLDERS)):
                roots += [*(images / subset for subset in subsets), images]
        for base in (here, here.parent):
            roots += _split_folders(base, split)
    return list(filter(os.path.isdir, dict.fromkeys(roots)))


def _split_folders(base: Path, split: str) -> list[Path]:
    return [
        base / f"{start}{word}/images" for word in split_words(split) for start in ("", "WIDER_")
    ]
