"""A checkpoint of TensorFlow 1 or 2: PREFIX.index, with the tensors in PREFIX.data-*-of-*."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from steadydet.core.errors import InputError
from steadydet.core.sizes import MIB
from steadydet.core.tensorflow import table
from steadydet.core.tensorflow.variables import (
    AVERAGE,
    FLOAT32,
    MAX_VALUES,
    Variables,
    quantised,
    reading_tensorflow,
)
from steadydet.core.tensorflow.wire import Span, varint

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"  # Only TensorFlow 2 writes it.
_LARGEST_OBJECT_GRAPH = 32 * MIB
_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_STEPS = ("global_step", f"step{_VALUE}")
_OPTIMIZER = re.compile(
    r"\.OPTIMIZER_SLOT|^optimizer/|/(Momentum|RMSProp|Adam)(_\d)?$|^beta\d_power"
)
_AVERAGE_SLOT = re.compile(r"/\.OPTIMIZER_SLOT/.*/average(?=/\.ATTRIBUTES)")


class Entry(NamedTuple):
    kind: int
    shape: tuple[int, ...]
    shard: Path
    offset: int
    length: int
    checksum: bytes


def read_index(index: Path) -> dict[str, Entry]:
    with reading_tensorflow(index):
        with index.open("rb") as file:
            rows = table.read_table(file.read(table.MAX_BYTES))
        shards, entries = Span.of(rows.pop(b"", b"")).number(1), {}
        for key, row in zip(rows, map(Span.of, rows.values()), strict=True):
            shard = index.with_suffix(f".data-{row.number(3):05}-of-{shards:05}")
            place = shard, row.number(4), row.number(5), row.part(6).content()
            entries[key.decode(errors="replace")] = Entry(
                row.number(1), row.part(2).shape(), *place
            )
    if any(key.endswith("_quant/min") for key in entries):
        raise quantised(index)
    return entries


def model_keys(entries: dict[str, Entry]) -> list[str]:
    """The keys of the network's variables and their averages."""
    return [k for k, entry in entries.items() if entry.kind == FLOAT32 and not _OPTIMIZER.search(k)]


def open_bundle(index: Path) -> Variables:
    entries = read_index(index)
    _require_shards(index, entries)
    keys = {key: key for key in model_keys(entries)}
    if OBJECT_GRAPH in entries:  # TensorFlow 2's keys change between exports, and names do not.
        names = _keras_names(entries[OBJECT_GRAPH])
        keys = {names.get(key) or key: key for key in keys}
        for key in entries:
            if (averaged := _AVERAGE_SLOT.sub("", key)) != key and averaged in names:
                keys[names[averaged] + AVERAGE] = key

    def read(name: str) -> NDArray[np.float32]:
        entry = entries[keys[name]]
        with reading_tensorflow(entry.shard):
            if entry.length != 4 * math.prod(entry.shape) or entry.length > 4 * MAX_VALUES:
                raise ValueError(f"{name} is not stored whole")
            return np.frombuffer(_checked(entry, name), "<f4").reshape(entry.shape)

    step = 0
    for entry in (entries[key] for key in _STEPS if key in entries and entries[key].length <= 8):
        with reading_tensorflow(entry.shard):
            step = int.from_bytes(_checked(entry, "the step"), "little")
    shapes = {name: entries[key].shape for name, key in keys.items()}
    return Variables(index, shapes, read, step, any(map(_OPTIMIZER.search, entries)))


def _require_shards(index: Path, entries: dict[str, Entry]) -> None:
    ends: dict[Path, int] = {}
    for entry in entries.values():
        ends[entry.shard] = max(ends.get(entry.shard, 0), entry.offset + entry.length)
    for shard, end in ends.items():
        if not shard.is_file():
            raise InputError(
                f"{shard} is missing, and {index.name} only lists what it holds. Copy it here."
            )
        with reading_tensorflow(shard):
            if (size := shard.stat().st_size) < end:
                raise ValueError(f"it ends after {size:,} of its {end:,} bytes")


def _stored(entry: Entry) -> bytes:
    with entry.shard.open("rb") as file:
        file.seek(entry.offset)
        return file.read(entry.length)


def _checked(entry: Entry, name: str) -> bytes:
    content = _stored(entry)
    if table.masked_checksum(google_crc32c.value(content)) != entry.checksum:
        raise ValueError(f"{name} fails its checksum")
    return content


def _keras_names(entry: Entry) -> dict[str, str]:
    """The name of each key's variable. A text is stored as its length, a checksum and itself."""
    with reading_tensorflow(entry.shard):
        if entry.length > _LARGEST_OBJECT_GRAPH:
            raise ValueError(f"its names take over {_LARGEST_OBJECT_GRAPH // MIB} MiB, the limit")
        content = _stored(entry)
        length, at = varint(content, 0, len(content))
        summed = (length & 0xFFFFFFFF).to_bytes(4, "little") + content[at:]
        if table.masked_checksum(google_crc32c.value(summed)) != entry.checksum:
            raise ValueError("its names fail their checksum")
        nodes = Span(content, at + 4, len(content)).parts(1)
        values = (value for node in nodes for value in node.parts(2))
        return {value.part(3).text(): value.part(2).text() for value in values}
