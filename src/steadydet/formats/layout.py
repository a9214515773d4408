"""Find a data set's label files, and which split each one is."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

from steadydet.core.errors import InputError
from steadydet.formats.coco import looks_like_coco

_SPLIT_WORDS = {
    "train": "train", "training": "train", "trainval": "train",
    "val": "val", "valid": "val", "validation": "val", "eval": "val",
    "test": "test", "testing": "test",
}  # fmt: skip
_PATTERNS = ("*.[jJ][sS][oO][nN]", "*/*.[jJ][sS][oO][nN]", "*/[aA]nnotations/*.json")
UNNAMED = "unnamed"


class Layout:
    """The label files at a path that names a file, a folder or a pattern."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files: dict[str, list[Path]] = {}
        try:
            self._search(path)
        except OSError as error:
            raise InputError(
                f"{path}: cannot read it ({error.strerror}). Check the path."
            ) from error

    def _search(self, path: Path) -> None:
        if path.is_file():
            self._files[UNNAMED] = [path]
            return
        if path.is_dir():
            found = sorted(file for pattern in _PATTERNS for file in path.glob(pattern))
        else:
            found = sorted(map(Path, glob.glob(str(path))))  # noqa: PTH207 (may be absolute)
            if not found:
                raise InputError(f"{path} does not exist. Check the path.")
        for file in found:
            if file.is_file() and looks_like_coco(file):
                name = file.relative_to(path) if path.is_dir() else Path(*file.parts[-2:])
                self._files.setdefault(split_of(name), []).append(file)
        if not self._files:
            raise InputError(
                f"{path}: no COCO JSON file in this folder or the folders just inside it. "
                "Name the label file itself, or export the labels as COCO JSON."
            )

    def find(self, *splits: str) -> Path | None:
        """The file of the first of these splits that exists."""
        for split in splits:
            files = self._files.get(split, [])
            if len(files) > 1:
                raise InputError(
                    f"{self.path} holds several label files that could be meant: "
                    f"{_listing(files)}. Name the file itself."
                )
            if files:
                return files[0]
        return None

    def training_file(self) -> Path:
        return self._choose("train", UNNAMED, "val", "test")

    def scoring_file(self) -> Path:
        return self._choose("val", "test", UNNAMED, "train")

    def _choose(self, *splits: str) -> Path:
        file = self.find(*splits)
        assert file is not None  # There is at least one file, and every split was offered.
        return file


def split_of(relative: Path) -> str:
    for word in reversed(re.findall(r"[a-z]+", str(relative).lower())):
        if word in _SPLIT_WORDS:
            return _SPLIT_WORDS[word]
    return UNNAMED


def split_words(split: str) -> list[str]:
    return [word for word, meaning in _SPLIT_WORDS.items() if meaning == split]


def _listing(files: Sequence[Path]) -> str:
    return ", ".join(map(str, files[:4])) + (", ..." if len(files) > 4 else "")
