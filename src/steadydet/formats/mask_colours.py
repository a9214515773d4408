"""Turn a mask picture into one number for each pixel."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadydet.formats.outlines import read_bitmap


def packed(red: Any, green: Any, blue: Any) -> Any:
    return red << 16 | green << 8 | blue


def voc_colour(index: int) -> tuple[int, int, int]:
    """VOC's palette deals an index's bits out to red, green and blue, highest bit first."""
    red, green, blue = (
        sum((index >> 3 * bit + channel & 1) << 7 - bit for bit in range(8)) for channel in range(3)
    )
    return red, green, blue


def read_values(file: Path) -> tuple[NDArray[Any], bool]:
    """Each pixel's index, grey level or packed colour, and whether they are colours."""
    pixels = read_bitmap(file)
    if pixels.dtype.kind == "f":
        raise ValueError("its values are fractions, and a mask's are whole numbers")
    if pixels.ndim == 2:
        return pixels.astype(np.uint8) if pixels.dtype == bool else pixels, False
    if pixels.shape[2] == 2:  # Grey, with transparency.
        return pixels[..., 0] * (pixels[..., 1] > 0), False
    values = packed(*(pixels[..., channel].astype(np.int32) for channel in range(3)))
    return values * (pixels[..., 3] > 0) if pixels.shape[2] == 4 else values, True
