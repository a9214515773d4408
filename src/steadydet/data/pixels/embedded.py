"""An image that lies inside a larger file."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import IO, Any


@dataclass(frozen=True)
class EmbeddedImage:
    file: Path
    offset: int
    length: int
    place: str = ""  # For messages: the user's file, and the record.
    name: str = ""

    def __str__(self) -> str:
        return f"{self.place} ({self.name})"

    @property
    def stem(self) -> str:
        return PureWindowsPath(self.name).stem  # Windows paths split at both kinds of slash.

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self.file.open("rb", buffering=0) as file:
            yield io.BufferedReader(_Part(file, self.offset, self.length))


ImageFile = Path | EmbeddedImage


class _Part(io.RawIOBase):
    """A range of a file's bytes, read as a file so that a decoder need not hold them all."""

    def __init__(self, file: io.FileIO, start: int, length: int) -> None:
        self._file, self._start, self._length, self._position = file, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self._length)[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(self._length - self._position, 0)])
        self._position += count or 0
        return count or 0
