"""The record that describes a label format."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from steadydet.core.errors import listing
from steadydet.formats.sheets import Reader
from steadydet.formats.sources import LabelSet, Splits
from steadydet.formats.survey import Folder


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    title: str  # For messages.
    suffixes: tuple[str, ...]
    recognises: Callable[[Path], object]  # Looks at the start of a file with one of `suffixes`.
    reader: Reader | None = None  # COCO and TFRecord have none: `data.indexing` reads them.
    writer: str | None = None  # Its Writer, as "module:Class", so that it is imported late.
    file_per_image: bool = False
    find_splits: Callable[[Match], Splits] | None = None  # By default, words in paths name them.
    # Finds the list of classes for a label file or folder, given the data set's top folder.
    class_file: Callable[[Path, Path], Path | None] = lambda part, top: None
    subsets: Callable[[Path], list[str]] = lambda file: []  # The splits that one file holds.
    # Looks into some of a split's files, for what changes how all of them are read.
    inspected: Callable[[LabelSet], LabelSet] = lambda source: source
    # Masks often come beside labels that say more, so they are read only when little else is there.
    is_last_resort: bool = False


class Match(NamedTuple):
    """The files of one format that a search found."""

    format: Format
    given: Path  # The folder that was searched, as the user wrote it.
    top: Path  # The same folder, as an absolute path.
    files: Sequence[Path]
    folders: Sequence[Folder] = ()

    def shown(self, paths: Iterable[Path]) -> str:
        return listing([self.given / path.relative_to(self.top) for path in paths])
