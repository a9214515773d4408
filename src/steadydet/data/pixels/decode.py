"""Decode images at the smallest size that serves, turned the way that their labels expect."""

import errno
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from steadydet.core.errors import InputError, first_line
from steadydet.core.geometry.masks import Box
from steadydet.core.host_settings import ignoring_warnings
from steadydet.core.limits import MAX_DECODED_PIXELS
from steadydet.data.pixels.colour import Colour
from steadydet.data.pixels.embedded import EmbeddedImage, ImageFile
from steadydet.data.pixels.warp import Warp

_UNCHANGED = Colour()
TWELVE_BITS = range(256, 4096)  # Where the brightest value of such an image lies.
_BRIGHTEST = "steadydet.brightest"  # A key in an image's `info`, which its crops inherit.
_NO_MEMORY_SIGNS = ("out of memory", "decoder error -9")  # Pillow reports these as OSErrors.
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImageError(Exception):
    """The message is the cause, without the file's name."""


@contextmanager
def naming_image(file: ImageFile) -> Iterator[None]:
    """Turn an UnreadableImageError in the block into an error for the user."""
    try:
        yield
    except UnreadableImageError as error:
        raise InputError(
            f"Cannot read the image {file}: {error}. Replace it, or remove its entry."
        ) from None


class Header(NamedTuple):
    """The size as stored, and the EXIF orientation."""

    width: int
    height: int
    orientation: int
    bytes_per_pixel: int = 0  # The cost of decoding that a smaller output does not reduce.
    is_deep: bool = False  # Whether its values are integers of over 8 bits.

    def upright_size(self) -> tuple[int, int]:
        return (self.height, self.width) if self.orientation >= 5 else (self.width, self.height)


def read_header(path: ImageFile) -> Header:
    with open_image(path) as image:
        orientation = exif_orientation(image)
        if image.format == "TIFF":  # Pillow turns a TIFF itself.
            orientation = 1
        return Header(*image.size, orientation, _full_size_cost(image), image.mode.startswith("I"))


def brightest_deep_value(path: ImageFile) -> int:
    with open_image(path) as image:
        load_scaled(image, 1)
        return image.info[_BRIGHTEST]


def exif_orientation(image: Image.Image) -> int:
    # A PNG may keep its EXIF after the pixels, and looking there would decode them all.
    has_exif = image.format != "PNG" or "exif" in image.info
    with blaming_file():
        orientation = image.getexif().get(ExifTags.Base.Orientation) if has_exif else 1
    return orientation if orientation in UPRIGHT else 1


def _full_size_cost(image: Image.Image) -> int:
    if image.format in ("JPEG", "MPO"):  # A progressive JPEG holds all its coefficients.
        return 6 if image.info.get("progressive") else 0
    copies = 1 + (image.mode != "RGB") + 3 * (image.format == "WEBP")
    return 4 * copies


def decode(
    path: ImageFile,
    orientation: int,
    warp: Warp,
    colour: Colour = _UNCHANGED,
    size: tuple[int, int] | None = None,
) -> Image.Image:
    """Resample the warp's window once, as RGB. The window and `size` refer to the turned image."""
    return LoadedImage.of(path, orientation, max(warp.scale), size).warped(warp, colour)


class LoadedImage(NamedTuple):
    """An image in RGB, not yet turned, from which any number of windows can be resampled."""

    image: Image.Image
    stored_size: tuple[int, int]
    shrink: float  # How many times smaller than `stored_size` it was decoded.
    orientation: int

    @classmethod
    def of(
        cls, path: ImageFile, orientation: int, scale: float, size: tuple[int, int] | None
    ) -> "LoadedImage":
        with open_image(path) as stored:
            stored_size = stored.size
            if size:
                refuse_resized(stored, size[::-1] if orientation >= 5 else size)
            shrink = load_scaled(stored, scale)
            return cls(as_rgb(stored), stored_size, shrink, orientation)

    def warped(self, warp: Warp, colour: Colour) -> Image.Image:
        image, orientation = self.image, self.orientation
        # Turn last: a draft's final pixel is partly padding, and a turn could move it to the front.
        window = np.divide(stored_window(warp.window, orientation, *self.stored_size), self.shrink)
        window = window.clip(0, image.size * 2)
        size = warp.untransposed_size[::-1] if orientation >= 5 else warp.untransposed_size
        if image.width * image.height < warp.width * warp.height:  # Recolour the smaller one.
            image, colour = colour.apply(image), _UNCHANGED
        image = colour.apply(image.resize(size, Image.Resampling.BILINEAR, tuple(window.tolist())))
        if orientation != 1:
            image = image.transpose(UPRIGHT[orientation])
        if warp.transposed:
            image = image.transpose(Image.Transpose.TRANSPOSE)
        if warp.flip_x:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if warp.flip_y:
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        return image


def refuse_resized(image: Image.Image, expected: tuple[int, int]) -> None:
    if image.size != expected:
        raise UnreadableImageError(
            f"it has changed from {expected[0]} x {expected[1]} pixels to "
            f"{image.width} x {image.height} since it was checked"
        )


def load_scaled(image: Image.Image, scale: float) -> float:
    """Decode at `scale` times the full size, or larger. Returns how many times smaller it is."""
    width, height = image.size
    wanted = math.ceil(width * scale), math.ceil(height * scale)
    with blaming_file():
        drafted = image.draft("RGB", wanted)
        image.load()
    check_range(image)
    return width / drafted[1][2] if drafted else 1.0


def stored_window(window: Box, orientation: int, width: int, height: int) -> Box:
    """Map a window of the upright image to the stored image, which has this width and height."""
    x0, y0, x1, y1 = window
    if orientation >= 5:
        x0, y0, x1, y1 = y0, x0, y1, x1
    if orientation in (2, 3, 7, 8):
        x0, x1 = width - x1, width - x0
    if orientation in (3, 4, 6, 7):
        y0, y1 = height - y1, height - y0
    return x0, y0, x1, y1


def check_range(image: Image.Image) -> None:
    """Floats are read as 0 to 255, and wide integers as 12 or 16 bits. Far less looks black."""
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow cannot measure the modes that name a byte order.
        highest: Any = np.asarray(image).max() if len(image.mode) > 4 else image.getextrema()[1]
        if image.mode != "F":
            image.info[_BRIGHTEST] = int(highest)
        dark, full = (1, 255) if image.mode == "F" else (255, 65_535)
        if 0 < highest <= dark:
            raise UnreadableImageError(
                f"its values end at {highest:g} of {full:,}, so the model would see it black; "
                "save it with 8 bits, from 0 to 255"
            )


def as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit values at 255.
        shift = 4 if image.info.get(_BRIGHTEST, 0) in TWELVE_BITS else 8
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> shift).astype(np.uint8))
    with blaming_file():  # Pillow cannot convert every mode.
        return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def open_image(path: ImageFile) -> Iterator[Image.Image]:
    """Reads only the header. Read any more inside `blaming_file`."""
    # Pillow warns of large images and odd EXIF data.
    with ignoring_warnings(r"PIL\."), ExitStack() as stack:
        with blaming_file():
            file = stack.enter_context(path.open()) if isinstance(path, EmbeddedImage) else path
            image = stack.enter_context(Image.open(file))
        yield image


@contextmanager
def blaming_file() -> Iterator[None]:
    """Turn Pillow's errors into UnreadableImageError, unless the machine is at fault.

    Keep our own code out of the block, or a bug in it would pass for a corrupt image.
    """
    try:
        yield
    except UnidentifiedImageError:
        raise UnreadableImageError("it is not an image, or its start is damaged") from None
    except Image.DecompressionBombError:
        raise UnreadableImageError(
            f"it has over {MAX_DECODED_PIXELS:,} pixels, the limit"
        ) from None
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # Pillow's many parsers raise many kinds of error on damaged files.
        number = getattr(error, "errno", None)
        if number == errno.ENOMEM or str(error).startswith(_NO_MEMORY_SIGNS):
            raise MemoryError(first_line(error)) from None
        if number in (errno.EMFILE, errno.ENFILE):
            raise
        raise UnreadableImageError(first_line(error)) from None
