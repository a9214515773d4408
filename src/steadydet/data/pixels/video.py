"""Decode a video file with PyAV, one upright frame at a time."""

import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadydet.core.errors import pip_install
from steadydet.data.pixels.decode import UnreadableImageError

_ENDINGS = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".3gp"}
_ENDINGS |= {".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".h264"}
_USUAL_RATE = 30
_SPARE_SECONDS = 2  # Stated lengths are not exact.


class Frame(NamedTuple):
    number: int  # Counted from 0.
    seconds: float  # Since the first frame.
    rate: float  # The video's mean frames a second.
    total: int  # The video's frames, or 0 if its header does not say.


def is_video(path: str) -> bool:
    return Path(path).suffix.lower() in _ENDINGS


def missing_decoder() -> str | None:
    install = pip_install('"steadydet[video]"')
    return None if find_spec("av") else f"reading it needs PyAV. Run: {install}"


def frames(path: Path) -> Iterator[tuple[Frame, NDArray[np.uint8]]]:
    """Yields RGB pixels. Raises UnreadableImageError where the file can be read no further."""
    import av

    count, start, length = 0, None, 0.0
    try:
        # FFmpeg gets an open file, since it would take a name with a colon for a web address.
        with path.open("rb") as file, av.open(file, "r", metadata_errors="replace") as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream):
                raise UnreadableImageError("it has no picture track")
            rate = float(stream.average_rate or _USUAL_RATE)
            stated = _stated_seconds(stream)
            for decoded in container.decode(stream):
                seconds = count / rate if decoded.pts is None else decoded.time
                start = seconds if start is None else start
                pixels = np.asarray(decoded.to_ndarray(format="rgb24"), np.uint8)
                # A phone stores frames as its sensor lay, with the turn that shows them upright.
                upright = np.ascontiguousarray(np.rot90(pixels, round(decoded.rotation / 90)))
                yield Frame(count, seconds - start, rate, stream.frames), upright
                shown_for = (decoded.duration or 0) * (decoded.time_base or 0)
                count, length = count + 1, seconds - start + float(shown_for)
    except (av.FFmpegError, OSError) as error:
        place = f" from frame {count:,} on" if count else ""
        raise UnreadableImageError(f"it cannot be read{place} ({error.strerror})") from None
    if not count:
        raise UnreadableImageError("it has no frames")
    # FFmpeg takes the end of a cut-off file for a true end.
    if max(start or 0, 0) + length + _SPARE_SECONDS < stated:
        raise UnreadableImageError(
            f"its frames end after {length:,.1f} of its {stated:,.1f} seconds, so it may be cut off"
        )


def _stated_seconds(stream: Any) -> float:
    """The picture track's length, or 0. The file's own length may be that of its sound."""
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    tag = re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", ""))  # Matroska.
    return 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3]) if tag else 0.0
