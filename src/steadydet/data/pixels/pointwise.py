"""Resample as TensorFlow does: between four source pixels, from the top left, with no smoothing.

A network that learned on such pixels scores others very differently. Even rounding them to whole
numbers moves its scores, so only training does that.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from steadydet.core.geometry.masks import Box
from steadydet.data.pixels.decode import as_rgb, load_scaled, open_image, refuse_resized
from steadydet.data.pixels.embedded import ImageFile
from steadydet.data.pixels.warp import Warp

_BAND_PIXELS = 1 << 19


def decode_pointwise(
    path: ImageFile, orientation: int, warp: Warp, size: tuple[int, int] | None, *, exact: bool
) -> NDArray[np.float32]:
    """Like `decode`. Unless `exact`, a JPEG is decoded at a smaller scale."""
    with open_image(path) as stored:
        if size:
            refuse_resized(stored, size[::-1] if orientation >= 5 else size)
        full_size, shrink = stored.size, load_scaled(stored, 1 if exact else max(warp.scale))
        pixels = resampled(
            stored, warp.window, warp.untransposed_size, orientation, full_size, shrink
        )
    pixels = pixels.transpose(1, 0, 2) if warp.transposed else pixels
    return pixels[:: -1 if warp.flip_y else 1, :: -1 if warp.flip_x else 1]


def resampled(
    image: Image.Image,
    window: Box,
    size: tuple[int, int],
    orientation: int = 1,
    full_size: tuple[int, int] | None = None,
    shrink: float = 1.0,
) -> NDArray[np.float32]:
    """A window of the upright image. `image` is stored `shrink` times smaller than `full_size`."""
    xs, ys = (
        np.arange(count, dtype=np.float32) * np.float32((end - start) / count) + np.float32(start)
        for start, end, count in zip(window[:2], window[2:], size, strict=True)
    )
    xs, ys = (ys, xs) if orientation >= 5 else (xs, ys)
    width, height = full_size or image.size
    xs = width - 1 - xs if orientation in (2, 3, 7, 8) else xs
    ys = height - 1 - ys if orientation in (3, 4, 6, 7) else ys
    left, right, across = _neighbours(xs, shrink, image.width)
    top, bottom, down = _neighbours(ys, shrink, image.height)
    result = np.empty((len(ys), len(xs), 3), np.float32)
    first, last = int(left.min()), int(right.max()) + 1
    source_rows = max(np.ptp(top) / len(ys), 1)  # For each row of the result.
    step = max(int(_BAND_PIXELS / source_rows / max(last - first, len(xs))), 1)
    for rows in (slice(row, row + step) for row in range(0, len(ys), step)):
        start, end = int(top[rows].min()), int(bottom[rows].max()) + 1
        band = np.asarray(as_rgb(image.crop((first, start, last, end))))
        upper, lower = (
            _blended(line[:, left - first], line[:, right - first], across[:, None])
            for line in (band[top[rows] - start], band[bottom[rows] - start])
        )
        result[rows] = _blended(upper, lower, down[rows, None, None])
    return result.transpose(1, 0, 2) if orientation >= 5 else result


def _neighbours(places: np.ndarray, shrink: float, length: int) -> tuple[np.ndarray, ...]:
    """The pixels before and after each place, and the later one's share."""
    places = (places / shrink + (0.5 / shrink - 0.5)).clip(0, length - 1)
    before = places.astype(np.int64)
    return before, np.minimum(before + 1, length - 1), (places - before).astype(np.float32)


def _blended(before: np.ndarray, after: np.ndarray, share: np.ndarray) -> np.ndarray:
    start = before.astype(np.float32)
    return start + (after - start) * share
