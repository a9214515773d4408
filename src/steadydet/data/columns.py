"""Columns of numbers or bytes: appended through small buffers, read back memory-mapped."""

import struct
from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadydet.core.geometry.masks import Mask, Polygons, Rle

_BUFFER_ITEMS = 1 << 16
_RLE_HEAD = struct.Struct("<cII")


class ColumnWriter:
    """`code` is an `array` type code, which numpy reads too: "d", "q", "i" or "B"."""

    def __init__(self, folder: Path, name: str, code: str) -> None:
        self._path = folder / f"{name}.{code}"
        self._path.write_bytes(b"")
        self._buffer: array[Any] = array(code)

    def extend(self, values: Iterable[float]) -> None:
        if isinstance(values, bytes):
            self._buffer.frombytes(values)
        else:
            self._buffer.extend(values)
        if len(self._buffer) >= _BUFFER_ITEMS:
            self.flush()

    def flush(self) -> None:
        with self._path.open("ab") as file:
            self._buffer.tofile(file)
        del self._buffer[:]


def write_column(folder: Path, name: str, values: NDArray[Any]) -> None:
    values.astype("q", copy=False).tofile(folder / f"{name}.q")


def read_column(folder: Path, name: str, code: str) -> NDArray[Any]:
    path = folder / f"{name}.{code}"
    if path.stat().st_size == 0:  # An empty file cannot be mapped.
        return np.zeros(0, code)
    # Given a Path, numpy resolves it, which fails for a long one under Wine.
    return np.asarray(np.memmap(str(path), code, "r"))


class BlobWriter:
    """A column of byte strings: their bytes end to end, and where each one starts."""

    def __init__(self, folder: Path, name: str) -> None:
        self._bytes = ColumnWriter(folder, name, "B")
        self._offsets = ColumnWriter(folder, f"{name}_offsets", "q")
        self._offsets.extend([0])
        self._size = 0

    def append(self, blob: bytes) -> None:
        if blob:
            self._size += len(blob)
            self._bytes.extend(blob)
        self._offsets.extend([self._size])

    def extend(self, blobs: Sequence[bytes]) -> None:
        ends = list(accumulate(map(len, blobs), initial=self._size))
        self._size = ends[-1]
        self._bytes.extend(b"".join(blobs))
        self._offsets.extend(ends[1:])

    def flush(self) -> None:
        self._bytes.flush()
        self._offsets.flush()


class Blobs:
    def __init__(self, folder: Path, name: str) -> None:
        self._bytes = read_column(folder, name, "B")
        self._offsets = read_column(folder, f"{name}_offsets", "q")

    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self._offsets)

    def __getitem__(self, row: int) -> bytes:
        return self._bytes[self._offsets[row] : self._offsets[row + 1]].tobytes()

    def take(self, rows: NDArray[np.int64]) -> list[bytes]:
        """The blobs of many rows, without numpy's cost for each."""
        spans = zip(self._offsets[rows].tolist(), self._offsets[rows + 1].tolist(), strict=True)
        view = self._bytes.data
        return [view[start:end].tobytes() for start, end in spans]


def pack_mask(mask: Mask | None) -> bytes:
    if mask is None:
        return b""
    if isinstance(mask, Rle):
        return _RLE_HEAD.pack(b"R", mask.height, mask.width) + mask.counts
    # Coordinates stay float64: rounding them would move pixels, and so the score.
    numbers: list[Any] = [len(mask.rings), *map(len, mask.rings)]
    for ring in mask.rings:
        numbers.extend(ring)
    return struct.pack(f"=c{len(numbers)}d", b"P", *numbers)


def unpack_mask(blob: bytes) -> Mask | None:
    if not blob:
        return None
    if blob[:1] == b"R":
        _, height, width = _RLE_HEAD.unpack_from(blob)
        return Rle(height, width, blob[_RLE_HEAD.size :])
    numbers = np.frombuffer(blob[1:], np.float64)
    count = int(numbers[0])
    ends = accumulate(map(int, numbers[1 : 1 + count].tolist()), initial=1 + count)
    return Polygons([numbers[start:end] for start, end in pairwise(ends)])
