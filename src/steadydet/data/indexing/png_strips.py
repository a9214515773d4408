"""Read a mostly black PNG in strips, and decode only the parts that hold something.

Nearly all of a mask's cost is inflating its zeros, which zlib-ng does 30 times as fast as zlib.
"""

import struct
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

try:
    from zlib_ng import zlib_ng as zlib
except ImportError:  # zlib-ng has no build for some processors.
    import zlib  # type: ignore[no-redef, unused-ignore]

_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PLAIN_GREY = bytes([8, 0, 0, 0, 0])  # Eight bits, one channel, not interlaced.
_STRIP_BYTES = 1 << 18
_LAST_FILTER = 4

Strip = tuple[int, int, Image.Image]  # The first column, the first row and the pixels.


def lit_strips(png: bytes, width: int, height: int) -> Iterator[Strip]:
    """The strips that hold the PNG's non-black pixels.

    Raises ValueError unless this is a whole, plain greyscale PNG of this size.
    """
    if not png.startswith(_START + struct.pack(">II", width, height) + _PLAIN_GREY):
        raise ValueError("another kind of image")
    stream, packed = zlib.decompressobj(), b"".join(_pixel_chunks(png))
    step, above = max(_STRIP_BYTES // width, 1), np.zeros(width, np.uint8)
    # Once glibc has freed a block this large, it stops giving each strip back to the system.
    np.empty(16 * _STRIP_BYTES, np.uint8)
    try:
        for top in range(0, height, step):
            count = min(step, height - top)
            filtered = stream.decompress(packed, count * (width + 1))
            packed = stream.unconsumed_tail
            rows = np.frombuffer(filtered, np.uint8).reshape(count, width + 1)
            # A row is a filter number, then differences. Zeros below a black row are black too.
            if rows[:, 0].max() > _LAST_FILTER:
                raise ValueError("an unknown filter")
            if not (above.any() or rows[:, 1:].max()):
                continue
            lit = np.flatnonzero(rows[:, 1:].max(axis=0) | above)
            left, right = int(lit[0]), min(int(lit[-1]) + 2, width)
            pixels = _unfiltered(rows, above, left, right)
            if right < width and pixels[:, -1].any():  # A filter can carry a value on rightward.
                pixels, right = _unfiltered(rows, above, left, width), width
            above[left:right] = pixels[-1]
            yield left, top, Image.fromarray(pixels)
        if stream.decompress(packed, 1) or not stream.eof:
            raise ValueError("its pixels do not end where they should")
    except zlib.error as error:  # type: ignore[misc, unused-ignore]
        raise ValueError(error) from None


def _unfiltered(
    rows: NDArray[np.uint8], above: NDArray[np.uint8], left: int, right: int
) -> NDArray[np.uint8]:
    """Decode only these columns, which works because filters treat the image's edge as black."""
    part = np.zeros((len(rows) + 1, right - left + 1), np.uint8)
    part[0, 1:] = above[left:right]
    part[1:, 0], part[1:, 1:] = rows[:, 0], rows[:, left + 1 : right + 1]
    stored = zlib.compress(part.tobytes(), 0)
    return np.asarray(Image.frombytes("L", (right - left, len(part)), stored, "zip", "L"))[1:]


def _pixel_chunks(png: bytes) -> Iterator[bytes]:
    start = 8
    while start + 8 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, start)
        if kind == b"IDAT":
            yield png[start + 8 : start + 8 + length]
        start += length + 12
