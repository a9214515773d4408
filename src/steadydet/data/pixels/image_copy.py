"""Copy an image so that it matches its labels in every tool, whether or not the tool reads EXIF."""

import shutil
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, NamedTuple

from steadydet.data.pixels.decode import decode, exif_orientation, open_image
from steadydet.data.pixels.embedded import ImageFile
from steadydet.data.pixels.warp import Warp

_JPEG = ("JPEG", "MPO")
_SUFFIXES = {"JPEG": ".jpg", "PNG": ".png", "BMP": ".bmp", "WEBP": ".webp", "TIFF": ".tif"}
_APP1, _START_OF_SCAN = b"\xff\xe1", b"\xff\xda"  # EXIF and XMP are both in APP1 segments.
_QUALITY = 95


class ImageCopy(NamedTuple):
    file: ImageFile
    size: tuple[int, int]
    orientation: int  # The EXIF orientation that the labels follow.
    codec: str  # The codec of the copy.
    encodes: bool = False
    strips: bool = False
    change: str = ""  # A note for the user, if the copy is not byte for byte.

    @property
    def suffix(self) -> str:
        return _SUFFIXES[self.codec]

    def write(self, target: IO[bytes]) -> None:
        if self.encodes:
            image = decode(self.file, self.orientation, Warp.whole(self.size), size=self.size)
            image.info.clear()
            image.save(target, self.codec, quality=_QUALITY, subsampling=0)
            return
        with open_bytes(self.file) as source:
            if self.strips:
                _copy_head_without_exif(source, target)
            shutil.copyfileobj(source, target)


def plan_copy(
    file: ImageFile, size: tuple[int, int], orientation: int, codecs: tuple[str, ...] | None
) -> ImageCopy:
    with open_image(file) as image:
        codec = "JPEG" if image.format in _JPEG else image.format or ""
        tagged = exif_orientation(image) != 1
    if codec == "JPEG" and orientation != 1:
        change = f"JPEGs are turned by their EXIF orientation and saved again at quality {_QUALITY}"
        return ImageCopy(file, size, orientation, codec, encodes=True, change=change)
    if codec == "JPEG" and tagged:
        change = "JPEGs whose labels ignore their EXIF orientation lose their EXIF data"
        return ImageCopy(file, size, 1, codec, strips=True, change=change)
    if tagged or orientation != 1 or codec not in (codecs or _SUFFIXES):
        which = "with an EXIF orientation" if tagged else "of a kind that the format cannot hold"
        change = f"images {which} become 8-bit RGB PNG files"
        return ImageCopy(file, size, orientation, "PNG", encodes=True, change=change)
    return ImageCopy(file, size, 1, codec)


def open_bytes(file: ImageFile) -> AbstractContextManager[IO[bytes]]:
    return file.open("rb") if isinstance(file, Path) else file.open()


def _copy_head_without_exif(source: IO[bytes], target: IO[bytes]) -> None:
    target.write(source.read(2))
    while (byte := source.read(1)) and (marker := byte + source.read(1)) != _START_OF_SCAN:
        if byte != b"\xff" or marker[1:] in (b"\xff", b"\0"):  # Padding, which decoders skip.
            source.seek(1 - len(marker), 1)
            continue
        length = source.read(2)
        content = source.read(max(int.from_bytes(length, "big") - 2, 0))
        if marker != _APP1:
            target.write(marker + length + content)
    target.write(_START_OF_SCAN)
