"""The kinds of file that `export` can write. Imports no torch."""

from typing import Literal, NamedTuple

from steadydet.core.geometry.resize import Resize


class Variant(NamedTuple):
    batch: int | Literal["dynamic"] | None = None  # None takes one image, with no batch axis.
    precision: Literal["float32", "float16", "int8"] = "float32"
    nms: bool = True
    tensorrt: bool = False

    @property
    def has_batch_axis(self) -> bool:
        return self.batch is not None or self.tensorrt

    @property
    def takes_several(self) -> bool:
        return self.batch not in (None, 1)


PLAIN = Variant()


def widest_canvas(resize: Resize) -> tuple[int, int]:
    """The width and height that hold any image that is wider than it is tall."""
    short, long = resize.size
    return resize.canvas([resize.fitted(long, short)])
