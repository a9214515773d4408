"""The size that an image is brought to, and the canvas that a batch is padded to."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from steadydet.core.sizes import round_up

STRIDE = 32
_BUCKET = 64
Mode = Literal["fit", "stretch", "stretch-tall"]


class Resize(NamedTuple):
    size: tuple[int, int]  # The short side and the long side.
    mode: Mode = "fit"
    pads: bool = True  # False for models that would treat padding as part of the image.

    def fitted(self, width: int, height: int) -> tuple[int, int]:
        """In "fit" mode the short side becomes size[0], unless the long side would pass size[1]."""
        short, long = self.size
        if self.mode != "fit":
            return (long, short) if self.mode == "stretch" else (short, long)
        scale = min(short / min(width, height), long / max(width, height))
        return max(round(width * scale), 1), max(round(height * scale), 1)

    def scaled(self, factor: float) -> "Resize":
        if factor == 1:
            return self
        short, long = (max(round(side * factor / STRIDE), 2) * STRIDE for side in self.size)
        return self._replace(size=(short, long))

    def canvas(self, sizes: Sequence[tuple[int, int]]) -> tuple[int, int]:
        if not self.pads:
            return self.fitted(1, 1)
        widths, heights = zip(*sizes, strict=True)
        return self._side(max(widths)), self._side(max(heights))

    def _side(self, length: int) -> int:
        """Round up to one of a few lengths, because each shape costs allocator and cache memory."""
        exact = [round_up(side, STRIDE) for side in self.size if side >= length - STRIDE]
        return min([round_up(length, _BUCKET), *(side for side in exact if side >= length)])
