"""An image to predict on: a file, an array or a PIL image, decoded once and cut as needed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from steadydet.core.geometry.masks import MAX_PIXELS, Box
from steadydet.core.host_settings import Borrowed
from steadydet.data.pixels.decode import (
    UPRIGHT,
    Header,
    UnreadableImageError,
    as_rgb,
    blaming_file,
    check_range,
    load_scaled,
    open_image,
    read_header,
    refuse_resized,
    stored_window,
)
from steadydet.data.pixels.embedded import ImageFile
from steadydet.data.pixels.pointwise import resampled

Content = ImageFile | Image.Image | NDArray[Any]
_BAND_PIXELS = 1 << 21  # A large image is converted and resampled in bands of this size.
_BAND_BYTES = 16 * _BAND_PIXELS
# A decoder's working memory for each pixel. A TIFF may be one huge strip, or need turning.
_SCRATCH_BYTES = {".tif": 4, ".tiff": 4, ".avif": 6, ".jp2": 16}
_PIXEL_LIMIT = Borrowed(lambda: Image.MAX_IMAGE_PIXELS, partial(setattr, Image, "MAX_IMAGE_PIXELS"))


class Photo(NamedTuple):
    content: Content
    header: Header

    @classmethod
    def of(cls, content: Content) -> Photo:
        """Read only the header, if `content` is a file. Raises UnreadableImageError."""
        if isinstance(content, np.ndarray):
            header = Header(content.shape[1], content.shape[0], 1, 4)
        elif isinstance(content, Image.Image):
            with blaming_file():
                content.load()  # Pillow turns a TIFF itself as it loads, and drops the tag.
                orientation = content.getexif().get(ExifTags.Base.Orientation)
            header = Header(*content.size, orientation if orientation in UPRIGHT else 1)
        else:
            with any_size():
                header = read_header(content)
        if not 0 < header.width * header.height <= MAX_PIXELS:
            raise UnreadableImageError(
                f"it is {header.width:,} x {header.height:,} pixels, and the limits are one pixel "
                f"and {MAX_PIXELS // 10**6:,} megapixels"
            )
        return cls(content, header)

    @property
    def size(self) -> tuple[int, int]:
        return self.header.upright_size()

    def held_bytes(self, scale: float) -> int:
        """An upper bound on the memory for the decoded pixels and for cutting views from them."""
        if isinstance(self.content, Image.Image):
            return _BAND_BYTES
        is_jpeg = self.header.bytes_per_pixel in (0, 6)
        shrink = next((n for n in (8, 4, 2) if is_jpeg and n * scale < 0.99), 1)
        pixels = self.header.width * self.header.height
        return 4 * pixels // shrink**2 + min(16 * pixels, _BAND_BYTES)

    def decoding_bytes(self, scale: float) -> int:
        """The peak while decoding, which for some formats is far above `held_bytes`."""
        extra = self.header.bytes_per_pixel
        extra = extra if extra == 6 else max(extra - 8, 0) + 4 * (extra > 8)
        if isinstance(self.content, Path):
            extra = max(extra, _SCRATCH_BYTES.get(self.content.suffix.lower(), 0))
        elif isinstance(self.content, np.ndarray):
            extra = 0 if self.content.flags.c_contiguous else 8
        return self.held_bytes(scale) + extra * self.header.width * self.header.height

    def decoded(self, scale: float) -> Pixels:
        """Decode at `scale` times the full size, or larger. Raises UnreadableImageError."""
        content, header = self.content, self.header
        if isinstance(content, np.ndarray):
            content = Image.fromarray(content)
        if isinstance(content, Image.Image):
            check_range(content)
            return Pixels(content, header)
        with any_size(), open_image(content) as image:
            refuse_resized(image, header[:2])
            with blaming_file():
                has_more = image.format != "MPO" and getattr(image, "is_animated", False)
            return Pixels(image, header, load_scaled(image, scale), has_more)


class Pixels(NamedTuple):
    stored: Image.Image  # Neither turned nor converted, since each would copy it.
    header: Header
    shrink: float = 1.0
    has_more_frames: bool = False

    def float_view(self, window: Box, size: tuple[int, int]) -> NDArray[np.float32]:
        """Like `view`, resampled as in TensorFlow."""
        full_size = self.header.width, self.header.height
        return resampled(self.stored, window, size, self.header.orientation, full_size, self.shrink)

    def view(self, window: Box, size: tuple[int, int]) -> Image.Image:
        """A window of the upright image, resampled to `size`, as RGB."""
        image, orientation = self.stored, self.header.orientation
        stored = stored_window(window, orientation, self.header.width, self.header.height)
        x0, y0, x1, y1 = np.divide(stored, self.shrink).clip(0, image.size * 2).tolist()
        width, height = size[::-1] if orientation >= 5 else size
        down = (y1 - y0) / height
        reach = math.ceil(max(down, (x1 - x0) / width)) + 1  # The resampling filter's radius.
        left, right = max(int(x0) - reach, 0), min(math.ceil(x1) + reach, image.width)
        step = max(int(_BAND_PIXELS / ((right - left) * down)), 1)
        result = Image.new("RGB", (width, height))
        for row in range(0, height, step):
            rows = min(step, height - row)
            start, end = y0 + row * down, min(y0 + (row + rows) * down, y1)
            top, bottom = max(int(start) - reach, 0), min(math.ceil(end) + reach, image.height)
            band = as_rgb(image.crop((left, top, right, bottom)))
            box = (x0 - left, start - top, x1 - left, end - top)
            result.paste(band.resize((width, rows), Image.Resampling.BILINEAR, box), (0, row))
        return result if orientation == 1 else result.transpose(UPRIGHT[orientation])


@contextmanager
def any_size() -> Iterator[None]:
    """Lift Pillow's limit of 179 megapixels, since the RAM budget protects memory here."""
    with _PIXEL_LIMIT:
        Image.MAX_IMAGE_PIXELS = None
        yield
