"""File names that are safe on Linux, Windows and macOS, made from names in users' files."""

import re
import unicodedata
from urllib.parse import unquote

from steadydet.core.urls import is_url
from steadydet.core.windows_paths import DEVICE_NAME

_FORBIDDEN = re.compile('[<>:"|?*\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]')
_IMAGE_SUFFIX = re.compile(r"\.(jpe?g|png|bmp|gif|tiff?|webp)$", re.I)
_SECOND_SUFFIX = re.compile(r"\.(jpe?g|png|bmp|gif|tiff?|webp|xml)$", re.I)  # Readers strip it.
_MAX_STEM_BYTES = 180
_OTHER_USES = ("classes",)  # YOLO tools take classes.txt for the list of names.


def last_part(name: str) -> str:
    name = name.replace("\\", "/")
    if is_url(name) and "?d=" not in name:
        name = unquote(name.partition("?")[0])
    return name.rpartition("/")[2]


class FileNames:
    """The names of one folder. Label files take an image's stem, so stems must differ too."""

    def __init__(self) -> None:
        self._taken = dict.fromkeys(_OTHER_USES, 1)  # For each stem, the last number tried.

    def claim(self, wanted: str, suffix: str, *, force_suffix: bool = False) -> str:
        """Returns a free name. `suffix` is added if the name has no image suffix."""
        stem = last_part(wanted).rstrip(". ")
        if ending := _IMAGE_SUFFIX.search(stem):
            stem, suffix = stem[: ending.start()], suffix if force_suffix else ending[0]
        stem = _FORBIDDEN.sub("_", stem).encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
        stem = re.sub(r"^[.\s]+|[.\s]+$", "", stem) or "image"
        stem = _SECOND_SUFFIX.sub(r"_\1", stem)
        stem = first = f"_{stem}" if DEVICE_NAME.match(stem) else stem
        while _key(stem) in self._taken:
            self._taken[_key(first)] += 1
            stem = f"{first}-{self._taken[_key(first)]}"
        self._taken[_key(stem)] = 1
        return stem + suffix


def _key(stem: str) -> str:
    """Windows ignores case, and macOS also how an accent is spelled."""
    return unicodedata.normalize("NFD", stem).upper().casefold()
