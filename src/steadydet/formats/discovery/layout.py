"""One reading of a data set: its format, and the label files of each split."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from steadydet.core.errors import InputError, listing
from steadydet.formats.format import Format
from steadydet.formats.remote import Location
from steadydet.formats.sources import LabelSet, RecordSet, Source
from steadydet.formats.split_names import UNNAMED, split_of
from steadydet.formats.tensorflow.shards import require_all_shards

PathLike = str | os.PathLike[str]
Data = PathLike | Sequence[PathLike]  # Files, folders, patterns or URLs.
Sources = Mapping[str, Sequence[Source]]  # If a split has several, the user must name one.


@dataclass(frozen=True)
class Layout:
    name: str  # What the user named, for messages.
    format: Format
    sources: Sources
    fault: InputError | None = None  # Why the labels of this format cannot be read.
    needs_all_shards: bool = False
    folder: Path | None = None  # The folder whose files must all be accounted for, as it was named.
    images: int = 0  # How many image files that folder holds.
    copies: Mapping[Path, str] = field(default_factory=dict)  # What each left-out copy is one of.
    rivals: Mapping[str, str] = field(default_factory=dict)  # Why each other format is not read.
    as_found: Sources = field(default_factory=dict)  # With the copies, and before any inspection.

    @property
    def has_training(self) -> bool:
        return bool(self.sources.keys() & {"train", UNNAMED})

    def find(self, *splits: str) -> Source | None:
        """The source of the first of these splits that exists."""
        for split in splits:
            sources = self.sources.get(split, [])
            if len(sources) > 1:
                joined = ", or a pattern to join them" if self.needs_all_shards else ""
                raise InputError(
                    f"{self.name} holds several label files that could be meant: "
                    f"{listing(sources)}. Name the file itself{joined}."
                )
            if sources:
                if self.needs_all_shards:  # Gaps matter only in a split that is asked for.
                    require_all_shards(files_of(sources[0]))
                return sources[0]
        return None

    def splits(self) -> dict[str, Source]:
        """Every split, training first. A source that two splits share appears once."""
        found: dict[str, Source] = {}
        for split in dict.fromkeys(["train", "val", "test", *self.sources]):
            if (source := self.find(split)) and source not in found.values():
                found[split] = source
        return found

    def named(self, split: str) -> Source:
        """The split that a user asks for, by any of its usual names."""
        if split_of(split) == UNNAMED or (source := self.find(split_of(split))) is None:
            names = [name for name in self.sources if name != UNNAMED]
            fix = f"Name one of {', '.join(names)}." if names else "It has no splits, so name none."
            raise InputError(f"{self.name} has no split called {split!r}. {fix}")
        return source

    def training_file(self) -> Source:
        return self._choose("train", UNNAMED, "val", "test")

    def scoring_file(self) -> Source:
        return self._choose("val", "test", UNNAMED, "train")

    def _choose(self, *splits: str) -> Source:
        if (source := self.find(*splits, *self.sources)) is None:
            raise self.fault or InputError(f"{self.name} holds no labels.")
        return source


def files_of(source: Source) -> Sequence[Location]:
    """The files of a COCO or TFRecord source."""
    if isinstance(source, LabelSet):
        return []
    return source.files if isinstance(source, RecordSet) else [source]
