"""Turn what a user names (files, folders, patterns, arrays, videos) into a stream of images."""

import glob
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from steadydet.core.errors import InputError, plural
from steadydet.core.reporter import Reporter
from steadydet.core.windows_paths import length_advice
from steadydet.data.pixels.decode import UnreadableImageError
from steadydet.data.pixels.photo import Content
from steadydet.data.pixels.video import Frame, frames, is_video, missing_decoder

OneImage = str | os.PathLike[str] | Image.Image | NDArray[Any]
Images = OneImage | Iterable[OneImage]
_ENDINGS = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
_ENDINGS |= {".avif", ".jp2", ".mpo", ".ppm", ".pgm", ".pbm", ".pnm", ".tga"}
_ENDINGS |= {".heic", ".heif"}  # Without Pillow's plugin, these are reported as unreadable.


class Input(NamedTuple):
    number: int  # Counted from 1.
    name: str  # The image's path, or "image-N" if it has none. A frame has its video's path.
    content: Content | UnreadableImageError
    frame: Frame | None = None


class Inputs:
    """The images to predict on. A list is checked at once, and has a `total` if it has no video.

    Any other iterable is read on demand. Searches skip folders for which `is_output` is true.
    `video_obstacle` says why videos cannot be taken. Among images, they then count as unreadable.
    """

    def __init__(
        self,
        images: Images,
        reporter: Reporter,
        is_output: Callable[[str], bool],
        video_obstacle: str | None = None,
    ) -> None:
        self._reporter, self._is_output = reporter, is_output
        is_batch = isinstance(images, np.ndarray) and images.ndim == 4
        is_one = isinstance(images, str | bytes | os.PathLike) or hasattr(images, "shape")
        given: Iterable[Any] = [images]
        if isinstance(images, Iterable) and (is_batch or not is_one):
            given = images
        self._members: Iterable[str | Content] = self._expanded(given)
        self.total: int | None = None
        self.paths: list[str] = []
        self.videos: list[str] = []
        # The output's columns are chosen before a generator is read.
        self._video_obstacle: str | None = "a generator can give only images"
        if is_batch or isinstance(given, list | tuple):
            self._members = list(self._members)
            self.paths = [member for member in self._members if isinstance(member, str)]
            videos = list(filter(is_video, self.paths))
            self._video_obstacle = (video_obstacle or missing_decoder()) if videos else None
            if self._video_obstacle and len(videos) == len(self._members):
                raise InputError(f"{videos[0]} is a video, and {self._video_obstacle}")
            self.videos = [] if self._video_obstacle else videos
            self.total = None if self.videos else len(self._members)

    def __iter__(self) -> Iterator[Input]:
        numbers = count(1)
        for member in self._members:
            if isinstance(member, str) and is_video(member):
                yield from self._frames(member, numbers)
            elif isinstance(member, str):
                yield Input(next(numbers), member, Path(member))
            else:
                number = next(numbers)
                name = getattr(member, "filename", None) if isinstance(member, Image.Image) else ""
                yield Input(number, os.fsdecode(name or f"image-{number}"), member)

    def _frames(self, video: str, numbers: Iterator[int]) -> Iterator[Input]:
        try:
            if self._video_obstacle:
                raise UnreadableImageError(f"it is a video, and {self._video_obstacle}")
            for frame, pixels in frames(Path(video)):
                yield Input(next(numbers), video, pixels, frame)
        except UnreadableImageError as error:
            yield Input(next(numbers), video, error)

    def _expanded(self, given: Iterable[Any]) -> Iterator[str | Content]:
        for number, member in enumerate(given, 1):
            if isinstance(member, str | os.PathLike):
                yield from self._files(os.path.expanduser(member))
            else:
                yield checked_image(member, f"Image {number:,}")

    def _files(self, name: str) -> list[str]:
        if os.path.exists(name) and not os.path.isdir(name):
            return [name]
        # Windows shells do not expand patterns, and Path.glob refuses absolute ones.
        places = [name] if os.path.isdir(name) else glob.glob(name, recursive=True)  # noqa: PTH207
        if not places:
            what = "matches no file" if glob.has_magic(name) else "does not exist"
            fix = "Name an image, a folder of images, or a pattern."
            raise InputError(f"{name} {what}. {fix}{length_advice(name)}")
        files: dict[str, bool] = {}
        visited: set[str] = set()
        for place in sorted(places):
            if os.path.isdir(place) and (place == name or not self._is_output(place)):
                files.update((file, _is_image(file)) for file in self._walk(place, visited))
            elif not os.path.isdir(place) and not self._is_output(str(Path(place).parent)):
                files[place] = _is_image(place)
        if not any(files.values()):  # Among photos, a video is passed over: it could take hours.
            files = {file: is_video(file) for file in files}
        others = Counter(
            Path(file).suffix.lower() or "no ending" for file in files if not files[file]
        )
        kinds = ", ".join(kind for kind, _ in others.most_common(5))
        if not any(files.values()):
            only = f", only files with {kinds}" if kinds else ""
            raise InputError(f"{name} holds no images{only}. Name JPEG, PNG, TIFF or WebP files.")
        if others:
            self._reporter.line(
                f"{name}: left out {plural(others.total(), 'other file')} ({kinds})."
            )
        return [file for file, is_wanted in files.items() if is_wanted]

    def _walk(self, top: str, visited: set[str]) -> Iterator[str]:
        def report(error: OSError) -> None:
            self._reporter.line(f"{error.filename}: cannot look in this folder ({error.strerror}).")

        for folder, inner, names in os.walk(top, onerror=report, followlinks=True):
            inner[:] = sorted(name for name in inner if not name.startswith("."))
            if (real := os.path.realpath(folder)) in visited:
                inner.clear()
            elif folder != top and self._is_output(folder):
                self._reporter.line(
                    f"Left out {folder}, which holds pictures of earlier predictions."
                )
            else:
                shown = sorted(name for name in names if not name.startswith("."))
                yield from (os.path.join(folder, name) for name in shown)  # noqa: PTH118
            visited.add(real)


def checked_image(image: object, place: str) -> Image.Image | NDArray[Any]:
    if isinstance(image, Image.Image):
        return image
    if not isinstance(image, np.ndarray):
        raise InputError(
            f"{place} is of type {type(image).__name__}. Give a path, a PIL image, or a numpy "
            "array of shape (height, width, 3)."
        )
    pixels = image[..., 0] if image.ndim == 3 and image.shape[2] == 1 else image
    if pixels.ndim != 2 and (pixels.ndim != 3 or pixels.shape[2] not in (3, 4)):
        raise InputError(
            f"{place} has shape {image.shape}. Give (height, width, 3) in RGB order, or "
            "(height, width) for grey."
        )
    if pixels.dtype != np.uint8 and (pixels.dtype != np.uint16 or pixels.ndim == 3):
        raise InputError(f"{place} holds {image.dtype} values. Give uint8 ones, from 0 to 255.")
    return pixels


def _is_image(path: str) -> bool:
    return Path(path).suffix.lower() in _ENDINGS
