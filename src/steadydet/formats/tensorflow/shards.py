"""Which files are TFRecords, and which of them make one set."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from steadydet.core.errors import InputError, listing
from steadydet.core.shard_names import RECORD_NAME, SHARD, as_pattern
from steadydet.core.text import decoded
from steadydet.formats.remote import Location, read_head
from steadydet.formats.sources import RecordSet, Source
from steadydet.formats.tensorflow.tfrecord import SNIFF_BYTES, starts_a_record

# Files with these names are never opened to see if they are records: there may be a million.
_OTHER_NAME = re.compile(
    r"\..*|.*tfevents.*|.*\.data-\d+-of-\d+"
    r"|.*\.(jpe?g|png|bmp|gif|tiff?|webp|xml|txt|csv|json|pbtxt|config|ya?ml|md|py)",
    re.I,
)
_SHOWN = 4


def source_of(files: Sequence[Location], name: str, notes: Sequence[str] = ()) -> Source:
    if len(files) > 1 or notes:
        return RecordSet(name, tuple(files), tuple(notes))
    return files[0] if isinstance(files[0], Path) else RecordSet(str(files[0]), (files[0],))


def is_record_file(file: Location) -> bool:
    """A broken file that is named like a record counts too, so that reading it shows the fault."""
    head = read_head(file, SNIFF_BYTES)
    if starts_a_record(head):
        return True
    is_json = decoded(head, "replace").lstrip().startswith(("{", "["))
    return not is_json and bool(RECORD_NAME.fullmatch(file.name))


def record_files(files: Iterable[Location]) -> tuple[list[Location], list[Location]]:
    """Sorts files into TFRecords and unknown files. Images, labels and the like are left out."""
    records: list[Location] = []
    others: list[Location] = []
    for file in files:
        if _OTHER_NAME.fullmatch(file.name) or (isinstance(file, Path) and not file.is_file()):
            continue
        is_record = RECORD_NAME.fullmatch(file.name) or _starts_a_record(file)
        (records if is_record else others).append(file)
    return records, others


def shard_sets(files: Iterable[Location]) -> dict[str, list[Location]]:
    """Groups shards under their set's pattern. Any other file is a group of one."""
    sets: dict[str, list[Location]] = {}
    for file in files:
        name = file.name
        if shard := SHARD.fullmatch(name):
            name = f"{shard[1]}{'?' * len(shard[2])}-of-{shard[3]}{shard[4]}"
        sets.setdefault(str(file.with_name(name)), []).append(file)
    return sets


def counted_pattern(given: Location) -> Location:
    pattern = as_pattern(given.name)
    return given if pattern == given.name else given.with_name(pattern)


def missing_shards(files: Iterable[Location]) -> str | None:
    """A phrase that names the gaps in the first set that has any."""
    for pattern, members in shard_sets(files).items():
        shards = [shard for file in members if (shard := SHARD.fullmatch(file.name))]
        if not shards:
            continue
        start, digits, total, end = shards[0].groups()
        present = {int(shard[2]) for shard in shards}
        first = int(int(total) in present and 0 not in present)  # Some writers count from 1.
        wanted = range(first, first + int(total))
        if count := len(wanted) - sum(number in wanted for number in present):
            gaps = islice((number for number in wanted if number not in present), _SHOWN + 1)
            names = [f"{start}{number:0{len(digits)}}-of-{total}{end}" for number in gaps]
            return f"{pattern} lacks {count:,} of its {len(wanted):,} shards: {listing(names)}"
    return None


def require_all_shards(files: Iterable[Location]) -> None:
    if gaps := missing_shards(files):
        raise InputError(
            f"{gaps}. Copy them there, or name the files one by one to use only a part."
        )


def _starts_a_record(file: Location) -> bool:
    try:
        return starts_a_record(read_head(file, SNIFF_BYTES))
    except InputError:  # Nothing says that this file is data.
        return False
