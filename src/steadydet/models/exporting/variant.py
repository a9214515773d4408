"""The kinds of file that `export` can write. Imports no torch."""

from typing import Literal, NamedTuple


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
