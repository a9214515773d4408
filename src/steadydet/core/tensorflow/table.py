"""A checkpoint's index is a LevelDB table of keys and values. A fault raises ValueError."""

from collections.abc import Iterator

import google_crc32c

from steadydet.core.sizes import MIB
from steadydet.core.tensorflow.wire import varint

MAX_BYTES = 16 * MIB  # Of the file, and of all that it unpacks to.
_FOOTER_BYTES = 48
_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_SNAPPY = 1


def masked_checksum(crc: int) -> bytes:
    """A CRC32C as LevelDB and TensorFlow store it."""
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def read_table(content: bytes) -> dict[bytes, bytes]:
    if len(content) < _FOOTER_BYTES or not content.endswith(_MAGIC):
        raise ValueError("it does not end as a checkpoint's index does")
    footer, at = content[-_FOOTER_BYTES:], 0
    for _ in range(2):  # Skip the place of an unused block.
        at = varint(footer, at, len(footer))[1]
    table, room = {}, MAX_BYTES
    for _, place in _entries(_block(content, footer[at:])):
        room -= len(block := _block(content, place))
        for key, value in _entries(block):
            table[key], room = value, room - len(key)
            if room < 0:
                break
        if room < 0:
            raise ValueError(f"it unpacks to over {MAX_BYTES // MIB} MiB, the limit")
    return table


def _block(content: bytes, place: bytes) -> bytes:
    start, at = varint(place, 0, len(place))
    end = start + varint(place, at, len(place))[0]
    # A byte for the compression follows the block, and then the checksum of both.
    if content[end + 1 : end + 5] != masked_checksum(google_crc32c.value(content[start : end + 1])):
        raise ValueError("it fails its checksum")
    return _unpacked(content[start:end]) if content[end] == _SNAPPY else content[start:end]


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each key repeats the start of the one before. The block ends in a list of offsets."""
    at, key, end = 0, b"", len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
    while at < end:
        repeated, at = varint(block, at, end)
        added, at = varint(block, at, end)
        length, at = varint(block, at, end)
        key, at = key[:repeated] + block[at : at + added], at + added + length
        yield key, block[at - length : at]


def _unpacked(packed: bytes) -> bytes:
    """Snappy's raw format: a length, then literals and copies of what came before."""
    length, at = varint(packed, 0, len(packed))
    result = bytearray()
    while at < len(packed) and len(result) < min(length, MAX_BYTES):
        kind, size = packed[at] & 3, (packed[at] >> 2) + 1
        extra = (max(size - 60, 0), 1, 2, 4)[kind]
        number, at = int.from_bytes(packed[at + 1 : at + 1 + extra], "little"), at + 1 + extra
        if kind == 0:
            size = number + 1 if extra else size
            result += packed[at : at + size]
            at += size
            continue
        if kind == 1:  # Its tag holds three more bits of the distance.
            number, size = number | (size - 1) >> 3 << 8, ((size - 1) & 7) + 4
        if not 0 < number <= len(result):
            break
        result += (result[len(result) - number :][:size] * -(-size // number))[:size]
    if len(result) != length:
        raise ValueError("a compressed block is broken")
    return bytes(result)
