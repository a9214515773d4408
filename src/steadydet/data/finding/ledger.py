"""Account for every file under a data set's folder that looks like labels or an image."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from steadydet.core.errors import listing, plural
from steadydet.core.shard_names import RECORD_NAME
from steadydet.data.dataset import Split
from steadydet.data.indexing.sheet_store import items_of
from steadydet.data.options import DataOptions
from steadydet.formats.discovery.layout import Layout, files_of
from steadydet.formats.discovery.readings import ARCHIVE
from steadydet.formats.pairing import IMAGE_SUFFIXES, suffix_of
from steadydet.formats.readers.yolo.labels import is_image_list
from steadydet.formats.sources import LabelSet, Source
from steadydet.formats.split_names import split_of
from steadydet.formats.survey import MASK_WORD, is_for_tools, leads_back
from steadydet.formats.table import COCO, TFRECORD, recognise

_LABEL_SUFFIXES = (".json", ".jsonl", ".ndjson", ".xml", ".txt", ".csv", ".tsv")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[sc]e|requirements|source|notice|citation|.*classes|class.(names|descriptions)|label.?(map|list|config)).*"
    r"|(labels?|names)\.txt|(meta|notes|key_id_map|dataset_meta)\.json",
    re.I,
)
# How many of a folder's unused files are opened. The rest count as the commonest kind.
_RECOGNISED, _MASKS_RECOGNISED = 48, 3
_PLACES_FOR_A_REASON = 3


class Entry(NamedTuple):
    path: str  # A file, or a folder that holds all the files.
    files: int
    reason: str


class _Reason(NamedTuple):
    text: str
    is_of_labels: bool


def passed_over(layout: Layout, splits: Iterable[Split], options: DataOptions) -> list[Entry]:
    """The labels and images that are not used. `splits` are all of the layout's, opened."""
    images = (split.path(image) for split in splits for image in range(len(split.store)))
    used = (
        _label_files(layout.splits().values(), options),
        (image for image in images if isinstance(image, Path)),
    )
    return _Ledger(layout, used, with_images=True).entries(labels_only=False)


def left_out_labels(
    layout: Layout, sources: Iterable[Source | None], options: DataOptions
) -> list[Entry]:
    """The labels that none of `sources` uses. This opens no split."""
    used = _label_files(filter(None, sources), options)
    return _Ledger(layout, [used], with_images=False).entries(labels_only=True)


def report_left_out(entries: list[Entry], options: DataOptions) -> None:
    if entries:
        count = plural(sum(entry.files for entry in entries), "file")
        places = listing([f"{entry.path} ({entry.reason})" for entry in entries], 2)
        options.reporter.note(
            f"Warning: {count} passed over: {places}. `steadydet check` lists all."
        )


def _label_files(sources: Iterable[Source], options: DataOptions) -> Iterator[Path]:
    if options.labels:
        yield Path(options.labels)
    for source in sources:
        yield from (file for file in files_of(source) if isinstance(file, Path))
        if isinstance(source, LabelSet):
            yield from (*source.parts, *filter(None, [source.class_file]))
            for item in items_of(source, options):
                yield from (*filter(None, [item.label]), *item.companions)


class _Ledger:
    """Memory holds 8 bytes for each used file, and a few places for each reason."""

    def __init__(
        self, layout: Layout, used: Iterable[Iterable[Path]], *, with_images: bool
    ) -> None:
        self._layout, self._with_images = layout, with_images
        self._places: dict[_Reason, Counter[tuple[str, ...]]] = {}
        self._depths: dict[_Reason, int] = {}
        if layout.folder:
            self._top, real = Path(os.path.abspath(layout.folder)), lru_cache(256)(os.path.realpath)
            keys = (_key(real(file.parent), file.name) for files in used for file in files)
            self._used = np.sort(np.fromiter(keys, np.int64))
            self._walk()

    def entries(self, *, labels_only: bool) -> list[Entry]:
        reasons = sorted(self._places, key=lambda reason: not reason.is_of_labels)
        return [
            Entry(str(Path(self._layout.folder or "", *place)), files, reason.text)
            for reason in reasons
            if reason.is_of_labels or not labels_only
            for place, files in self._places[reason].items()
        ]

    def _walk(self) -> None:
        def unreadable(error: OSError) -> None:
            place = Path(error.filename).relative_to(self._top).parts
            self._add(_Reason(f"the folder cannot be read ({error.strerror})", True), place, 0)

        for name, inner, names in os.walk(self._top, onerror=unreadable, followlinks=True):
            folder = Path(name)
            inner[:] = sorted(
                each for each in inner if each != ".git" and not leads_back(folder / each)
            )
            real = os.path.realpath(folder)
            keys = np.fromiter((_key(real, name) for name in names), np.int64, len(names))
            is_used = self._used.searchsorted(keys, "right") > self._used.searchsorted(keys)
            self._account(folder, sorted(names[at] for at in np.flatnonzero(~is_used)))

    def _account(self, folder: Path, names: list[str]) -> None:
        """Files of one kind in a folder mostly share their reason, so only some are opened."""
        relative = folder.relative_to(self._top)
        kinds: dict[tuple[str, bool], list[str]] = {}
        for name in names:
            suffix = ".record" if RECORD_NAME.fullmatch(name) else suffix_of(name)
            kinds.setdefault((suffix, name.startswith(".")), []).append(name)
        for (suffix, _), members in kinds.items():
            opened = _MASKS_RECOGNISED if suffix in IMAGE_SUFFIXES else _RECOGNISED
            found: dict[_Reason | None, list[str]] = {}
            for name in members[:opened]:
                found.setdefault(self._reason(folder / name, relative), []).append(name)
            max(found.values(), key=len).extend(members[opened:])
            for reason, files in found.items():
                if reason:
                    place = relative / files[0] if len(files) == 1 else relative
                    self._add(reason, place.parts, len(files))

    def _reason(self, file: Path, relative: Path) -> _Reason | None:
        """Why an unused file is not read. None if it looks like neither labels nor an image."""
        layout, suffix = self._layout, suffix_of(file.name)
        is_image, is_record = suffix in IMAGE_SUFFIXES, bool(RECORD_NAME.fullmatch(file.name))
        if is_image and not self._with_images and not MASK_WORD.search(str(relative / file.name)):
            return None
        if ARCHIVE.fullmatch(file.name):
            return _Reason("archives are not unpacked", False)
        if not (is_image or is_record or suffix in _LABEL_SUFFIXES):
            return None
        if any(name.startswith((".", "__MACOSX")) for name in (*relative.parts, file.name)):
            return _Reason("hidden files and folders are not read", False)
        may_be_labels = not is_image or MASK_WORD.search(str(relative / file.name))
        row = TFRECORD if is_record else recognise(file) if may_be_labels else None
        row = row or (COCO if suffix == ".json" and COCO.recognises(file) else None)
        if tools := next(
            (each for each in (relative, *relative.parents) if is_for_tools(each)), None
        ):
            return _Reason(
                f"folders called {tools.name} hold a tool's files, and are not searched", bool(row)
            )
        if original := next(
            (layout.copies[each] for each in (file, file.parent) if each in layout.copies), None
        ):
            return _Reason(f"a copy of {original}", True)
        if row and row is not layout.format:
            why = layout.rivals.get(row.name, f"{layout.format.title} is read")
            return _Reason(f"{row.title} labels: {why}", not row.is_last_resort)
        if row:
            return _Reason("labels that are in no split that is read", True)
        if is_image:
            return _Reason("images that the labels do not name", False)
        is_a_list = "imagesets" in map(str.lower, relative.parts) or (
            suffix == ".txt" and is_image_list(file)
        )
        if is_a_list and split_of(file.stem) == "val" and "val" not in layout.sources:
            return _Reason("a validation list that is not used, so its images are trained on", True)
        if is_a_list or _ABOUT_THE_DATA.fullmatch(file.name):
            return None
        return _Reason("in no format that is known", True)

    def _add(self, reason: _Reason, place: tuple[str, ...], files: int) -> None:
        """Where a reason has too many places, the folders above them stand for them."""
        places = self._places.setdefault(reason, Counter())
        places[place[: self._depths.get(reason)]] += files
        while len(places) > _PLACES_FOR_A_REASON:
            self._depths[reason] = depth = max(map(len, places)) - 1
            for deep in [each for each in places if len(each) > depth]:
                places[deep[:depth]] += places.pop(deep)


def _key(real_folder: str, name: str) -> int:
    return hash((real_folder, os.path.normcase(name)))
