"""The size that an image is brought to, and the canvas that a batch is padded to."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from steadydet.core.sizes import round_up

STRIDE = 32
_BUCKET = 64
Mode = Literal["fit", "stretch", "stretch-tall", "fit-square"]


class Resize(NamedTuple):
    size: tuple[int, int]  # The short side and the long side.
    mode: Mode = "fit"
    pads: bool = True  # False for models that would treat padding as part of the image.

    @property
    def is_pointwise(self) -> bool:
        """Whether images are resampled as in TensorFlow; see `data/pixels/pointwise.py`."""
        return False

    @property
    def has_one_canvas(self) -> bool:
        return self.mode != "fit" or not self.pads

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


class UnpaddedResize(Resize):
    """TensorFlow's layers pad by their input's size, so any margin would move every feature."""

    @property
    def is_pointwise(self) -> bool:
        return True

    @property
    def has_one_canvas(self) -> bool:
        return self.mode != "fit"

    def canvas(self, sizes: Sequence[tuple[int, int]]) -> tuple[int, int]:
        widths, heights = zip(*sizes, strict=True)
        return self.fitted(1, 1) if self.has_one_canvas else (max(widths), max(heights))


class SquareResize(UnpaddedResize):
    """TensorFlow's pad_to_max_dimension."""

    @property
    def has_one_canvas(self) -> bool:
        return True

    def canvas(self, sizes: Sequence[tuple[int, int]]) -> tuple[int, int]:
        return self.size[1], self.size[1]
