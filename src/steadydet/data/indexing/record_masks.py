"""Turn a record's full-size masks into run lengths, holding one bitmap at a time."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from steadydet.core.geometry.instances import Ints
from steadydet.core.geometry.masks import Rle, rle_from_toggles
from steadydet.core.sizes import MIB
from steadydet.data.indexing.png_strips import Strip, lit_strips
from steadydet.data.pixels.decode import UnreadableImageError, blaming_file, open_image
from steadydet.data.pixels.embedded import EmbeddedImage

_QUICK_BELOW_BYTES = 2 * MIB  # A larger PNG is not mostly zeros, so strips would not help.
_STRIP_PIXELS = 1 << 20
_SHAPE_TOLERANCE = 0.02
_GREY_MODES = ("1", "L", "I", "I;16")


class MaskJob(NamedTuple):
    file: Path
    spans: list[tuple[int, int]]  # Offset and length.
    numerical_size: tuple[int, int] | None  # None for PNG masks.
    size: tuple[int, int]  # The image's width and height.

    def bitmap_bytes(self) -> int:
        """The memory that decoding the first mask takes."""
        per_pixel = 2
        if not self.numerical_size:
            first = EmbeddedImage(self.file, *self.spans[0])
            # `convert_masks` reports an unreadable mask.
            with suppress(UnreadableImageError), open_image(first) as image:
                per_pixel = 1 if image.mode in ("1", "L") else 5
        return per_pixel * self.size[0] * self.size[1]


class Converted(NamedTuple):
    counts: list[bytes]  # Each mask's RLE, or nothing where an object has no mask.
    notes: list[str]
    fault: str | None = None  # The cause and the fix.


def convert_masks(job: MaskJob) -> Converted:
    counts, notes = [], []
    for place, (offset, length) in enumerate(job.spans):
        if not length:
            counts.append(b"")
            continue
        stored = EmbeddedImage(job.file, offset, length)
        try:
            if job.numerical_size:
                rle, size = _fitted(_numerical(stored, *job.numerical_size), job.size)
            else:
                rle, size = _from_file(stored, job.size)
        except (UnreadableImageError, OSError) as error:
            return Converted(
                [], [], f"cannot read mask {place}: {error}. Store each as a PNG file."
            )
        if rle is None:
            fault = (
                f"mask {place} is {size[0]} x {size[1]} pixels, but the image is {job.size[0]} x "
                f"{job.size[1]}. Write each mask at the size of its whole image."
            )
            return Converted([], [], fault)
        if size != job.size:
            notes.append("masks of their image's shape but another size are scaled to it")
        if not rle.area():
            notes.append("masks with no pixel above 0 are kept, empty")
        counts.append(rle.counts)
    return Converted(counts, notes)


def strips_to_rle(strips: Iterable[Strip], width: int, height: int) -> Rle:
    """Pixels outside the strips are background."""
    toggles = [edges for strip in strips for edges in _edges(*strip, height)]
    return rle_from_toggles(np.concatenate([np.zeros(0, np.int64), *toggles]), height, width)


def _edges(first_column: int, first_row: int, strip: Image.Image, height: int) -> Iterator[Ints]:
    """The pixels at which each column turns on or off. Only the mask's box is scanned."""
    # Pillow finds no box in 16-bit images.
    if not (box := (0, 0, *strip.size) if strip.mode == "I;16" else strip.getbbox()):
        return
    left, top, right, bottom = box
    step = max(_STRIP_PIXELS // (bottom - top), 1)
    for x in range(left, right, step):
        part = np.asarray(strip.crop((x, top, min(x + step, right), bottom)))
        padded = np.zeros((len(part) + 2, part.shape[1]), bool)
        np.not_equal(part.view(np.uint8) if part.dtype == bool else part, 0, out=padded[1:-1])
        rows, columns = np.divmod(np.flatnonzero(padded[1:] != padded[:-1]), part.shape[1])
        yield (columns + x + first_column) * height + rows + top + first_row


def _from_file(stored: EmbeddedImage, size: tuple[int, int]) -> tuple[Rle | None, tuple[int, int]]:
    if stored.length <= _QUICK_BELOW_BYTES:
        with stored.open() as file, suppress(ValueError):  # Other kinds of file go to Pillow.
            return strips_to_rle(lit_strips(file.read(stored.length), *size), *size), size
    with open_image(stored) as image:
        return _fitted(image, size)


def _fitted(image: Image.Image, size: tuple[int, int]) -> tuple[Rle | None, tuple[int, int]]:
    """The mask scaled to `size` (None if its aspect ratio differs), and its stored size."""
    stored_size = image.size
    if abs(stored_size[0] * size[1] / (stored_size[1] * size[0]) - 1) > _SHAPE_TOLERANCE:
        return None, stored_size
    with blaming_file():
        image.load()
        if image.mode not in _GREY_MODES:
            image = image.convert("L")  # As TensorFlow does.
    if stored_size != size:
        image = image.resize(size, Image.Resampling.NEAREST)
    return strips_to_rle([(0, 0, image)], *size), stored_size


def _numerical(stored: EmbeddedImage, width: int, height: int) -> Image.Image:
    bitmap = np.zeros(width * height, bool)
    with stored.open() as file:
        for start in range(0, len(bitmap), _STRIP_PIXELS):
            numbers = np.frombuffer(file.read(4 * _STRIP_PIXELS), "<f4")
            bitmap[start : start + len(numbers)] = numbers > 0
    return Image.fromarray(bitmap.view(np.uint8).reshape(height, width))
