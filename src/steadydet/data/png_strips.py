"""Read a mostly black PNG in strips, and decode only those that hold something.

Nearly all of a mask's cost is inflating its zeros, which zlib-ng does 30 times as fast as zlib.
"""

import struct
from collections.abc import Iterator

import numpy as np
from PIL import Image

try:
    from zlib_ng import zlib_ng as zlib
except ImportError:  # It has no build for this kind of processor.
    import zlib  # type: ignore[no-redef, unused-ignore]

_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PLAIN_GREY = bytes([8, 0, 0, 0, 0])  # Eight bits, one channel, not interlaced.
_STRIP_BYTES = 1 << 18
_LAST_FILTER = 4


def lit_strips(png: bytes, width: int, height: int) -> Iterator[tuple[int, Image.Image]]:
    """Each strip's first row and its pixels.

    Raises ValueError unless this is a whole, plain greyscale PNG of this size.
    """
    if not png.startswith(_START + struct.pack(">II", width, height) + _PLAIN_GREY):
        raise ValueError("another kind of image")
    stream, packed = zlib.decompressobj(), b"".join(_pixel_chunks(png))
    step, black = max(_STRIP_BYTES // width, 1), bytes(width)
    above = black
    # Once glibc has freed a block this large, it stops giving each strip back to the system.
    np.empty(16 * _STRIP_BYTES, np.uint8)
    try:
        for top in range(0, height, step):
            count = min(step, height - top)
            filtered = stream.decompress(packed, count * (width + 1))
            packed = stream.unconsumed_tail
            rows = np.frombuffer(filtered, np.uint8).reshape(count, width + 1)
            # A row is a filter's number, then differences. Under black, none of them means black.
            if above == black and rows[:, 0].max() <= _LAST_FILTER and not rows[:, 1:].max():
                continue
            stored = zlib.compress(b"\0" + above + filtered, 0)
            strip = Image.frombytes("L", (width, count + 1), stored, "zip", "L")
            above = strip.crop((0, count, width, count + 1)).tobytes()
            yield top, strip.crop((0, 1, width, count + 1))
        if stream.decompress(packed, 1) or not stream.eof:
            raise ValueError("its pixels do not end where they should")
    except zlib.error as error:  # type: ignore[misc, unused-ignore]
        raise ValueError(error) from None


def _pixel_chunks(png: bytes) -> Iterator[bytes]:
    start = 8
    while start + 8 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, start)
        if kind == b"IDAT":
            yield png[start + 8 : start + 8 + length]
        start += length + 12
