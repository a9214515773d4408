"""What every kind of TensorFlow file gives: float variables by name, read one at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadydet.core.errors import InputError, reading

AVERAGE = "/ExponentialMovingAverage"  # Follows the name of the variable that it averages.
FLOAT32 = 1  # TensorFlow's number for that type.
MAX_VALUES = 1 << 28  # In one variable.
_LFS_POINTER = b"version https://git-lfs"


class Variables(NamedTuple):
    file: Path
    shapes: Mapping[str, tuple[int, ...]]
    read: Callable[[str], NDArray[np.float32]]
    step: int = 0
    has_optimizer: bool = False


@contextmanager
def reading_tensorflow(file: Path) -> Iterator[None]:
    """Refuse a Git LFS pointer, and turn a ValueError in the block into an error for the user."""
    with reading(file):
        with file.open("rb") as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise InputError(
                    f"{file} is a Git LFS pointer, and holds no weights. Run `git lfs pull`."
                )
        try:
            yield
        except ValueError as error:
            raise InputError(
                f"{file} is damaged, or not TensorFlow's: {error}. Copy the file again."
            ) from None


def quantised(file: Path) -> InputError:
    return InputError(
        f"{file} was trained for quantisation, so in plain floats it would not give TensorFlow's "
        "detections. Name a checkpoint that was trained without a graph_rewriter."
    )
