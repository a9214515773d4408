"""Find a data set's label files, and which split each one is."""

from __future__ import annotations

import copy
import glob
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from steadydet.core.errors import InputError, listing, reading
from steadydet.core.windows_paths import length_advice
from steadydet.formats.discovery import search
from steadydet.formats.remote import Location, Url, location
from steadydet.formats.sources import LabelSet, RecordSet, Source, Splits
from steadydet.formats.split_names import UNNAMED, split_of
from steadydet.formats.table import COCO, FORMATS
from steadydet.formats.tensorflow.shards import (
    counted_pattern,
    is_record_file,
    missing_shards,
    record_files,
    require_all_shards,
    shard_sets,
    source_of,
)

PathLike = str | os.PathLike[str]
Data = PathLike | Sequence[PathLike]  # Files, folders, patterns or URLs.
File = TypeVar("File", bound=Location)
_PATTERNS = ("*.[jJ][sS][oO][nN]", "*/*.[jJ][sS][oO][nN]", "*/[aA]nnotations/*.json")


class Layout:
    """The label files that a file, a folder or a pattern names. Several names are joined."""

    def __init__(self, data: Data, *, in_system_order: bool = False) -> None:
        self._data, self._in_system_order, self._orders_differ = data, in_system_order, False
        parts = [data] if isinstance(data, str | os.PathLike) else data
        given = [location(os.fspath(part)) for part in parts]
        if not given:
            raise InputError("No data is named. Give a file, a folder or a pattern with --data.")
        self.name = listing(given)
        self._sources: dict[str, list[Source]] = {}
        # Gaps among the shards of a split matter only when that split is asked for.
        self._needs_all_shards = False
        self._passed_over_records: dict[str, list[Source]] = {}
        with reading(self.name):
            if len(given) > 1:
                self._sources[UNNAMED] = [self._joined(given)]
            else:
                self._search(given[0])

    def find(self, *splits: str) -> Source | None:
        """The source of the first of these splits that exists."""
        for split in splits:
            sources = self._sources.get(split, [])
            if len(sources) > 1:
                raise InputError(
                    f"{self.name} holds several label files that could be meant: "
                    f"{listing(sources)}. Name the file itself, or a pattern to join TFRecords."
                )
            if sources:
                if self._needs_all_shards:
                    require_all_shards(_files(sources[0]))
                return sources[0]
        return None

    def splits(self) -> dict[str, Source]:
        """Every split, training first. A source that two splits share appears once."""
        found: dict[str, Source] = {}
        for split in dict.fromkeys(["train", "val", "test", *self._sources]):
            if (source := self.find(split)) and source not in found.values():
                found[split] = source
        return found

    def training_file(self) -> Source:
        return self._choose("train", UNNAMED, "val", "test")

    def scoring_file(self) -> Source:
        return self._choose("val", "test", UNNAMED, "train")

    def as_records_only(self) -> Layout | None:
        """The folder as its TFRecords alone, if they were passed over for other labels."""
        if not self._passed_over_records:
            return None
        records = copy.copy(self)
        records._sources, records._passed_over_records = self._passed_over_records, {}
        return records

    def in_system_order(self) -> Layout | None:
        """The layout in the file order that earlier releases used on Windows, if it differs."""
        return Layout(self._data, in_system_order=True) if self._orders_differ else None

    def _sorted(self, files: Iterable[File]) -> list[File]:
        """Sorts alike on every system, since the order of files is part of a run's data digest."""
        by_system = sorted(files, key=str)
        portable = sorted(by_system, key=lambda file: str(file).replace(os.sep, "/"))
        self._orders_differ |= portable != by_system
        return by_system if self._in_system_order else portable

    def _choose(self, *splits: str) -> Source:
        source = self.find(*splits)
        assert source is not None  # There is at least one, and every split was offered.
        return source

    def _search(self, given: Location) -> None:
        if given.is_file():
            if isinstance(given, Path) and not is_record_file(given):
                self._add_all(search.in_files([given], self.name))
            if not self._sources:
                self._add(UNNAMED, source_of([given], self.name, _partial_set([given])))
        elif given.is_dir():
            self._search_folder(given)
        else:
            self._search_pattern(given)
        if not self._sources:
            raise InputError(
                f"{given}: no labels are here in a format that can be read "
                f"({', '.join(row.title for row in FORMATS.values())}). Name the label file to see "
                "what is wrong with it, or export the labels in one of these formats."
            )

    def _search_folder(self, folder: Location) -> None:
        if isinstance(folder, Path):
            near = (file for pattern in _PATTERNS for file in folder.glob(pattern))
            for file in sorted(file for file in near if file.is_file() and COCO.recognises(file)):
                self._add(split_of(file.relative_to(folder)), file)
        if self._sources:
            return
        self._needs_all_shards = True
        for depth, pattern in enumerate(("*", "*/*"), 1):
            records, _ = record_files(folder.glob(pattern))
            for name, files in shard_sets(self._sorted(records)).items():
                self._add(_split_at(files[0], depth), source_of(files, name))
        if isinstance(folder, Path) and not self._sources.keys() & {"train", UNNAMED}:
            self._search_other_formats(folder)

    def _search_other_formats(self, folder: Path) -> None:
        """TFRecords with no training split give way to other labels that have one."""
        records = [source for sources in self._sources.values() for source in sources]
        are_on_top = any(_files(source)[0].parent == folder for source in records)
        try:
            found = search.in_folder(folder)
        except InputError as error:
            if not records:
                raise
            note = f"the other labels beside it are passed over ({str(error).rstrip('.')})"
            for sources in self._sources.values():
                sources[:] = [source_of(_files(source), str(source), [note]) for source in sources]
            return
        if not records:
            self._add_all(found)
        elif "train" in found or (UNNAMED in found and not are_on_top):
            self._sources, self._passed_over_records = {}, self._sources
            self._add_all(found, [f"TFRecords beside it are passed over ({listing(records)})"])

    def _search_pattern(self, pattern: Location) -> None:
        found = self._sorted(_matches(pattern))
        records, others = record_files(found)
        for file in self._sorted(set(found) - set(records)):
            if isinstance(file, Path) and file.is_file() and COCO.recognises(file):
                self._add(_split_at(file, 2), file)
        local = [file for file in found if isinstance(file, Path) and file.is_file()]
        if local and not (self._sources or records):
            self._add_all(search.in_files(local, self.name))
        if self._sources or not records:
            return
        self._needs_all_shards = True
        splits: dict[str, list[Location]] = {}
        for file in records:
            splits.setdefault(_split_at(file, 2), []).append(file)
        if len(splits) == 1 or UNNAMED in splits:
            self._add(UNNAMED, source_of(records, self.name, _passed_over(others)))
            return
        for split, files in splits.items():
            name = listing(list(shard_sets(files)))
            self._add(split, source_of(files, name, _passed_over(others)))

    def _joined(self, parts: Sequence[Location]) -> Source:
        files: list[Location] = []
        notes: list[str] = []
        matched: list[Location] = []
        for part in parts:
            if part.is_file():
                records = [part] if isinstance(part, Url) or is_record_file(part) else []
            else:
                records, others = record_files(part.glob("*") if part.is_dir() else _matches(part))
                matched += records
                notes += _passed_over(others)
            if not records:
                raise InputError(
                    f"{part} is not a TFRecord, and only those can be joined. Name one data set."
                )
            files += self._sorted(records)
        files = list(dict.fromkeys(files))
        for members in shard_sets(files).values():
            if not set(members).isdisjoint(matched):
                require_all_shards(members)
        return source_of(files, self.name, notes + _partial_set(files))

    def _add_all(self, found: Splits, notes: Sequence[str] = ()) -> None:
        for split, sources in found.items():
            for source in sources:
                self._add(split, replace(source, notes=(*source.notes, *notes)))

    def _add(self, split: str, source: Source) -> None:
        self._sources.setdefault(split, []).append(source)


def _split_at(file: Location, depth: int) -> str:
    return split_of(Path(*Path(str(file)).parts[-depth:]))


def _files(source: Source) -> Sequence[Location]:
    if isinstance(source, LabelSet):
        return []
    return source.files if isinstance(source, RecordSet) else [source]


def _matches(given: Location) -> Sequence[Location]:
    pattern = counted_pattern(given)
    found: Sequence[Location]
    if isinstance(pattern, Url):
        found = pattern.matches()
    else:
        found = list(map(Path, glob.glob(str(pattern))))  # noqa: PTH207 (may be absolute)
        if not found and pattern.parent.is_dir():  # The folder's own name may hold brackets.
            found = list(pattern.parent.glob(pattern.name))
    if not found:
        raise InputError(f"{given} does not exist. Check the path.{length_advice(given)}")
    return found


def _partial_set(files: Sequence[Location]) -> list[str]:
    gaps = missing_shards(file for file in files if not file.name.lower().endswith(".json"))
    return [f"only the files named are read; {gaps}"] if gaps else []


def _passed_over(others: Sequence[Location]) -> list[str]:
    return [f"files that are not TFRecords are passed over ({listing(others)})"] if others else []
