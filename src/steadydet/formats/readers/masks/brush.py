"""Label Studio's brush strokes: its own run-length code, over an image-sized RGBA picture."""

import numpy as np

from steadydet.core.geometry.masks import Rle, placed_bitmap
from steadydet.core.limits import MAX_DECODED_PIXELS

_CHANNELS = 4  # The last, alpha, is the mask.
_OPAQUE = 128  # A stroke's edge is smoothed.


class _Bits:
    def __init__(self, content: bytes) -> None:
        self._content, self._at = content, 0

    def take(self, count: int) -> int:
        first, self._at = self._at // 8, self._at + count
        if self._at > 8 * len(self._content):
            raise ValueError("its brush mask ends too early")
        covering = int.from_bytes(self._content[first : -(-self._at // 8)], "big")
        return covering >> -self._at % 8 & (1 << count) - 1


def brush_mask(code: list[int], width: int, height: int) -> Rle:
    """A header gives the count of values, their bits, and four sizes for a run's length."""
    if width * height > MAX_DECODED_PIXELS:
        raise ValueError(f"a brush mask of {width} x {height} pixels is over the limit")
    bits = _Bits(bytes(code))
    if (total := bits.take(32)) != _CHANNELS * width * height:
        raise ValueError(
            f"its brush mask has {total // _CHANNELS:,} pixels, and its image {width} x {height}"
        )
    value_bits, length_bits = bits.take(5) + 1, [bits.take(4) + 1 for _ in range(4)]
    painted, done = np.zeros(width * height, bool), 0
    while done < total:
        is_repeat = bits.take(1)
        length = bits.take(length_bits[bits.take(2)]) + 1
        for step in [length] if is_repeat else [1] * length:
            if bits.take(value_bits) >= _OPAQUE:
                painted[done // _CHANNELS : (done + step) // _CHANNELS] = True
            done += step
    return placed_bitmap(painted.reshape(height, width), 0, 0, height, width)
