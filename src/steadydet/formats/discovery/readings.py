"""List every way to read what a user names as DATA: one for each format that is there."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from steadydet.core.errors import InputError, listing, reading
from steadydet.core.windows_paths import length_advice
from steadydet.formats import yolo_settings
from steadydet.formats.discovery import search
from steadydet.formats.discovery.copies import without_copies
from steadydet.formats.discovery.layout import Data, Layout, Sources
from steadydet.formats.format import Format
from steadydet.formats.remote import Location, Url, location, read_head
from steadydet.formats.sources import LabelSet, Source
from steadydet.formats.split_names import UNNAMED, split_of
from steadydet.formats.survey import Folder, survey
from steadydet.formats.table import COCO, FORMATS, TFRECORD, format_of
from steadydet.formats.tensorflow import shards

File = TypeVar("File", bound=Location)
ARCHIVE = re.compile(r".*\.(zip|tar|tgz|tar\.\w+|7z|rar)", re.I)
_NEAR_COCO = ("*.[jJ][sS][oO][nN]", "*/*.[jJ][sS][oO][nN]", "*/[aA]nnotations/*.json")


class _NotRecordsError(InputError):
    pass


def data_sets(data: Data) -> list[Data]:
    """Each data set that DATA names. TFRecords that are named together are shards of one set."""
    if isinstance(data, str | os.PathLike) or len(data) < 2:
        return [data]
    try:
        readings(data)
    except _NotRecordsError:
        return list(data)
    return [data]


def readings(
    data: Data, wanted: Format | None = None, *, in_system_order: bool = False
) -> list[Layout]:
    """In the order of the format table, and only in the `wanted` format if one is given.

    `in_system_order` sorts TFRecords as earlier releases did on Windows.
    """
    parts = [data] if isinstance(data, str | os.PathLike) else data
    given = [location(os.fspath(part)) for part in parts]
    if not given:
        raise InputError("No data is named. Give a file, a folder or a pattern with --data.")
    name = listing(given)
    with reading(name):
        found = _Search(name, wanted, in_system_order).layouts(given)
    return [_tidied(layout) for layout in found if wanted in (None, layout.format)]


def _tidied(layout: Layout) -> Layout:
    """Leave out copies, and let the format inspect each split."""
    try:
        sources, copies = without_copies(layout.sources) if layout.folder else (layout.sources, {})
    except InputError as error:
        return replace(layout, sources={}, fault=error, as_found=layout.sources)
    tidy = [source for each in sources.values() for source in each if isinstance(source, LabelSet)]

    def inspected(source: Source) -> Source:
        if not isinstance(source, LabelSet):
            return source
        peers = (
            tuple(peer for peer in tidy if peer != source)
            if copies and source.peers
            else source.peers
        )
        return layout.format.inspected(replace(source, peers=peers))

    sources = {split: list(map(inspected, each)) for split, each in sources.items()}
    return replace(layout, sources=sources, copies=copies, as_found=layout.sources)


class _Search:
    def __init__(self, name: str, wanted: Format | None, in_system_order: bool) -> None:
        self._name, self._wanted, self._in_system_order = name, wanted, in_system_order

    def layouts(self, given: Sequence[Location]) -> list[Layout]:
        if len(given) > 1:
            return self._one({UNNAMED: [self._joined(given)]})
        if given[0].is_file():
            return self._in_file(given[0])
        if not given[0].is_dir():
            return self._in_pattern(given[0])
        if isinstance(given[0], Url):
            return self._one(self._near_records(given[0]), needs_all_shards=True)
        top = Path(os.path.abspath(given[0]))
        found = self._in_folder(given[0], list(survey(top)))
        return found or self._in_folder(given[0], list(survey(top, lambda inner: True)))

    def _one(self, sources: Sources, *, needs_all_shards: bool = False) -> list[Layout]:
        first = next((each[0] for each in sources.values()), None)
        return (
            [Layout(self._name, format_of(first), sources, None, needs_all_shards)] if first else []
        )

    def _sorted(self, files: Iterable[File]) -> list[File]:
        """Sorts alike on every system, since the order of files is part of a run's data digest."""
        slash = os.sep if self._in_system_order else "/"
        return sorted(files, key=lambda file: str(file).replace(os.sep, slash))

    def _in_file(self, file: Location) -> list[Layout]:
        is_local = isinstance(file, Path)
        if ARCHIVE.fullmatch(file.name) or (is_local and read_head(file, 4) == b"PK\3\4"):
            raise InputError(
                f"{file} is an archive. Unpack it, and name the folder that comes out."
            )
        if isinstance(file, Path) and not shards.is_record_file(file):
            found = self._one(search.in_files([file], self._name, self._wanted))
            if found and file.suffix.lower() in yolo_settings.SUFFIXES:
                labels = (part for each in found[0].sources.values() for part in _parts(each))
                if all(part.is_relative_to(os.path.abspath(file.parent)) for part in labels):
                    return [replace(found[0], folder=file.parent)]
            if found:
                return found
        return self._one({UNNAMED: [shards.source_of([file], self._name, _partial_set([file]))]})

    def _in_folder(self, given: Path, folders: Sequence[Folder]) -> list[Layout]:
        files = [
            given / file.relative_to(folders[0].path) for folder in folders for file in folder.files
        ]
        searches: dict[Format, Callable[[], Sources]] = {
            COCO: partial(self._coco, given, files),
            TFRECORD: partial(self._records, given, files),
            **search.in_folder(given, folders, self._wanted),
        }
        layouts, images = [], sum(folder.images for folder in folders)
        for row, find in searches.items():
            layout = Layout(self._name, row, {}, None, row is TFRECORD, given, images)
            try:
                if sources := find():
                    layouts.append(replace(layout, sources=sources))
            except InputError as error:
                layouts.append(replace(layout, fault=error))
        return layouts

    def _coco(self, folder: Path, sampled: Sequence[Path]) -> Sources:
        def by_split(files: Iterable[Path]) -> Sources:
            labels = (file for file in sorted(files) if file.is_file() and COCO.recognises(file))
            return _grouped((split_of(file.relative_to(folder)), file) for file in labels)

        near = {file for pattern in _NEAR_COCO for file in folder.glob(pattern)}
        near = {
            file
            for file in near
            if not any(part[0] == "." for part in file.relative_to(folder).parts)
        }
        deep = (file for file in sampled if file.suffix.lower() == ".json" and file not in near)
        return _nearest(by_split(near), lambda: by_split(deep))

    def _near_records(self, folder: Location) -> Sources:
        sets = (
            self._record_sets(folder.glob(pattern), depth)
            for depth, pattern in enumerate(("*", "*/*"), 1)
        )
        return _grouped(pair for pairs in sets for pair in pairs)

    def _records(self, folder: Path, sampled: Sequence[Path]) -> Sources:
        def deep() -> Sources:
            records, _ = shards.record_files(
                f for f in sampled if len(f.relative_to(folder).parts) > 2
            )
            inner = dict.fromkeys(Path(str(file)).parent for file in records)
            sets = (
                self._record_sets(each.glob("*"), len(each.relative_to(folder).parts) + 1)
                for each in inner
            )
            return _grouped(pair for pairs in sets for pair in pairs)

        return _nearest(self._near_records(folder), deep)

    def _record_sets(self, files: Iterable[Location], depth: int) -> list[tuple[str, Source]]:
        sets = shards.shard_sets(self._sorted(shards.record_files(files)[0]))
        return [
            (_split_at(members[0], depth), shards.source_of(members, name))
            for name, members in sets.items()
        ]

    def _in_pattern(self, pattern: Location) -> list[Layout]:
        found = self._sorted(_matches(pattern))
        records, others = shards.record_files(found)
        local = [
            file
            for file in self._sorted(set(found) - set(records))
            if isinstance(file, Path) and file.is_file()
        ]
        coco = [file for file in local if COCO.recognises(file)] * (self._wanted in (None, COCO))
        if coco:
            return self._one(_grouped((_split_at(file, 2), file) for file in coco))
        if not records or self._wanted not in (None, TFRECORD):
            return self._one(search.in_files(local, self._name, self._wanted)) if local else []
        splits: dict[str, list[Location]] = {}
        for file in records:
            splits.setdefault(_split_at(file, 2), []).append(file)
        is_one = len(splits) == 1 or UNNAMED in splits
        sources = {
            split: [
                shards.source_of(
                    files,
                    self._name if is_one else listing(list(shards.shard_sets(files))),
                    _passed_over(others),
                )
            ]
            for split, files in ({UNNAMED: records} if is_one else splits).items()
        }
        return self._one(sources, needs_all_shards=True)

    def _joined(self, parts: Sequence[Location]) -> Source:
        files: list[Location] = []
        notes: list[str] = []
        matched: list[Location] = []
        for part in parts:
            if part.is_file():
                records = [part] if isinstance(part, Url) or shards.is_record_file(part) else []
            else:
                records, others = shards.record_files(
                    part.glob("*") if part.is_dir() else _matches(part)
                )
                matched += records
                notes += _passed_over(others)
            if not records:
                raise _NotRecordsError(
                    f"{part} is not a TFRecord, and only those can be joined here. Name one data "
                    "set. `train` and `eval` join sets of any format."
                )
            files += self._sorted(records)
        files = list(dict.fromkeys(files))
        for members in shards.shard_sets(files).values():
            if not set(members).isdisjoint(matched):
                shards.require_all_shards(members)
        return shards.source_of(files, self._name, notes + _partial_set(files))


def no_labels(data: Data, wanted: Format | None) -> InputError:
    """The error for DATA that has no reading, or none in the `wanted` format."""
    given = [
        location(os.fspath(part))
        for part in ([data] if isinstance(data, str | os.PathLike) else data)
    ]
    name, folder = listing(given), given[0]
    if wanted and (others := [layout.format.name for layout in readings(data)]):
        return InputError(
            f"{name} holds no {wanted.title} labels. Use --format {' or '.join(others)}, or leave "
            "it out."
        )
    if isinstance(folder, Path) and folder.is_dir():
        for inner in survey(folder):
            if archive := next(
                (file for file in inner.files if ARCHIVE.fullmatch(file.name)), None
            ):
                return InputError(
                    f"{name} holds no labels, but {archive} is an archive. Unpack it."
                )
    return InputError(
        f"{name}: no labels are here in a format that can be read ({', '.join(FORMATS)}). Name the "
        "label file to see what is wrong with it, or export the labels in one of these formats."
    )


def _nearest(near: Sources, deep: Callable[[], Sources]) -> Sources:
    """Deep files are often other data sets, so they count only if none near the top can train."""
    return near if near.keys() & {"train", UNNAMED} else {**deep(), **near}


def _grouped(pairs: Iterable[tuple[str, Source]]) -> Sources:
    sources: dict[str, list[Source]] = {}
    for split, source in pairs:
        sources.setdefault(split, []).append(source)
    return sources


def _parts(sources: Sequence[Source]) -> list[Path]:
    return [part for source in sources if isinstance(source, LabelSet) for part in source.parts]


def _split_at(file: Location, depth: int) -> str:
    return split_of(Path(*Path(str(file)).parts[-depth:]))


def _matches(given: Location) -> Sequence[Location]:
    pattern = shards.counted_pattern(given)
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
    gaps = shards.missing_shards(file for file in files if not file.name.lower().endswith(".json"))
    return [f"only the files named are read; {gaps}"] if gaps else []


def _passed_over(others: Sequence[Location]) -> list[str]:
    return [f"files that are not TFRecords are passed over ({listing(others)})"] if others else []
