"""The TFRecord container: length, its checksum, data, its checksum. GZIP or ZLIB may wrap it."""

import io
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import google_crc32c

from steadydet.core.errors import InputError
from steadydet.core.sizes import GIB, MIB, format_bytes
from steadydet.core.tensorflow.table import masked_checksum

MAX_RECORD_BYTES = 2 * GIB  # Also the limit of protocol buffers. A record is never held whole.
SNIFF_BYTES = 4096
_HEAD, _TAIL = struct.Struct("<QI"), struct.Struct("<I")
_ANY_HEADER = zlib.MAX_WBITS | 32  # GZIP or ZLIB.
_COPY_AGAIN = "Copy the file again, or write it again."
_CUT_SHORT = "Copy the file again, or write it again and close the writer."
_crc: Callable[[int, bytes], int] = google_crc32c.extend


class Frame(NamedTuple):
    """Where one record lies in its file."""

    number: int
    offset: int
    length: int

    @property
    def start(self) -> int:
        return self.offset + _HEAD.size

    @property
    def next_offset(self) -> int:
        return self.start + self.length + _TAIL.size


def record_error(origin: object, frame: Frame, fault: object) -> InputError:
    """`fault` is the cause and the fix."""
    return InputError(f"{origin}, record {frame.number:,} at byte {frame.offset:,}: {fault}")


def starts_a_record(head: bytes) -> bool:
    if is_compressed(head):
        try:
            head = zlib.decompressobj(_ANY_HEADER).decompress(head, _HEAD.size)
        except zlib.error:
            return False
    return _length(head) is not None


def is_compressed(head: bytes) -> bool:
    if len(head) < 2 or _length(head) is not None:  # A record's length can look like a header.
        return False
    is_zlib = head[0] & 0x8F == 8 and int.from_bytes(head[:2], "big") % 31 == 0
    return is_zlib or head.startswith(b"\x1f\x8b")


def framed(data: bytes) -> bytes:
    length = struct.pack("<Q", len(data))
    return length + masked_checksum(_crc(0, length)) + data + masked_checksum(_crc(0, data))


def read_frames(
    file: IO[bytes],
    origin: object,
    after: Frame | None = None,
    copy: Callable[[bytes], object] = len,
) -> Iterator[Frame]:
    """Check each record in turn. `copy` is given every byte. The caller may seek in between."""
    frame = Frame(after.number + 1, after.next_offset, 0) if after else Frame(0, 0, 0)
    while True:
        try:
            if file.seekable():
                file.seek(frame.offset)
            if not (head := file.read(_HEAD.size)):
                return
            frame = frame._replace(length=_checked_length(head, frame.number))
            copy(head)
            _check_data(file, frame.length, copy)
        except ValueError as fault:
            raise record_error(origin, frame, fault) from None
        yield frame
        frame = Frame(frame.number + 1, frame.next_offset, 0)


def inflating(file: IO[bytes]) -> IO[bytes]:
    # A buffer would read ahead, and blame a fault on an earlier record.
    return io.BufferedReader(_Inflater(file), buffer_size=1)


def _length(head: bytes) -> int | None:
    if head[8 : _HEAD.size] != masked_checksum(_crc(0, head[:8])):
        return None
    return _HEAD.unpack_from(head)[0]


def _checked_length(head: bytes, number: int) -> int:
    if len(head) < _HEAD.size:
        raise ValueError(f"the file ends inside this record's header. {_CUT_SHORT}")
    if (length := _length(head)) is None:
        if head == b"version http":
            raise ValueError("this is a Git LFS pointer, not the data. Run git lfs pull.")
        meaning = "the file is damaged here" if number else "this is no TFRecord, or a damaged one"
        raise ValueError(f"the length fails its checksum, so {meaning}. {_COPY_AGAIN}")
    if length > MAX_RECORD_BYTES:
        raise ValueError(
            f"the record is {format_bytes(length)}, and the limit is "
            f"{format_bytes(MAX_RECORD_BYTES)}. Store its image as JPEG and its masks as PNG."
        )
    return length


def _check_data(file: IO[bytes], length: int, copy: Callable[[bytes], object]) -> None:
    crc, left = 0, length
    while left and (chunk := file.read(min(left, MIB))):
        crc, left = _crc(crc, chunk), left - len(chunk)
        copy(chunk)
    tail = file.read(_TAIL.size)
    if missing := left + _TAIL.size - len(tail):
        raise ValueError(f"the file ends {missing:,} bytes before this record does. {_CUT_SHORT}")
    if tail != masked_checksum(crc):
        raise ValueError(f"the data fails its checksum, so the file is damaged here. {_COPY_AGAIN}")
    copy(tail)


class _Inflater(io.RawIOBase):
    """Reads GZIP or ZLIB streams, end to end. A fault raises ValueError."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._stream = file, zlib.decompressobj(_ANY_HEADER)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            ended = self._stream.eof
            waiting = self._stream.unused_data if ended else self._stream.unconsumed_tail
            packed = waiting or self._file.read(1 << 16)
            if ended and not packed:
                return 0
            if ended:
                self._stream = zlib.decompressobj(_ANY_HEADER)
            try:
                data = self._stream.decompress(packed, len(buffer))
            except zlib.error:
                raise ValueError(f"the compressed data is damaged. {_COPY_AGAIN}") from None
            if data:
                buffer[: len(data)] = data
                return len(data)
            if not packed and not self._stream.eof:
                raise ValueError(f"the compressed data ends early. {_CUT_SHORT}")
